"""The local files that a factory depends on, found by watching it: the code that it imports and the data it opens."""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import compiler
from compiler import files, locks
from compiler.errors import InputError
from pipelines.cache.store import Store
from pipelines.records import digest

_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", "~/.cache")


def own_file(factory: str) -> Path | None:
    """The factory's file or, for an importable one, that of its top-level package."""
    module = factory.rpartition(":")[0]
    if os.path.isabs(module):
        if not os.path.isfile(module):
            raise InputError(f"the factory's file {module} does not exist; paths are relative to the model list")
        return Path(module)
    spec = importlib.util.find_spec(module.partition(".")[0])
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def memo_key(factory: str) -> str:
    file = own_file(factory)
    return digest([factory, file, file and files.sha256(file)])


def known(store: Store, factory: str) -> list[str]:
    return store.recall("factories", memo_key(factory), list[str]) or []


def learn(store: Store, factory: str, paths: list[str]) -> None:
    key = memo_key(factory)
    with locks.locked(store.root / "factories" / f"{key}.lock"):
        store.remember("factories", key, sorted({*known(store, factory), *paths}))


@contextmanager
def watching(factory: str, ignored: list[Path]) -> Iterator[list[str]]:
    """Fills its list on leaving. Only for a process that ends afterwards, since the hooks stay."""
    read: set[str] = set()
    written: set[str] = set()
    start = os.getcwd()

    def note(file: Any, names: set[str] = read) -> None:
        # A relative path stays so, since a run from another folder would open another file.
        name = os.fsdecode(file)
        names.add(name if os.getcwd() == start else os.path.abspath(name))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            is_write = arguments[2] & (os.O_WRONLY | os.O_RDWR)
            note(arguments[0], written if is_write else read)

    sys.addaudithook(audit)
    _watch_safetensors(note)
    # Python trusts bytecode by the second, so after a quick edit it could run the old code.
    sys.dont_write_bytecode = True
    found: list[str] = []
    yield found

    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    hub_folders = filter(None, map(os.environ.get, ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH")))
    project = [Path(compiler.__file__).parent, Path(__file__).parents[1]]
    others = [Path(place).expanduser() for place in (*_SYSTEM_FOLDERS, *libraries, *hub_folders)]
    own = own_file(factory)
    # A factory that itself lies in such a place still depends on its neighbours, unless they are the libraries.
    home = own.parent if own and str(own.parent) not in libraries else None
    for name in sorted(read - written):
        with suppress(ValueError):
            name = importlib.util.source_from_cache(name)
        path = Path(start, name)
        is_foreign = any(path.is_relative_to(place) and not (home and _between(place, home, path)) for place in others)
        is_ours = any(path.is_relative_to(place) for place in (*project, *ignored))
        is_metadata = path.parent.name.endswith((".egg-info", ".dist-info"))
        if not (is_foreign or is_ours or is_metadata) and path.is_file():
            found.append(name)


def _between(outer: Path, middle: Path, inner: Path) -> bool:
    return middle.is_relative_to(outer) and inner.is_relative_to(middle)


def _watch_safetensors(note: Callable[[Any], None]) -> None:
    """safetensors opens its files natively, where Python's audit events do not see it."""
    import safetensors

    original = safetensors.safe_open

    def safe_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
        note(filename)
        return original(filename, *args, **kwargs)

    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("safe_open") is original:
            module.__dict__["safe_open"] = safe_open
