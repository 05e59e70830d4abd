"""The kinds of assumption that a program makes. `passes/settling.py` proves, limits, checks or refuses each one."""

from compiler.graph.ir import AssumptionKind

WITHIN_BOUND = AssumptionKind(
    "within_size_bound",
    "a size that depends on the data is above the size_bound of {size_bound}, in {places}. Convert with a larger one.",
)
TRACED_PATH = AssumptionKind(
    "takes_traced_path",
    "on these inputs the model takes another path than on its example, in {places}. "
    "Use torch.where or torch.cond there, so that the program holds both.",
)
TRACED_SIZES = AssumptionKind(
    "sizes_as_traced",
    "at these sizes the model takes another path than on its example, in {places}. "
    "Convert it for these sizes, or write the branch with torch.cond.",
)
ASSERTED = AssumptionKind(
    "assertions_hold",
    "these inputs fail an assertion of the model or of an op, such as that a matrix has an inverse, in {places}. "
    "Check the inputs. If a size that depends on the data is 1 there, expand that tensor in place of broadcasting it.",
)
NOT_SQUEEZED = AssumptionKind(
    "squeezes_as_traced",
    "a size that depends on the data is 1 on these inputs, so `squeeze` drops that axis too, in {places}. "
    "Name the axis to drop, as in `squeeze(1)`.",
    must_hold_on_example=True,
)
FITS_32_BITS = AssumptionKind(
    "fits_32_bits",
    "on these inputs an integer does not fit in 32 bits, in {places}. Programs have no int64 tensors: "
    "use smaller numbers, or reduce that one with `%` or `&` first.",
    may_limit_inputs=True,
    must_hold_on_example=True,
)
FLOAT32_SUFFICES = AssumptionKind(
    "float32_suffices",
    "on these inputs the result needs float64, in {places}, and programs compute in float32. "
    "Take the large part off before the call, such as the first timestamp from all of them.",
    may_limit_inputs=True,
)
# In the order of their check outputs. The first that fails explains the later ones.
KINDS = (WITHIN_BOUND, TRACED_SIZES, TRACED_PATH, NOT_SQUEEZED, ASSERTED, FITS_32_BITS, FLOAT32_SUFFICES)
