# One model of each common kind, in float, with its task taken from the checkpoint.
defaults:
  targets: [tosa, stablehlo]

models:
  - microsoft/resnet-50
  - google/vit-base-patch16-224
  - facebook/dinov2-small
  - facebook/detr-resnet-50
  - google-t5/t5-small
  - openai/whisper-tiny
  - facebook/wav2vec2-base-960h
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - sentence-transformers/all-mpnet-base-v2
  - distilbert/distilbert-base-cased-distilled-squad
