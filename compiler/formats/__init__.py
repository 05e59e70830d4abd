"""Number formats, one to a file. Recipes and checkpoints that arrive quantized share them."""
