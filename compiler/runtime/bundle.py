"""The names that have moved, until their importers have followed."""

from compiler.bundle.loading import Bundle, load_bundle
from compiler.spec.manifest import FORMAT_VERSION, MANIFEST

__all__ = ["FORMAT_VERSION", "MANIFEST", "Bundle", "load_bundle"]
