"""A transformers, sentence-transformers or timm checkpoint as a model in PyTorch, with its task and its inputs."""
