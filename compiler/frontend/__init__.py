"""From a checkpoint, a factory or a module to a `Subject`. Importing this package does not import torch."""
