"""The Torch dialect: the graph itself, imported by torch-mlir, without a lowering to primitives."""
