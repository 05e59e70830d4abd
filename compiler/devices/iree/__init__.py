"""IREE: a .vmfb for this machine or for a board."""
