"""Imported by the process from which the tests' commands are forked."""

import importlib
import sys

from pipelines.execution import preloading

preloading.preload(with_transformers=True)
importlib.import_module("pandas")
# Luigi and the package read their settings on import, which each command must do for itself, in its own folder.
for name in [name for name in sys.modules if name.partition(".")[0] in ("luigi", "pipelines")]:
    del sys.modules[name]
