"""A bundle as a model for transformers. It stands apart from the runtime because it needs torch."""
