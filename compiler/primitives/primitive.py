"""The ops of the primitive IR, their attributes, and how a builder or an emitter takes one on."""

from collections.abc import Callable
from enum import StrEnum, auto
from typing import Any, ClassVar, TypedDict, TypeVar

from compiler.graph.ir import Size

Method = TypeVar("Method", bound=Callable[..., Any])


class Primitive(StrEnum):
    """The ops of the second IR. `evaluate` says what each one means."""

    INPUT, CONST, SIZE, IOTA = auto(), auto(), auto(), auto()

    ABS, NEG, NOT, CLZ, SIGN, FLOOR, CEIL, ROUND = auto(), auto(), auto(), auto(), auto(), auto(), auto(), auto()
    EXP, EXPM1, LOG, LOG1P, SQRT, RSQRT, RECIPROCAL = auto(), auto(), auto(), auto(), auto(), auto(), auto()
    SIN, COS, TANH, SIGMOID, ERF = auto(), auto(), auto(), auto(), auto()
    # DIV of integers truncates, REM has the dividend's sign, and SHR keeps the sign.
    ADD, SUB, MUL, DIV, ROUNDED_DIV, REM, POW, ATAN2 = auto(), auto(), auto(), auto(), auto(), auto(), auto(), auto()
    MAX, MIN, AND, OR, XOR, SHL, SHR = auto(), auto(), auto(), auto(), auto(), auto(), auto()
    EQ, GT, GE = auto(), auto(), auto()
    # CAST truncates floats and wraps integers; ROUND_TO rounds floats to the nearest even integer and saturates.
    SELECT, CLAMP, CAST, ROUND_TO, TABLE = auto(), auto(), auto(), auto(), auto()

    RESHAPE, TRANSPOSE, BROADCAST, SLICE, PAD, CONCAT, REVERSE = auto(), auto(), auto(), auto(), auto(), auto(), auto()
    TAKE, PUT, REDUCE, ARGMAX, ARGSORT = auto(), auto(), auto(), auto(), auto()
    MATMUL, CONV, POOL = auto(), auto(), auto()
    # While the first operand of WHILE holds, `body` takes all operands and gives the first few anew. RESULT picks one.
    WHILE, RESULT = auto(), auto()

    # The forms that TOSA's builder rewrites to. PERMUTE and TILE are a transpose and a broadcast that stay in place.
    RESCALE, SCALED_MUL, OFFSET_MATMUL, DENSE_CONV, DEPTHWISE_CONV = auto(), auto(), auto(), auto(), auto()
    POOL2D, GATHER, SCATTER, CAST_SIGNED, DEFINED_POW = auto(), auto(), auto(), auto(), auto()
    PERMUTE, TILE, ROUNDED_SHR = auto(), auto(), auto()
    # With the int16 extension: products of int16 whose 48-bit sums are rescaled at once.
    SCALED_CONV, SCALED_MATMUL = auto(), auto()

    # The forms that StableHLO's builders rewrite to.
    BOUND, SORT, SCATTER_ROWS, CONVOLUTION, QUANTIZE, DEQUANTIZE = auto(), auto(), auto(), auto(), auto(), auto()
    # BARRIER is an identity that no compiler folds through. PAIRED_SUM sums `a + b` over an axis, which it drops.
    BARRIER, PAIRED_SUM = auto(), auto()
    # One op for a whole function of primitives, its `decomposition`.
    COMPOSITE = auto()


P = Primitive
UNARY = frozenset({P.ABS, P.NEG, P.NOT, P.CLZ, P.FLOOR, P.CEIL, P.ROUND, P.EXP, P.EXPM1, P.LOG, P.LOG1P, P.SQRT})
UNARY |= {P.RSQRT, P.RECIPROCAL, P.SIN, P.COS, P.TANH, P.SIGMOID, P.ERF}
COMPARISONS = frozenset({P.EQ, P.GT, P.GE})
BINARY = COMPARISONS | {P.ADD, P.SUB, P.MUL, P.DIV, P.ROUNDED_DIV, P.REM, P.POW, P.ATAN2, P.MAX, P.MIN}
BINARY |= {P.AND, P.OR, P.XOR, P.SHL, P.SHR, P.ROUNDED_SHR}
ELEMENTWISE = UNARY | BINARY | {P.SELECT, P.CLAMP, P.CAST, P.ROUND_TO, P.TABLE}
VIEWS = frozenset({P.RESHAPE, P.TRANSPOSE, P.SLICE})


class Attributes(TypedDict, total=False):
    """Each name has one type, whichever primitive carries it."""

    name: str
    body: Any  # a Function
    index: int
    expression: Size
    low: float
    high: float
    axis: int
    axes: tuple[int, ...]
    order: tuple[int, ...]
    starts: tuple[Size, ...]
    steps: tuple[int, ...]
    combine: Any  # "sum", "prod", "max" or "min"; also "mean" for a pool, and None for a write that replaces
    descending: bool
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]
    groups: int
    depthwise: bool
    zero_point: int
    input_zero_point: int
    zero_points: tuple[int, int]
    multipliers: tuple[int, ...]
    shifts: tuple[int, ...]
    shift: int
    composite: Any
    type: Any  # a quantized type of StableHLO


def handles(*primitives: Primitive) -> Callable[[Method], Method]:
    """Marks a method of a `Dispatcher`, which is called as `method(value, *operands, **attributes)`."""

    def mark(method: Method) -> Method:
        vars(method)["primitives"] = primitives
        return method

    return mark


class Dispatcher:
    """A builder or an emitter. Of several methods for one primitive, the class that inheritance puts first wins."""

    handlers: ClassVar[dict[Primitive, Callable[..., Any]]] = {}

    def __init_subclass__(cls) -> None:
        methods = [method for base in reversed(cls.__mro__) for method in vars(base).values()]
        cls.handlers = {primitive: method for method in methods for primitive in getattr(method, "primitives", ())}
