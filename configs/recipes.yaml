# One small model under each recipe, to compare them in report.html.
models:
  - id: sentence-transformers/all-MiniLM-L6-v2
    quantize: [none, fp16, bf16, int8-weight, int4-weight, int8-dynamic, int8-static, int8-integer]
