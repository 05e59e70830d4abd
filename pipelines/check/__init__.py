"""Running a folder of bundles on any runtime, and finding the op that it gets wrong."""
