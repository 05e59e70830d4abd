"""StableHLO without the features that a runtime refuses, made by the passes that come with jaxlib."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.errors import VerificationError
from compiler.spec.manifest import ELEMENT_TYPES
from compiler.spec.targets import DEFAULT_STABLEHLO_VERSION

QUANTIZED_TO_PLAIN = "func.func(stablehlo-legalize-quant-to-math,chlo-legalize-to-stablehlo)"


def refining_passes(arguments: Sequence[tuple[Sequence[int | str], str]]) -> list[str]:
    """The passes that fix every symbolic size, given each argument's shape and NumPy dtype name."""
    types = ",".join(f"tensor<{'x'.join([*map(str, shape), ELEMENT_TYPES[dtype]])}>" for shape, dtype in arguments)
    return [
        f"stablehlo-refine-arguments{{types='{types}'}}",
        "stablehlo-refine-shapes",
        "func.func(stablehlo-canonicalize-dynamism)",
    ]


def refining_to(arguments: Sequence[np.ndarray]) -> list[str]:
    return refining_passes([(x.shape, x.dtype.name) for x in arguments])


def after_passes(
    artifact: bytes, version: str, passes: Sequence[str], rewrite: Callable[[Any], object] | None = None
) -> bytes:
    """The artifact after MLIR's `passes`, in a version that jaxlib reads.

    `rewrite` changes the module after the passes.
    """
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir, passmanager
    from jaxlib.mlir.dialects import stablehlo

    if stablehlo.get_smaller_version(version, stablehlo.get_current_version()) != version:
        from compiler.runtime import mlir  # jaxlib trails the StableHLO release that wrote the file

        artifact = mlir.serialize(mlir.deserialize(artifact), DEFAULT_STABLEHLO_VERSION)
    if not (passes or rewrite):
        return artifact
    stablehlo.register_stablehlo_passes()
    with make_ir_context() as context:
        module = stablehlo.deserialize_portable_artifact(context, artifact)
        try:
            passmanager.PassManager.parse(f"builtin.module({','.join(passes)})").run(module.operation)
        except ir.MLIRError as error:
            raise VerificationError(f"StableHLO's passes cannot prepare the program: {str(error)[:600]}") from None
        if rewrite:
            rewrite(module)
        return stablehlo.serialize_portable_artifact(module, DEFAULT_STABLEHLO_VERSION)
