"""How TOSA programs are lowered, written and validated."""

from compiler.lowering.qdq_fusion import FusingWalker
from compiler.targets.programs import PrimitiveBackend
from compiler.targets.tosa import files
from compiler.targets.tosa.builder import TosaBuilder

TOSA = PrimitiveBackend(
    lower=lambda graph, variant: FusingWalker(TosaBuilder(), has_tables=True).lower(graph),
    section=files.requirements,
    write=files.write,
    validate=files.validate,
    limited_file="TOSA flatbuffer",
)
