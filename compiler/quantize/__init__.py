"""Plans, rounding, and the rewrite of a graph by a plan."""
