"""What each target makes of the primitives, and its files."""
