"""Running the files that ship, and comparing them with PyTorch."""
