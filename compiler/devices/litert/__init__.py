"""LiteRT: a .tflite of builtin ops, written straight from the primitives."""
