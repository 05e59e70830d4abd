"""Recipes, calibration and the accuracy search, all on the graph."""
