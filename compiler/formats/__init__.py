"""Number formats, one to a file. Recipes and checkpoints that arrive quantized share them."""

from compiler.formats import fp4, fp8, half, int4, int8, nested_int4  # noqa: F401  (each registers its formats)
