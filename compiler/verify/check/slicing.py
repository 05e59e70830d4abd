"""A shipped program as a list of steps, and new programs made of some of them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compiler.runtime import mlir
from compiler.runtime.weights import numpy_type
from compiler.spec.manifest import Input, Lowered, Output, ProgramSpec, Tensor

# An SSA value of the shipped program.
Value = Any
_SHOWN_OPS = 8


@dataclass(eq=False)
class OpGroup:
    """An op whose results a program can return, with the ops before it whose results it cannot, such as constants."""

    index: int
    op: Any
    # The places in the function of all its ops, in order.
    places: list[int]
    operands: list[Value]
    results: list[Value]

    @property
    def bytes(self) -> int:
        return sum(map(_bytes, self.results))


@dataclass
class Part:
    """A program of some steps. Its inputs and outputs stand for these values of the shipped one."""

    module: Any
    inputs: list[Value]
    outputs: list[Value]


class ProgramOps:
    def __init__(self, module: Any) -> None:
        self.module = module
        block = mlir.main_of(module).regions[0].blocks[0]
        *self._ops, end = (view.operation for view in block.operations)
        self.arguments, self.returned = list(block.arguments), list(end.operands)
        self.steps: list[OpGroup] = []
        self.producers: dict[Value, OpGroup] = {}
        shown = set(self.arguments)
        hidden: dict[Value, tuple[list[int], list[Value]]] = {}
        for place, op in enumerate(self._ops):
            used = [value for inner in mlir.ops_in(op) for value in inner.operands]
            places = sorted({place, *(each for value in used if value in hidden for each in hidden[value][0])})
            needed = (each for value in used for each in (hidden[value][1] if value in hidden else [value]))
            operands, results = [value for value in dict.fromkeys(needed) if value in shown], list(op.results)
            if used and results and all(map(_bytes, results)):
                self.steps.append(OpGroup(len(self.steps), op, places, operands, results))
                self.producers |= dict.fromkeys(results, self.steps[-1])
                shown.update(results)
            else:
                hidden |= dict.fromkeys(results, (places, operands))

    def describe(self, step: OpGroup) -> str:
        fused = [op.name for place in step.places[:-1] if any(map(_is_tensor, (op := self._ops[place]).operands))]
        operands = ", ".join(str(value.type) for value in step.op.operands if _is_tensor(value))
        results = ", ".join(str(value.type) for value in step.results)
        body = dict.fromkeys(op.name for op in mlir.ops_in(step.op)[1:] if len(op.results))
        return (
            step.op.name
            + (f" (of {', '.join(list(body)[:_SHOWN_OPS])})" if body else "")
            + (f" together with {', '.join(dict.fromkeys(fused))} before it" if fused else "")
            + f"{_whereabouts(step.op.location)}, op {step.index + 1} of {len(self.steps)}: ({operands}) -> {results}"
        )

    def ancestors(self, step: OpGroup, depth: int) -> list[OpGroup]:
        """The step, and those at most `depth` steps before it."""
        chosen = {step}
        for _ in range(depth):
            chosen |= {self.producers[x] for each in chosen for x in each.operands if x in self.producers}
        return sorted(chosen, key=lambda each: each.index)

    def part(self, steps: Sequence[OpGroup], outputs: Iterable[Value], *, chained: bool = True) -> Part:
        """A program of just these steps.

        Unless `chained`, every step takes all its operands from the inputs, so no error reaches another step.
        """
        inside = {value for step in steps for value in step.results} if chained else set()
        inputs = list(dict.fromkeys(value for step in steps for value in step.operands if value not in inside))
        outputs = list(dict.fromkeys(outputs))
        ir = mlir.ir
        with self.module.context, ir.Location.unknown():
            module = ir.Module.create()
            kind = ir.FunctionType.get([value.type for value in inputs], [value.type for value in outputs])
            attributes = {"sym_name": ir.StringAttr.get("main"), "function_type": ir.TypeAttr.get(kind)}
            main = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
            block = main.regions[0].blocks.append(*kind.inputs)
            given, made = dict(zip(inputs, block.arguments, strict=True)), dict[Value, Any]()
            for place in sorted({place for step in steps for place in step.places}):
                copy = self._ops[place].clone(ir.InsertionPoint(block))
                for op in mlir.ops_in(copy):
                    for position, value in enumerate(op.operands):
                        op.operands[position] = given.get(value, made.get(value, value))
                made.update(zip(self._ops[place].results, copy.results, strict=True))
            ir.Operation.create("func.return", operands=[made[value] for value in outputs], ip=ir.InsertionPoint(block))
            for other in self.module.body.operations:  # the decompositions of composites
                if other.attributes["sym_name"].value != "main":
                    other.operation.clone(ir.InsertionPoint(module.body))
        if len(module.body.operations) > 1:
            mlir.run_passes(module, ["symbol-dce"])
        return Part(module, inputs, outputs)


def write_part(part: Part, lowered: Lowered, folder: Path) -> ProgramSpec:
    """Writes the files that a program of this target has. The part cannot be written again."""
    inputs = [Input(f"input_{i}", *_described(value)) for i, value in enumerate(part.inputs)]
    outputs = [Output(f"output_{i}", *_described(value), min_sqnr_db=None) for i, value in enumerate(part.outputs)]
    if lowered.tosa:
        _name(part.module, arg_attrs=inputs, res_attrs=outputs)
    ops, bytecode = mlir.count_ops(part.module), folder / "main.mlirbc"
    mlir.write_text(part.module, folder / "main.mlir")
    if lowered.stablehlo:
        bytecode.write_bytes(mlir.serialize(part.module, lowered.stablehlo.version))
    else:
        mlir.write_bytecode(part.module, bytecode)
    file = bytecode
    if lowered.tosa:
        from compiler.targets.tosa.files import write_flatbuffer  # imports torch

        file = write_flatbuffer(bytecode, lowered.tosa)
    size = file.stat().st_size
    return ProgramSpec(
        name="main",
        role="forward",
        file=file.name,
        mlir=bytecode.name,
        ops=ops,
        inputs=inputs,
        outputs=outputs,
        bytes=size,
        samples=[],
    )


def _name(module: Any, **groups: Sequence[Tensor]) -> None:
    ir = mlir.ir
    with module.context:
        for key, tensors in groups.items():
            names = [ir.DictAttr.get({"tosa.tensor_name": ir.StringAttr.get(tensor.name)}) for tensor in tensors]
            mlir.main_of(module).attributes[key] = ir.ArrayAttr.get(names)


def _described(value: Value) -> tuple[str, list[Any]]:
    shape, dtype = mlir.tensor_type(value.type) or ([], "")
    return dtype, shape


def _bytes(value: Value) -> int:
    """The size of a value, or 0 if it cannot be an input or an output."""
    dtype, shape = _described(value)
    return math.prod(shape) * numpy_type(dtype).itemsize if dtype and None not in shape else 0


def _is_tensor(value: Value) -> bool:
    return "tensor<" in str(value.type).partition("<")[0] + "<"


def _whereabouts(location: Any) -> str:
    if isinstance(location, mlir.ir.NameLoc):
        return f" in {location.name_str}{_whereabouts(location.child_loc)}"
    return f" ({location.filename}:{location.start_line})" if isinstance(location, mlir.ir.FileLineColLoc) else ""
