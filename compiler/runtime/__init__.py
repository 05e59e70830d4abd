"""Using a finished bundle: loading, running, buckets and generation. Does not import torch."""
