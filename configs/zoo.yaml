# One model of each common kind, in float, with its task taken from the checkpoint.
defaults:
  targets: [tosa, stablehlo]

models:
  - microsoft/resnet-50
  - google/vit-base-patch16-224
  - facebook/dinov2-small
  - id: facebook/detr-resnet-50
    image_size: [384, 512]  # its processor's size takes minutes for each sample on the reference model
  - google-t5/t5-small
  - openai/whisper-tiny
  - facebook/wav2vec2-base-960h
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - sentence-transformers/all-mpnet-base-v2
  - distilbert/distilbert-base-cased-distilled-squad
