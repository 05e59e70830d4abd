"""Writing, publishing and specializing bundles."""
