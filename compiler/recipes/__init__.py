"""From a graph and data to a plan: calibration, the search and the quality report."""
