"""A function run in a forked process, so that a crash, a hang or a leak costs only that call."""

import ctypes
import errno
import faulthandler
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, Literal, NoReturn

from compiler.errors import ConversionError
from compiler.files import readable_size
from pipelines.execution.memory import Gauge

_PR_SET_PDEATHSIG = 1
_MAX_LOG_BYTES = 1 << 20
_POLL_SECONDS = 0.05
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The leader of a process group, which kills all of it once its input closes. Even `kill -9` of this process does that.
_LEADER = ("/bin/sh", "-c", "read _; kill -s KILL 0")


@dataclass
class Result:
    value: Any = None
    error: str | None = None
    log: str = ""  # all that the process printed, and its traceback
    warnings: list[str] = field(default_factory=list)
    peak_memory: int = 0
    seconds: float = 0.0
    stopped_for: Literal["time", "memory"] | None = None


def call(
    work: Callable[[], object],
    timeout: float,
    on_note: Callable[[str], None] = lambda text: None,
    on_progress: Callable[[str, int, int], None] = lambda activity, done, total: None,
    allows_memory: Callable[[int], bool] = lambda used: True,
) -> Result:
    """Runs `work` in a process of its own.

    `work` returns what can be pickled. Nothing that it starts outlives this call, or this process.
    """
    with tempfile.TemporaryFile() as output, subprocess.Popen(_LEADER, stdin=subprocess.PIPE, process_group=0) as group:
        assert group.stdin
        reader, writer = Pipe(duplex=False)
        sys.stdout.flush()
        sys.stderr.flush()
        parent, start = os.getpid(), time.monotonic()
        child = os.fork()
        if child == 0:
            _serve(work, parent, group.pid, writer, output, unused=(reader.fileno(), group.stdin.fileno()))
        writer.close()
        try:
            result = _listen(child, reader, timeout, on_note, on_progress, allows_memory)
        finally:
            reader.close()
            os.killpg(group.pid, signal.SIGKILL)
            os.kill(child, signal.SIGKILL)
            status = os.waitpid(child, 0)[1]
        result = result or Result(error=_describe_death(os.waitstatus_to_exitcode(status)))
        result.seconds = round(time.monotonic() - start, 2)
        if result.error:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _MAX_LOG_BYTES))
            result.log = output.read().decode(errors="replace") + result.log
        return result


def die_with_parent(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def describe(error: BaseException) -> str:
    message = str(error).strip()
    if any(isinstance(cause, OSError) and cause.errno in _FULL_DISK for cause in (error, error.__cause__)):
        return f"the disk is full ({message}); free some space, for example with the Prune task, and run again"
    if isinstance(error, ConversionError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _listen(
    child: int,
    reader: Connection,
    timeout: float,
    on_note: Callable[[str], None],
    on_progress: Callable[[str, int, int], None],
    allows_memory: Callable[[int], bool],
) -> Result | None:
    """Waits for the child's result, within its time and memory. None if it ended without sending one."""
    deadline, gauge, peak = time.monotonic() + timeout, Gauge(child), 0
    warnings: list[str] = []
    while time.monotonic() < deadline:
        peak = max(peak, used := gauge.read())
        if not allows_memory(used):
            _show_where(child, patience=0.02)
            return Result(error=f"it was stopped at {readable_size(used)} of memory", stopped_for="memory")
        if not reader.poll(_POLL_SECONDS):
            # The pipe stays open if the child left a fork of its own behind.
            if os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) and not reader.poll():
                return None
            continue
        try:
            message = reader.recv()
        except (EOFError, OSError):
            return None
        if isinstance(message, Result):
            message.warnings, message.peak_memory = list(dict.fromkeys(warnings)), peak
            return message
        level, content = message
        if level == logging.DEBUG:
            on_progress(*content)
        else:
            (warnings.append if level >= logging.WARNING else on_note)(content)
    _show_where(child, patience=0.2)
    return Result(error=f"timed out after {timeout:g} s; raise --stage-timeout if it needs longer", stopped_for="time")


def _show_where(child: int, patience: float) -> None:
    """Has it print its stack into its log."""
    os.kill(child, signal.SIGUSR2)
    time.sleep(patience)


def _describe_death(code: int) -> str:
    if code >= 0:
        return f"the process exited with status {code} before it had finished"
    name = next((member.name for member in signal.Signals if member == -code), f"signal {-code}")
    if code == -signal.SIGKILL:
        return "the process was killed (SIGKILL), most likely for lack of memory; use fewer workers or smaller shapes"
    return f"the process crashed with {name} ({signal.strsignal(-code)}); the log shows where"


class _Forwarder(logging.Handler):
    def __init__(self, writer: Connection) -> None:
        super().__init__()
        self.writer, self.next_progress = writer, 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.INFO:
            self.writer.send((record.levelno, record.getMessage()))
        elif (progress := getattr(record, "progress", None)) and (
            record.created >= self.next_progress or progress[1] in (0, progress[2])
        ):
            self.next_progress = record.created + _POLL_SECONDS
            self.writer.send((logging.DEBUG, progress))


def _serve(
    work: Callable[[], object], parent: int, group: int, writer: Connection, output: IO[bytes], unused: tuple[int, ...]
) -> NoReturn:
    try:
        os.setpgid(0, group)
        die_with_parent(parent)
        for descriptor in unused:
            os.close(descriptor)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
        faulthandler.enable(2)
        faulthandler.register(signal.SIGUSR2, 2)
        logger, forwarder = logging.getLogger("compiler"), _Forwarder(writer)
        logger.handlers, logger.propagate = [forwarder], False
        logger.setLevel(logging.DEBUG)
        try:
            result = Result(work())
        except BaseException as error:
            result = Result(error=describe(error), log=traceback.format_exc())
        with suppress(OSError):
            sys.stderr.flush()
        forwarder.acquire()  # a thread that is still logging must not cut in
        writer.send(result)
    finally:
        os._exit(1)
