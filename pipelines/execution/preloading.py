"""Importing the heavy libraries once, in the process that every stage is forked from."""

import ctypes
import gc
import importlib
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Imports only: a process that has run a torch op, XLA or MLIR cannot be forked safely.
_FOR_EVERY_MODEL = (
    "compiler.stages",
    "torch._dynamo",
    "torch.export._trace",
    "torch._inductor.sizevars",
    "jax.extend.backend",
)
_FOR_CHECKPOINTS = (
    "compiler.generation.subjects",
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
    _tune_allocation()
    with _silence():
        for name in _FOR_EVERY_MODEL + (_FOR_CHECKPOINTS if with_transformers else ()):
            # A stage that needs the module meets the same error, and reports it as that model's.
            with suppress(Exception):
                importlib.import_module(name)
    gc.freeze()  # or each fork's collections would touch, and so copy, every page


def _tune_allocation() -> None:
    """Asks for huge pages, and for freed blocks to be used again.

    Otherwise page faults take half the time with large tensors.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # which torch reads once
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 << 20)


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
