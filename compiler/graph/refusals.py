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

    @property
    def title(self) -> str:
        """The op's name, after the function that the model called if the op is only a part of that."""
        called = self.origin.op.strip("_")
        return f"{called} (as {self.op})" if called and called not in self.op.replace("._", ".").split(".") else self.op


def unsupported(problems: list[Problem], what: str) -> UnsupportedError:
    """One error that lists all the problems. `what` ends the sentence "2 ops ...", and reads the same after "1 op"."""
    counts = Counter((problem.title, problem.reason) for problem in problems)
    origins = {(problem.title, problem.reason): problem.origin for problem in reversed(problems)}
    lines = [f"  {op} x{count} in {origins[op, reason]}: {reason}" for (op, reason), count in counts.items()]
    head = f"{len(lines)} op{'s' * (len(lines) > 1)} {what}"
    remedy = "Rewrite them in the model, or use `outputs` to leave out the outputs that need them."
    return UnsupportedError("\n".join([head, *lines, remedy]))
