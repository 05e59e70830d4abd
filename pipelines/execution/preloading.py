"""Importing the heavy libraries once, in the process that every stage is forked from."""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

# Imports only: a process that has run a torch op, XLA or MLIR cannot be forked safely.
_FOR_EVERY_MODEL = (
    "compiler.stages",
    "torch._dynamo",
    "torch.export._trace",
    "torch._inductor.sizevars",
    "jax.extend.backend",
)
_FOR_CHECKPOINTS = (
    "compiler.frontend.pretrained",
    "transformers.modeling_layers",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.processing_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.generation.utils",
)


def share_cores(workers: int) -> None:
    """Must come before torch is imported."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // workers)))


@cache
def preload(with_transformers: bool) -> None:
    with _silence():
        for name in _FOR_EVERY_MODEL + (_FOR_CHECKPOINTS if with_transformers else ()):
            # A stage that needs the module meets the same error, and reports it as that model's.
            with suppress(Exception):
                importlib.import_module(name)
    gc.freeze()  # or each fork's collections would touch, and so copy, every page


@contextmanager
def _silence() -> Iterator[None]:
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)
