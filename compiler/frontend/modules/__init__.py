"""A PyTorch module or a saved program as a `Subject`. Importing this package does not import transformers."""
