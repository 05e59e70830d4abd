"""What each device lacks, the rules that it overrides, its costs, its compiler and its runner."""
