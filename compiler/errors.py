"""The errors that users see. Each message names a cause and a remedy."""

import shlex
from contextlib import suppress


class ConversionError(Exception):
    """A model could not be converted, or a bundle could not be used."""


class InputError(ConversionError, ValueError):
    """An option, a file or a tensor that the user gave is wrong."""


class UnsupportedError(ConversionError):
    """The model does something that cannot be captured, or that the target cannot express."""


class VerificationError(ConversionError):
    """A program is illegal, does not run, or disagrees with PyTorch."""


def install_command(extra: str) -> str:
    """The remedy for a missing optional package: the pip command for one of the project's extras.

    It names the extra's own packages, so it works wherever the project came from. The project is not on PyPI, where
    its name would give nothing, or a stranger's code.
    """
    from importlib import metadata  # slow to import

    with suppress(metadata.PackageNotFoundError):
        declared = (line.partition("; ") for line in metadata.requires("hf2mlir") or ())
        if packages := [package for package, _, marker in declared if marker == f'extra == "{extra}"']:
            return f"`{shlex.join(['pip', 'install', *packages])}`"
    return f"`pip install '.[{extra}]'` in the project's folder"
