"""Ending a command on Ctrl-C.

Python's KeyboardInterrupt cannot be relied on for that: it is lost when it is raised in a fork hook or a finalizer, and
libraries turn it into other errors while they are imported. A run is safe to kill anywhere, so it is killed instead.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from pipelines import terminal

_MESSAGE = b"\ninterrupted; the finished stages are kept, and the next run goes on from them\n"
_DYING_SECONDS = 0.2
_MAX_DESCRIPTORS = 1 << 16


def stop_on_interrupt(clean_up: Callable[[], None]) -> None:
    """Makes Ctrl-C end the run's processes. `clean_up` runs once the stages have ended and the locks are free."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return  # as in a shell's background job
    command, errors = os.getpid(), os.dup(2)  # which is silenced at times

    def stop(number: int, frame: FrameType | None) -> None:
        try:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if os.getpid() == command:
                for worker in multiprocessing.active_children():
                    worker.kill()
                terminal.end_live()
                with suppress(OSError):
                    os.write(errors, _MESSAGE)
                # This frees the locks, and has each stage's process group kill itself.
                os.closerange(3, _MAX_DESCRIPTORS)
                time.sleep(_DYING_SECONDS)
                clean_up()
        finally:
            signal.raise_signal(signal.SIGINT)  # by which a calling shell knows to stop too
            os._exit(128 + signal.SIGINT)  # a container's first process outlives that

    signal.signal(signal.SIGINT, stop)
