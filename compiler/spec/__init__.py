"""What is asked for and what is delivered: variants, recipes, tasks and the manifest. Does not import torch."""
