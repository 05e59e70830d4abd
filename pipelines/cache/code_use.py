"""Which of the compiler's files each stage can reach, read from the source without importing it."""

import ast
import os
import re
from functools import cache
from pathlib import Path

import compiler
from pipelines import files

_COMPILER = Path(compiler.__file__).parent
# Every stage passes through these, so they are followed function by function. Other modules count as a whole.
_DISPATCHERS = ("stages.py", "conversion.py")
_IMPORT = re.compile(r"^[ \t]*(?:from compiler([\w.]*) import (\([^)]*\)|.*)|import compiler([\w.]*))", re.MULTILINE)
# A module that is named in a string may be imported by that name.
_NAMED = re.compile(r"[\"']compiler((?:\.\w+)+)")


@cache
def sources() -> dict[str, bytes]:
    names = [name for name in files.names_under(_COMPILER) if not re.search(r"__pycache__|(^|/)\.", name)]
    return {name: (_COMPILER / name).read_bytes() for name in names}


def files_used(stage: str) -> set[str]:
    reached, pending = set(), [f"stages.py:{stage}"]
    while pending:
        node = pending.pop()
        if node not in reached and node.partition(":")[0] in sources():
            reached.add(node)
            pending += _uses(node)
    return {"__init__.py", *(node.partition(":")[0] for node in reached)}


@cache
def _uses(node: str) -> list[str]:
    """What a file, or a `file:function`, needs. Files that do not exist may be among them."""
    name, _, function = node.partition(":")
    if not name.endswith(".py"):
        return []
    text = sources()[name].decode()
    if function:
        try:
            return _function_uses(name, function)
        except (SyntaxError, KeyError):
            return [name]
    folder = os.path.dirname(name)
    # A module may read the data files beside it, and one that imports by name may import anything there.
    imports_by_name = "import_module" in text or "__import__" in text
    neighbours = [other for other in sources() if folder and other.startswith(f"{folder}/")]
    uses = [other for other in neighbours if imports_by_name or not other.endswith(".py")]
    for parent, members, module in _IMPORT.findall(text):
        uses += _candidates(parent or module, re.findall(r"\w+", members))
    return uses + [file for module in _NAMED.findall(text) for file in _candidates(module, [])]


def _function_uses(name: str, function: str) -> list[str]:
    imported, defined = _top_level(name)
    uses = []
    for node in ast.walk(defined[function]):
        if isinstance(node, ast.Import | ast.ImportFrom):
            uses += [file for candidates in _bindings(node).values() for file in candidates]
        elif isinstance(node, ast.Name) and node.id in defined:
            uses.append(f"{name}:{node.id}")
        elif isinstance(node, ast.Name) and f"{node.id}.py" not in _DISPATCHERS:
            uses += imported.get(node.id, [])
        elif isinstance(node, ast.Attribute) and f"{getattr(node.value, 'id', '')}.py" in _DISPATCHERS:
            uses.append(f"{ast.unparse(node.value)}.py:{node.attr}")
    return uses


@cache
def _top_level(name: str) -> tuple[dict[str, list[str]], dict[str, ast.AST]]:
    imported: dict[str, list[str]] = {}
    defined: dict[str, ast.AST] = {}
    for statement in ast.parse(sources()[name]).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            defined[statement.name] = statement
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for bound, candidates in _bindings(node).items():
                    imported.setdefault(bound, []).extend(candidates)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[node.id] = statement
    return imported, defined


def _bindings(node: ast.Import | ast.ImportFrom) -> dict[str, list[str]]:
    bindings = {}
    for alias in node.names:
        module, members = (node.module or "", [alias.name]) if isinstance(node, ast.ImportFrom) else (alias.name, [])
        if module.partition(".")[0] == "compiler":
            bindings[alias.asname or alias.name.partition(".")[0]] = _candidates(
                module.removeprefix("compiler"), members
            )
    return bindings


def _candidates(module: str, members: list[str]) -> list[str]:
    """The files that importing `members` from `compiler<module>` may run."""
    parts = module.split(".")[1:]
    paths = [parts[:length] for length in range(1, len(parts) + 1)] + [[*parts, member] for member in members]
    return ["/".join(path) + ending for path in paths for ending in (".py", "/__init__.py")]
