"""From a float graph and data to a plan, and from a plan to a quantized graph."""
