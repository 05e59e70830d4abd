"""Locks that die with their process, so that a kill leaves nothing stuck."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from compiler import files


@contextmanager
def locked(file: Path, *, wait: bool = True) -> Iterator[None]:
    """An exclusive lock that dies with its process, and leaves no file behind otherwise.

    Without `wait`, a lock that is held raises BlockingIOError.
    """
    while True:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(file, stream.fileno()):  # or else the last holder has removed it meanwhile
                try:
                    yield
                finally:
                    if _is_at(file, stream.fileno()):
                        file.unlink()
                return


def _is_at(file: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(file.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@contextmanager
def scratch_folder(stem: Path, *, wait: bool = True) -> Iterator[Path]:
    """The empty folder `<stem>building`, which one process at a time holds, and which is removed afterwards."""
    folder = stem.with_name(f"{stem.name}building")
    with locked(stem.with_name(f"{stem.name}lock"), wait=wait):
        files.remove_tree(folder)
        folder.mkdir()
        try:
            yield folder
        finally:
            files.remove_tree(folder)


@contextmanager
def presence(file: Path) -> Iterator[None]:
    """Makes `is_present(file)` true for as long as this process lives inside the block."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a+") as stream:
        fcntl.flock(stream, fcntl.LOCK_SH)
        yield


@contextmanager
def absence(file: Path) -> Iterator[bool]:
    """Tells whether no process is present at `file`. If none is, newcomers wait until the block ends."""
    with ExitStack() as stack:
        is_absent = True
        try:
            fcntl.flock(stack.enter_context(file.open("r+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_absent = False
        except FileNotFoundError:
            pass
        yield is_absent


def is_present(file: Path) -> bool:
    with absence(file) as is_absent:
        return not is_absent
