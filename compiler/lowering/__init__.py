"""One rule for each ATen op, written once against the builder. Importing this package registers them all."""

from compiler.lowering import (  # noqa: F401
    activations,
    convolution,
    creation,
    elementwise,
    functions,
    indexing,
    linear_algebra,
    loops,
    matmul,
    norms,
    pooling,
    primitives,
    quantized,
    reductions,
    resizing,
    scattering,
    shapes,
    sorting,
)
