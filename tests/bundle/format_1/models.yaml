# `stored/` is what release 0.1.0 made of this list. Never regenerate it: it shows that format 1 still opens.
models:
  - name: net
    factory: net.py:build
    targets: [tosa, stablehlo]
  - name: rounded
    factory: net.py:build
    quantize: int8-dynamic
    targets: tosa
    weights: external
