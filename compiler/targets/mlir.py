"""The base of the emitters, which turn primitives into an MLIR module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiler.errors import VerificationError
from compiler.graph.ir import Origin, Size
from compiler.primitives.primitive import Dispatcher, P, handles
from compiler.primitives.value import Function, Value, in_order
from compiler.runtime.mlir import ir, new_context
from compiler.spec import manifest

ELEMENT_TYPES = {getattr(torch, name): element for name, element in manifest.ELEMENT_TYPES.items()}
Attributes = dict[str, Any]
StandIn = Callable[[torch.Tensor, Any], Any]


class Emitter(Dispatcher):
    """Turns a function of primitives into a module. A subclass `handles` each primitive that its target keeps."""

    element_types = ELEMENT_TYPES

    def __init__(self, function: Function) -> None:
        self.function = function
        self.context = new_context()
        self.emitted: dict[Value, Any] = {}
        self._cache: dict[Any, Any] = {}
        self._origin = Origin()

    def module(self, stand_in: StandIn | None = None) -> Any:
        """The function as an MLIR module. `stand_in` may give another attribute for a constant's data and type."""
        self._stand_in = stand_in
        arguments = self.function.inputs | self.function.weights
        outputs = self.function.outputs
        with self.context, ir.Location.unknown():
            module = ir.Module.create()
            types = [[self.type_of(value) for value in group.values()] for group in (arguments, outputs)]
            attributes = {
                "sym_name": ir.StringAttr.get("main"),
                "function_type": ir.TypeAttr.get(ir.FunctionType.get(*types)),
                "arg_attrs": ir.ArrayAttr.get([ir.DictAttr.get(self.naming(name)) for name in arguments]),
                "res_attrs": ir.ArrayAttr.get([ir.DictAttr.get(self.naming(name)) for name in outputs]),
            }
            main = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
            block = main.regions[0].blocks.append(*types[0])
            self.emitted.update(zip(arguments.values(), block.arguments, strict=True))
            with ir.InsertionPoint(block):
                for value in in_order(outputs.values()):
                    if not self.is_lazy(value):
                        self.get(value)
                ir.Operation.create("func.return", operands=self.returned([self.get(v) for v in outputs.values()]))
            try:
                module.operation.verify()
            except ir.MLIRError as error:
                raise VerificationError(f"the lowering made invalid IR, which is a bug: {str(error)[:600]}") from None
        return module

    def get(self, value: Value) -> Any:
        if value not in self.emitted:
            previous, self._origin = self._origin, value.origin
            self.emitted[value] = self.emit(value)
            self._origin = previous
        return self.emitted[value]

    def emit(self, value: Value) -> Any:
        return self.handlers[value.kind](self, value, *value.operands, **value.attributes)

    def loop(self, name: str, terminator: str, operands: Sequence[Value], body: Function) -> Any:
        """A while loop whose regions refer to nothing outside them, as TOSA demands."""
        op = self.operation(name, operands, operands, {}, regions=2)
        test, step = (region.blocks.append(*map(self.type_of, operands)) for region in op.regions)
        with ir.InsertionPoint(test):
            self.operation(terminator, [], [test.arguments[0]], {})
        outer = self.function, self.emitted, self._cache
        self.function, self._cache = body, {}
        self.emitted = dict(zip(body.inputs.values(), step.arguments, strict=True))
        with ir.InsertionPoint(step):
            for value in in_order(body.outputs.values()):
                if not self.is_lazy(value):
                    self.get(value)
            results = [*map(self.get, body.outputs.values()), *list(step.arguments)[len(body.outputs) :]]
            self.operation(terminator, [], results, {})
        self.function, self.emitted, self._cache = outer
        return op.results

    @handles(P.RESULT)
    def emit_result(self, value: Value, loop: Value, index: int) -> Any:
        return self.get(loop)[index]

    def is_lazy(self, value: Value) -> bool:
        """Whether users may absorb this value, so that it is emitted only if one asks for it."""
        return value.kind == P.CONST

    def naming(self, name: str) -> Attributes:
        return {}

    def returned(self, results: list[Any]) -> list[Any]:
        return results

    def once(self, key: Any, make: Any) -> Any:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def tensor_type(self, shape: Sequence[Size], dtype: torch.dtype | str) -> Any:
        element = dtype if isinstance(dtype, str) else self.element_types[dtype]
        sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in shape)
        return self.once(sizes + element, lambda: ir.Type.parse(f"tensor<{sizes}{element}>"))

    def type_of(self, value: Value) -> Any:
        return self.tensor_type(value.shape, value.dtype)

    def op(self, name: str, result: Any, *operands: Any, **attributes: Any) -> Any:
        """One op with one result. Operands may be values or MLIR results; attributes may be Python data."""
        return self.operation(name, [result], operands, attributes).result

    def operation(
        self, name: str, results: Sequence[Any], operands: Sequence[Any], attributes: Attributes, regions: int = 0
    ) -> Any:
        return ir.Operation.create(
            name,
            results=[self.type_of(result) if isinstance(result, Value) else result for result in results],
            operands=[self.get(operand) if isinstance(operand, Value) else operand for operand in operands],
            attributes={key: self.attribute(item) for key, item in attributes.items()},
            regions=regions,
            loc=self.once(self._origin, lambda: location_of(self._origin)),
        )

    def attribute(self, item: Any) -> Any:
        if isinstance(item, bool):
            return ir.BoolAttr.get(item)
        if isinstance(item, int):
            return self.attribute(f"{item} : i64")
        if isinstance(item, str):
            return self.once(("attribute", item), lambda: ir.Attribute.parse(item))
        return ir.DenseI64ArrayAttr.get(list(item)) if isinstance(item, list | tuple) else item

    def dense(self, data: torch.Tensor) -> Any:
        tensor = self.tensor_type(data.shape, data.dtype)
        if self._stand_in and (attribute := self._stand_in(data, tensor)) is not None:
            return attribute
        if data.numel() == 0:
            return ir.Attribute.parse(f"dense<> : {tensor}")
        if data.dtype == torch.bool:
            return ir.DenseElementsAttr.get(data.contiguous().reshape(-1).numpy(), shape=list(data.shape))
        return ir.DenseElementsAttr.get(as_words(data).numpy(), type=tensor)


def as_words(data: torch.Tensor) -> torch.Tensor:
    """The tensor's bytes in row-major order, as a vector of integers of its own width."""
    words = data.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[data.element_size()])
    return words.contiguous().reshape(-1)


def location_of(origin: Origin) -> Any:
    file, _, line = origin.source.rpartition(":")
    source = ir.Location.file(file, int(line), 0) if file else ir.Location.unknown()
    return ir.Location.name(origin.module, source) if origin.module else source
