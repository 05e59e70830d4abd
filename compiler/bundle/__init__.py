"""Bundles: the manifest, writing and loading."""
