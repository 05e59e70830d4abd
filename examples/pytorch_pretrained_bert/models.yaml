# pip install pytorch-pretrained-bert
# luigi --module pipelines ConvertAll --config examples/pytorch_pretrained_bert/models.yaml
models:
  - name: old-bert
    factory: old_bert.py:build
    targets: [tosa, stablehlo, torch]
