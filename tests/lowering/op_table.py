"""The generated part of docs/ops.md. `python -m tests.lowering.op_table` rewrites it."""

import sys
from collections import defaultdict
from pathlib import Path

from compiler.graph.passes.complex_numbers import COMPLEX_RULES
from compiler.lowering.registry import RULES
from tests.lowering import table

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
MARKER = "<!-- `python -m tests.lowering.op_table` writes the rest of this page from the registry. -->\n"


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def generated():
    by_file, left_out = defaultdict(list), defaultdict(list)
    for op, rule in RULES.items():
        by_file[Path(sys.modules[rule.lower.__module__].__file__).name].append(op.overloadpacket.__name__)
    by_file["../graph/passes/complex_numbers.py"] = [family.__name__ for family in COMPLEX_RULES]
    with_rule = {name for names in by_file.values() for name in names}
    for name, reason in table.CORE_LEFT_OUT.items():
        left_out[reason].append(name)
    lines = ["## Ops with a rule", "", "| In `compiler/lowering/` | Ops |", "|---|---|"]
    lines += [f"| `{file}` | {_listed(names)} |" for file, names in sorted(by_file.items())]
    lines += ["", "## The rest of Core ATen", ""]
    lines += [f"Converted by decomposition, or while capturing: {_listed(set(table.CORE) - with_rule)}.", ""]
    lines += ["| Left out of the proof | Why |", "|---|---|"]
    lines += [f"| {_listed(names)} | {reason} |" for reason, names in left_out.items()]
    return "\n".join(lines) + "\n"


def current_page():
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "\n" + generated()


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
