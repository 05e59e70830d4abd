"""The limits of each Ethos-U, from `vela --supported-ops-report`, and its costs, from Vela's estimates."""

from dataclasses import replace

from compiler.devices.ethos_u.rules import RULES, SCORE_STEP, U55_RULES
from compiler.lowering.integer.profile import Costs, Profile
from compiler.primitives.primitive import P

_U85 = Profile(
    int8_only=frozenset(),
    storage_bits=8,
    takes_channels_last=True,
    rounds_tables=True,
    score_step=SCORE_STEP,
    rules=RULES,
)
_U55 = replace(
    _U85,
    lacks=frozenset({P.GATHER, P.SCATTER, P.SELECT, P.EQ, P.GT, P.GE, P.AND, P.OR, P.XOR, P.NOT, P.DIV, P.SHR}),
    int8_only=frozenset({P.TABLE, P.MATMUL}),
    has_bools=False,
    has_3d_kernels=False,
    rules=U55_RULES,
    alternative="an Ethos-U85",
)


def u85(name: str) -> Profile:
    return replace(_U85, name=name, costs=_costs(name, product=3, table=1.5))


def u55(name: str) -> Profile:
    """The profile of an Ethos-U55 or U65.

    Both emulate a 16-bit table, and multiply two activations one row at a time.
    """
    return replace(_U55, name=name, costs=_costs(name, product=1.2 * 256, table=12))


def _costs(name: str, product: float, table: float) -> Costs:
    """The costs for this size of NPU.

    `product` is in multiplications of a layer, and `table` in cycles of an NPU of 256 MACs.
    """
    macs = int(name.rpartition("-")[2])
    slowness = 256 / min(macs, 256)  # more MACs than that do not speed up an elementwise op
    return Costs(1 / macs, product / macs, {16: 0.25 * slowness, 32: 4 * slowness}, table * slowness, smoothing=512)
