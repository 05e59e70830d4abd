"""How TOSA programs are lowered, written and validated."""

from compiler.lowering.walker import Walker
from compiler.targets.programs import PrimitiveBackend
from compiler.targets.tosa import files
from compiler.targets.tosa.builder import TosaBuilder

TOSA = PrimitiveBackend(
    lower=lambda graph, variant: Walker(TosaBuilder()).lower(graph),
    section=files.requirements,
    write=files.write,
    validate=files.validate,
    limited_file="TOSA flatbuffer",
)
