"""StableHLO without the features that XLA refuses, made by StableHLO's own passes."""

from collections.abc import Sequence

import numpy as np

from compiler.errors import VerificationError
from compiler.runtime import mlir
from compiler.spec.manifest import ELEMENT_TYPES
from compiler.spec.targets import DEFAULT_STABLEHLO_VERSION, StablehloSection

QUANTIZED_TO_PLAIN = "func.func(stablehlo-legalize-quant-to-math,chlo-legalize-to-stablehlo)"


def refining_passes(arguments: Sequence[tuple[Sequence[int | str], str]]) -> list[str]:
    """The passes that fix every symbolic size, given each argument's shape and NumPy dtype name."""
    types = ",".join(f"tensor<{'x'.join([*map(str, shape), ELEMENT_TYPES[dtype]])}>" for shape, dtype in arguments)
    return [
        f"stablehlo-refine-arguments{{types='{types}'}}",
        "stablehlo-refine-shapes",
        "func.func(stablehlo-canonicalize-dynamism)",
    ]


def for_xla(artifact: bytes, section: StablehloSection, symbolic_arguments: Sequence[np.ndarray] | None) -> bytes:
    passes = [QUANTIZED_TO_PLAIN] if section.quantized_types else []
    if symbolic_arguments is not None:
        passes += refining_passes([(x.shape, x.dtype.name) for x in symbolic_arguments])
    version = [int(part) for part in section.version.split(".")]
    # jaxlib trails the StableHLO release that writes the file.
    if not passes and version <= [int(part) for part in DEFAULT_STABLEHLO_VERSION.split(".")]:
        return artifact
    module = mlir.deserialize(artifact)
    try:
        mlir.run_passes(module, passes)
    except mlir.ir.MLIRError as error:
        raise VerificationError(f"StableHLO's passes cannot prepare the program for XLA: {str(error)[:600]}") from None
    return mlir.serialize(module, DEFAULT_STABLEHLO_VERSION)
