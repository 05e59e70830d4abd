"""The primitives that TOSA has. Integer recipes are planned and simulated in these, before any file is written."""
