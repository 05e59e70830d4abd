"""Calling Arm's TOSA reference model, without the traces that it leaves in the process and on the machine."""

import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from tosa_tools import tosa_reference_model as reference

from compiler.errors import VerificationError

_LIBC = ctypes.CDLL(None)
_LIBC.fopen.restype = ctypes.c_void_p
_C_STDOUT, _SINK = ctypes.c_void_p.in_dll(_LIBC, "stdout"), _LIBC.fopen(os.devnull.encode(), b"we")
_OPENMP = ctypes.CDLL(reference.tosa_reference_model.__file__)
# The reference model keeps its settings in globals.
_ONE_AT_A_TIME = threading.Lock()


def run_flatbuffer(flatbuffer: bytes | bytearray, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    os.environ["TOSA_MODEL_NO_BACKTRACE"] = "1"  # otherwise it starts a debugger on an invalid graph
    with _ONE_AT_A_TIME, _printf_hidden():
        _unregister_openmp()
        outputs, status = reference.run(flatbuffer, inputs)
    if status != reference.GraphStatus.TOSA_VALID:
        raise VerificationError(
            f"the TOSA reference model ended with {status.name}: on these inputs the program does something "
            "that TOSA leaves undefined, such as an int32 overflow or an index out of range"
        )
    return outputs


@contextmanager
def _printf_hidden() -> Iterator[None]:
    """Each run prints a harmless warning on versions. Only C's stream is diverted, so other threads can still print."""
    saved, _C_STDOUT.value = _C_STDOUT.value, _SINK
    try:
        yield
    finally:
        _C_STDOUT.value = saved


def _unregister_openmp() -> None:
    """OpenMP notes each process in a file, which stays behind if that process is a fork or is killed.

    The file serves only to tell when two copies of the library are loaded.
    """
    _OPENMP.omp_get_max_threads()  # which starts it, if it has not started
    with suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}")
