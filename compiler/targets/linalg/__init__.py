"""Linalg on tensors, made from this project's StableHLO by upstream passes."""
