"""Checking a finished bundle on any runtime, from its files alone, and finding the op that a runtime gets wrong."""
