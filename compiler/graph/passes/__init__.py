"""Passes from a graph of ATen ops to another, and the builder with which they add ops."""
