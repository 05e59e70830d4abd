"""Capture of a PyTorch program as a small functional graph of ATen ops, and the passes over it."""
