"""Checkpoints on the Hub and on disk: which files a model needs, and fetching them. Does not import torch."""
