# The cases that people have asked converters for. The bert-large entries need about 10 GiB of memory.
defaults:
  targets: [tosa, stablehlo]
  quantize: [none, int8-dynamic]

models:
  - name: bert-base-uncased-features
    id: google-bert/bert-base-uncased
    task: feature-extraction
    sequence_length: 14
    targets: [tosa, stablehlo, torch]
  - name: bert-base-cased-features
    id: google-bert/bert-base-cased
    task: feature-extraction
    sequence_length: 14
  - id: google-bert/bert-base-uncased
    task: fill-mask
  - id: google-bert/bert-base-cased
    task: fill-mask

  - id: distilbert/distilgpt2
    task: text-generation
    sequence_length: 128  # one forward pass
    quantize: none
  - name: distilgpt2-classification
    id: distilbert/distilgpt2
    task: text-classification
    allow_missing_weights: true  # the checkpoint has no classification head
    quantize: none
    targets: [tosa, stablehlo, torch]

  - id: google-bert/bert-large-uncased
    task: fill-mask
    sequence_length: 384
    quantize: int8-dynamic

  - name: bert-large-fp16
    id: google-bert/bert-large-uncased
    task: fill-mask
    sequence_length: 384
    quantize: fp16
    targets: linalg
  - name: bert-large-quantize-dynamic
    factory: factories.py:dynamically_quantized_bert_large
    quantize: none  # it arrives quantized
    targets: linalg
