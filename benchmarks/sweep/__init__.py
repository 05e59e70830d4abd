"""Convert a tiny, random model of every transformers architecture, and write the table of what works."""
