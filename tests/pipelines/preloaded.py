"""Imported by the process from which the tests' commands are forked."""

import importlib
import sys

from pipelines.execution import preloading

preloading.preload(with_transformers=True)
# What each stage or report would otherwise import for itself.
for name in (
    "pandas",
    "compiler.targets.tosa.backend",
    "torch.fx.experimental.validator",
    "compiler.bundle.publishing",
):
    importlib.import_module(name)
# Luigi and the package read their settings on import, which each command must do for itself, in its own folder.
for name in [name for name in sys.modules if name.partition(".")[0] in ("luigi", "pipelines")]:
    del sys.modules[name]
