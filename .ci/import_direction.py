"""Fails when an import points up: `compiler` must know nothing of `pipelines` or Luigi, and neither of the tests."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

FORBIDDEN = {
    "compiler": {"pipelines", "luigi", "tests", "benchmarks"},
    "pipelines": {"torch", "transformers", "tests", "benchmarks"},
}


def imports(file: Path) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.lineno, "." * node.level + (node.module or "")


def violations(root: Path) -> Iterator[str]:
    for package, forbidden in FORBIDDEN.items():
        for file in sorted((root / package).rglob("*.py")):
            for line, module in imports(file):
                if module.startswith("."):  # the cache's keys follow absolute imports only
                    yield f"{file.relative_to(root)}:{line}: write the relative import {module} in full"
                elif module.partition(".")[0] in forbidden:
                    yield f"{file.relative_to(root)}:{line}: {package} must not import {module}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1])) or None)
