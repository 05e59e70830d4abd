"""A model that generates, as programs with a KV cache."""
