# Bundles that generate, and bundles with symbolic sizes. docs/generation.md and docs/shapes.md explain them.
models:
  - id: distilbert/distilgpt2
    kv_cache: 64
    weights: embedded  # each program is whole; without this key, StableHLO's share one file
    sequence_length: 8
  - id: HuggingFaceTB/SmolLM2-135M
    kv_cache: 64
    weights: embedded
    sequence_length: 8
  - id: google-t5/t5-small
    kv_cache: 64
    weights: embedded
    sequence_length: 32
  - id: openai/whisper-tiny
    kv_cache: 64
    weights: embedded

  - name: minilm-symbolic
    id: sentence-transformers/all-MiniLM-L6-v2
    quantize: [none, int8-dynamic]
    targets: stablehlo
    batch_size: dynamic
    sequence_length: dynamic
  - name: distilgpt2-symbolic
    id: distilbert/distilgpt2
    targets: stablehlo
    batch_size: dynamic
    sequence_length: dynamic
  - name: resnet-50-symbolic
    id: microsoft/resnet-50
    targets: stablehlo
    batch_size: dynamic
