"""Convert PyTorch models to verified TOSA, StableHLO and linalg bundles.

Only the names in `__all__` are public. Importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from compiler import torchvision_ops  # noqa: F401
from compiler.errors import ConversionError, InputError, UnsupportedError, VerificationError

if TYPE_CHECKING:
    from compiler.api import convert
    from compiler.bundle.loading import Bundle, load_bundle

__all__ = ["Bundle", "ConversionError", "InputError", "UnsupportedError", "VerificationError", "convert", "load_bundle"]

_LAZY = {"convert": "compiler.api", "load_bundle": "compiler.bundle.loading", "Bundle": "compiler.bundle.loading"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'compiler' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
