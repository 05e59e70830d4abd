"""Reading a .pt2 file without letting anything in it run as code.

`torch.export.load` unpickles objects, evaluates the text of sizes, imports what a tree's description names, and writes
the graph's names and targets into Python source. So an untrusted file is first checked to hold only a plain graph.
"""

import ast
import json
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.export.pt2_archive import PT2ArchiveReader

from compiler.errors import InputError

_REMEDY = "Save a program that holds only tensors and PyTorch's ops, or set `trust_remote_code: true` if you trust it."
# The loader asks for unrestricted pickles in several places, and only this variable overrules it.
_ONLY_TENSORS = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}
# Native code, and objects that the loader gives to `pickle.loads`.
_EXECUTABLE_ENTRY = re.compile(r"data/aotinductor/|data/constants/(?:.*/)?(?:custom|opaque)_obj", re.IGNORECASE)
_GRAPH_BEFORE_2_8 = "serialized_exported_program.json"

_OPERATOR = re.compile(
    r"torch\.ops\.(?:aten|prims|quantized|quantized_decomposed|quant|pt2e_quant|torchao|torchvision|transformers)"
    r"\.(?!from_file\.|save\.|__(?:class|dict|getattr|getattribute|init)__)\w+\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(?:cond|while_loop|scan|associative_scan|map_impl|flex_attention|out_dtype"
    r"|wrap_with_set_grad_enabled|wrap_with_autocast|auto_functionalized|auto_functionalized_v2)"
    r"|_operator\.(?:getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|[lr]shift|and_|or_|not_|eq|ne|[lg][et])"
    r"|math\.(?:ceil|floor|trunc)|torch\._?sym_[a-z]+|torch\._functorch\.predispatch\._?(?:vmap|add|remove|lazy)_\w+",
    re.ASCII,
)
_SIZE_FUNCTIONS = re.compile(
    r"Integer|Rational|Add|Mul|Pow|Abs|Max|Min|Mod|floor|ceiling|And|Or|Not|Eq|Ne|Equality|Unequality"
    r"|(?:Strict)?(?:Less|Greater)Than|Piecewise|ExprCondPair|Where|Identity|ModularIndexing|PythonMod|[LR]Shift"
    r"|(?:Floor|Clean|Ceil|FloatTrue|IntTrue)Div|(?:Ceil|Floor|Trunc|Round)ToInt|(?:Trunc)?ToFloat|RoundDecimal"
    r"|PowByNatural|FloatPow|IsNonOverlappingAndDenseIndicator|(?:OpaqueUnaryFn|BitwiseFn)_[a-z0-9_]+"
)
_SIZE_NAME = re.compile(r"(?:s|u|zu?f)\d+|true|false|oo|int_oo")
_SIZE_TEXT = {"Symbol": _SIZE_NAME, "Float": re.compile(r"[-+.\de]+")}
_ATTRIBUTE_PATH = re.compile(r"(?!(?:.*\.)?__)[^\"'\\\n\r]*")


def load_saved_program(path: Path, trusted: bool) -> torch.export.ExportedProgram:
    """Loads a .pt2 file, and refuses one that holds code unless it is `trusted`.

    Its guards are code too, so call its `module` only with `check_guards=False`.
    """
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a program saved by torch.export.save")
    try:
        if not trusted and (found := next(_code_in(path), None)):
            raise InputError(f"{path} holds {found}, which would run code when it loads. {_REMEDY}")
        with path.open("rb") as file, nullcontext() if trusted else mock.patch.dict(os.environ, _ONLY_TENSORS):
            program = torch.export.load(file)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} holds a pickle that would run code when it loads. {_REMEDY}") from error
    except Exception as error:  # the loader reports a bad archive with many kinds of exception
        raise InputError(
            f"cannot load {path}: {' '.join(str(error).split())[:300]} Save it with torch {torch.__version__}, from a "
            "model that returns tensors in plain tuples or dicts, or build the model in a `factory`."
        ) from error
    if not program.example_inputs:
        raise InputError(f"{path} has no example inputs. Load it in a `factory` that returns it with some.")
    return program


def _code_in(path: Path) -> Iterator[str]:
    """Each layout is read with the reader that the loader uses for it, since two readers of one zip may disagree."""
    with zipfile.ZipFile(path) as archive:
        graphs = [archive.read(_GRAPH_BEFORE_2_8)] if _GRAPH_BEFORE_2_8 in archive.namelist() else []
    try:
        with path.open("rb") as file, PT2ArchiveReader(file) as reader:
            names = reader.get_file_names()
            if any(map(_EXECUTABLE_ENTRY.search, names)):
                yield "compiled code or pickled objects"
            graphs += [reader.read_bytes(name) for name in names if name.startswith("models/")]
    except RuntimeError:
        if not graphs:
            raise
    for graph in graphs:
        for key, text in _texts(json.loads(graph), ""):
            kind, is_plain = _PLAIN_TEXT.get(key) or (("name", _is_name) if key.endswith("name") else ("", None))
            if is_plain and not is_plain(text):
                yield f"the {kind} {text[:80]!r}"


def _texts(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Every string, with the key that it stands under."""
    if isinstance(value, dict):
        if key in ("expr_str", "target", "as_operator") or key.endswith("name"):
            yield key, str(value)  # the loader does not check types, and would evaluate the strings inside
        for inner, item in value.items():
            yield from _texts(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, str):
        yield key, value


def _is_name(text: str) -> bool:
    return not text or text.isidentifier()


def _is_size(text: str) -> bool:
    """Whether it is only arithmetic on numbers and symbols. sympy evaluates a string in any other place too."""

    def is_plain(node: ast.AST) -> bool:
        match node:
            case ast.Constant(value=int() | float()):
                return True
            case ast.Name(id=name):
                return bool(_SIZE_NAME.fullmatch(name))
            case ast.Call(func=ast.Name(id=name), args=[ast.Constant(value=str(inner))], keywords=keywords):
                is_text = name in _SIZE_TEXT and _SIZE_TEXT[name].fullmatch(inner)
                return bool(is_text) and all(is_plain(each.value) for each in keywords)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                return bool(_SIZE_FUNCTIONS.fullmatch(name)) and all(map(is_plain, args))
            case ast.BinOp() | ast.UnaryOp() | ast.Compare():
                return all(is_plain(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
        return False

    return is_plain(ast.parse(text, mode="eval").body)


def _is_tree(text: str) -> bool:
    """Whether the description of nested arguments names no class to import."""

    def is_plain(node: Any) -> bool:
        context = node["context"]
        if node["type"] == "collections.defaultdict":
            return False
        if isinstance(context, str) and context.lstrip().startswith(("[", "{")):
            context = json.loads(context)
        return "__enum__" not in json.dumps(context) and all(map(is_plain, node["children_spec"]))

    return is_plain(json.loads(text)[1])


def _is_arguments(text: str) -> bool:
    """The keywords of a call become the names of a function's parameters."""
    _, *others = json.loads(text)[1]["children_spec"]
    keywords = (key for tree in others for key in json.loads(tree["context"]) or ())
    return _is_tree(text) and all(isinstance(key, str) and key.isidentifier() for key in keywords)


_PATHS = ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name", "fqn")
# By the key in the graph's JSON. Any other key that ends in "name" holds the name of a variable.
_PLAIN_TEXT: dict[str, tuple[str, Callable[[str], Any]]] = {
    "expr_str": ("size", _is_size),
    "forward_arg_names": ("name", _is_name),
    "in_spec": ("arguments", _is_arguments),
    "out_spec": ("results", _is_tree),
    **dict.fromkeys(("target", "as_operator"), ("op", _OPERATOR.fullmatch)),
    **dict.fromkeys(_PATHS, ("name", _ATTRIBUTE_PATH.fullmatch)),
}
