"""A function run in a forked process, so that a crash, a hang or a leak costs only that call."""

import ctypes
import errno
import faulthandler
import json
import logging
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any, NoReturn

from compiler.errors import ConversionError

_PR_SET_PDEATHSIG = 1
_MAX_LOG_BYTES = 1 << 20
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass
class Result:
    value: Any = None
    error: str | None = None
    log: str = ""  # all that the process printed, and its traceback
    warnings: list[str] = field(default_factory=list)


def call(work: Callable[[], Any], timeout: float, on_progress: Callable[[str], None]) -> Result:
    """`work` returns a JSON value. Nothing that it starts outlives this call, or this process."""
    with tempfile.TemporaryFile() as output, _process_group() as (group, lifeline):
        reader, writer = os.pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        parent = os.getpid()
        child = os.fork()
        if child == 0:
            _serve(work, parent, group, writer, output, unused=(reader, lifeline))
        os.close(writer)
        try:
            result = _listen(child, reader, timeout, on_progress)
        finally:
            os.close(reader)
            os.killpg(group, signal.SIGKILL)
            os.kill(child, signal.SIGKILL)
            status = os.waitpid(child, 0)[1]
        result = result or Result(error=_describe_death(os.waitstatus_to_exitcode(status)))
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
    is_full = isinstance(error, OSError) and error.errno in _FULL_DISK
    if is_full or any(os.strerror(code) in message for code in _FULL_DISK):
        return f"the disk is full ({message}); free some space, for example with the Prune task, and run again"
    if isinstance(error, ConversionError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


@contextmanager
def _process_group() -> Iterator[tuple[int, int]]:
    """A new group whose leader kills all of it once its pipe closes, which even `kill -9` of this process does."""
    with subprocess.Popen(
        ["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
    ) as leader:
        assert leader.stdin
        yield leader.pid, leader.stdin.fileno()


def _listen(child: int, reader: int, timeout: float, on_progress: Callable[[str], None]) -> Result | None:
    """None when the child ended without a word."""
    deadline = time.monotonic() + timeout
    pending = b""
    warnings: list[str] = []
    while time.monotonic() < deadline:
        if not select.select([reader], [], [], 0.2)[0]:
            # The pipe stays open if the child left a fork of its own behind.
            if os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return None
            continue
        chunk = os.read(reader, 1 << 16)
        if not chunk:
            return None
        *lines, pending = (pending + chunk).split(b"\n")
        for kind, content in map(json.loads, lines):
            if kind == "result":
                return Result(**content, warnings=list(dict.fromkeys(warnings)))
            if kind == "warning":
                warnings.append(content)
            else:
                on_progress(content)
    os.kill(child, signal.SIGUSR2)  # has it print where it is stuck
    time.sleep(0.2)
    return Result(error=f"timed out after {timeout:g} s; raise --stage-timeout if it needs longer")


def _describe_death(code: int) -> str:
    if code >= 0:
        return f"the process exited with status {code} before it had finished"
    name = next((member.name for member in signal.Signals if member == -code), f"signal {-code}")
    if name == "SIGKILL":
        return "the process was killed (SIGKILL), most likely for lack of memory; use fewer workers or smaller shapes"
    return f"the process crashed with {name} ({signal.strsignal(-code)}); the log shows where"


class _Messages(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__(logging.INFO)
        self.pipe = os.fdopen(descriptor, "w", buffering=1)
        self.writing = threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        self.send("warning" if record.levelno >= logging.WARNING else "progress", record.getMessage())

    def send(self, kind: str, content: Any) -> None:
        with self.writing:
            self.pipe.write(json.dumps([kind, content]) + "\n")


def _serve(
    work: Callable[[], Any], parent: int, group: int, writer: int, output: IO[bytes], unused: tuple[int, ...]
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
        messages = _Messages(writer)
        logger = logging.getLogger("compiler")
        logger.handlers, logger.propagate = [messages], False
        logger.setLevel(logging.INFO)
        try:
            result = {"value": work()}
        except BaseException as error:
            result = {"error": describe(error), "log": traceback.format_exc()}
        with suppress(OSError):
            sys.stderr.flush()
        messages.send("result", result)
    finally:
        os._exit(1)
