"""One error for everything in a model that cannot be converted."""

from collections import Counter
from dataclasses import dataclass

from compiler.errors import UnsupportedError
from compiler.graph.ir import Origin


class Refusal(Exception):
    """One op cannot be converted faithfully. The text is the reason."""


@dataclass(frozen=True)
class Problem:
    op: str
    origin: Origin
    reason: str


def unsupported(problems: list[Problem], what: str) -> UnsupportedError:
    """`what` ends the sentence "2 ops ...", and reads the same after "1 op"."""
    counts = Counter((problem.op, problem.reason) for problem in problems)
    origins = {(problem.op, problem.reason): problem.origin for problem in reversed(problems)}
    lines = [f"  {op} x{count} in {origins[op, reason]}: {reason}" for (op, reason), count in counts.items()]
    head = f"{len(lines)} op{'s' * (len(lines) > 1)} {what}"
    remedy = "Rewrite them in the model, or use `outputs` to leave out the outputs that need them."
    return UnsupportedError("\n".join([head, *lines, remedy]))
