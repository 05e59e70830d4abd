# The first run: `make convert`. docs/model-list.md explains every key.
defaults:
  targets: [tosa, stablehlo]

models:
  - id: sentence-transformers/all-MiniLM-L6-v2
    quantize: [none, int8-dynamic]
  - id: distilbert/distilgpt2  # a model that generates gets programs that do
    targets: stablehlo
