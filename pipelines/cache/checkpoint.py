"""Finding an entry's checkpoint, on the Hub or on disk, and making sure that its files are there and undamaged."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from compiler import files
from compiler.errors import ConversionError, InputError
from compiler.hub import checkpoint_files
from compiler.spec.manifest import Source
from compiler.spec.variant import Variant
from pipelines import terminal
from pipelines.cache.store import Store
from pipelines.records import digest

if TYPE_CHECKING:
    from compiler.hub.client import Pin


class Checkpoint(Struct):
    """A factory's is empty."""

    location: str | None = None  # a Hub id, or a local path
    path: str = ""  # where its files are, or will be
    names: list[str] = []
    revision: str = "main"
    commit: str | None = None
    weight_bytes: int = 0  # as float32; 0 when unknown
    download_bytes: int = 0
    sha256: dict[str, str] = {}  # as far as the Hub tells
    note: str | None = None
    base: "Checkpoint | None" = None  # of an adapter
    code: "list[Checkpoint]" = []  # the other repositories whose Python files it runs

    @property
    def parts(self) -> "list[Checkpoint]":
        """This checkpoint, its base and its remote code."""
        return [self, *(self.base.parts if self.base else ()), *self.code] if self.location else []

    @property
    def notes(self) -> list[str]:
        return [part.note for part in self.parts if part.note]

    @property
    def pin_key(self) -> str:
        return digest([self.location, self.revision])

    @property
    def download_key(self) -> str:
        return digest([self.location, self.commit, self.names])


def locate(store: Store, variant: Variant, hub_timeout: float, *, ask_hub: bool = True) -> Checkpoint:
    """Reads no weights. It downloads only the small files that name an adapter's base, or code that is elsewhere."""
    source = variant.source
    if source.id is None:
        return Checkpoint()
    finder = _Finder(store, hub_timeout, ask_hub, source.trust_remote_code)
    found = finder.model(source.id, source.revision)
    checkpoint_files.refuse_ambiguous_adapter(found.names, source)
    if checkpoint_files.is_adapter(found.names):
        origin = checkpoint_files.base_of(finder.with_configs(found), source)
        assert origin
        try:
            found.base = finder.model(origin.location, origin.revision)
        except InputError as error:
            raise InputError(f"the adapter's base cannot be used, and `base` may name another: {error}") from error
        if checkpoint_files.is_adapter(found.base.names) and found.base.location != found.location:
            raise InputError(
                f"the adapter's base, {origin.location}, is an adapter too; merge it, and give that as `base`"
            )
    return found


def was_pinned(store: Store, variant: Variant) -> bool:
    """Whether a run with this cache has resolved the revision of the variant's Hub model."""
    key = Checkpoint(variant.source.id, revision=variant.source.revision or "main").pin_key
    return store.recall("pins", key, dict) is not None


@dataclass(frozen=True)
class _Finder:
    store: Store
    timeout: float
    ask_hub: bool
    with_code: bool

    def model(self, location: str, revision: str | None) -> Checkpoint:
        is_local = Path(location).is_absolute()
        found = _local(Path(location), self.with_code) if is_local else self._on_hub(location, revision or "main")
        if self.with_code and (found.commit or Path(found.path).is_dir()):
            found.code = list(map(self._code, checkpoint_files.code_repositories(self.with_configs(found))))
        return found

    def with_configs(self, found: Checkpoint) -> Path:
        if self.ask_hub:
            fetch_configs(found, self.timeout)
        elif not all(Path(found.path, name).exists() for name in found.names if name.endswith("config.json")):
            raise InputError(f"{found.location} has not been downloaded")
        return Path(found.path)

    def _on_hub(self, model_id: str, revision: str) -> Checkpoint:
        found, pin = self._pinned(model_id, revision, checkpoint_files.holds_weights)
        names = found.names = checkpoint_files.needed(pin.listing, self.with_code)
        checkpoint_files.require_model(names, model_id)
        formats = tuple(ending for ending in (".safetensors", ".bin") if any(ending in name for name in names))
        is_sharded = any(name.endswith(".index.json") for name in names)
        weights = [name for name in (pin.sizes if is_sharded else names) if name.endswith(formats) and "/" not in name]
        size, count = sum(pin.sizes.get(name, 0) for name in weights), pin.parameters or 0
        found.weight_bytes, found.download_bytes = 4 * count or size, size or 2 * count
        return found

    def _code(self, model_id: str) -> Checkpoint:
        found, pin = self._pinned(model_id, "main", _is_code)
        found.names = list(filter(_is_code, pin.listing))
        return found

    def _pinned(self, model_id: str, revision: str, is_needed: Callable[[str], bool]) -> "tuple[Checkpoint, Pin]":
        from compiler.hub import client  # a list of local models does without this import

        found = Checkpoint(model_id, revision=revision)
        pin = remembered = self.store.recall("pins", found.pin_key, client.Pin)
        if pin is None or (self.ask_hub and pin.commit != revision):
            fallback = remembered or client.cached_pin(model_id, revision, is_needed)
            try:
                if not self.ask_hub:
                    raise client.HubUnavailableError(f"{model_id} has not been downloaded")
                pin = client.resolve(model_id, revision, self.timeout, terminal.say, has_fallback=fallback is not None)
                if pin != remembered:
                    self.store.remember("pins", found.pin_key, pin)
            except client.HubUnavailableError:
                if (pin := fallback) is None:
                    raise
                if not client.is_offline():
                    found.note = f"the Hub did not answer, so the cached commit {pin.commit[:12]} is used"
        found.commit, found.sha256, found.path = pin.commit, pin.sha256, str(client.snapshot(model_id, pin.commit))
        return found, pin


def _is_code(name: str) -> bool:
    return name.endswith(".py")


def _local(path: Path, with_code: bool) -> Checkpoint:
    if path.is_file() and path.suffix.lower() == ".pt2":
        return Checkpoint(str(path), str(path), [path.name], weight_bytes=path.stat().st_size)
    if path.is_file():
        raise InputError(f"{path} is a file; give its checkpoint's folder, a .pt2 file, or a factory that loads it")
    if not path.is_dir():
        raise InputError(f"the model {path} does not exist; paths are relative to the model list")
    names = checkpoint_files.needed(checkpoint_files.listing_of(path), with_code)
    checkpoint_files.require_model(names, str(path))
    checkpoint_files.refuse_unsupported(path, str(path), names)
    names += checkpoint_files.shards(path, names)
    if missing := [name for name in names if not (path / name).is_file()]:
        raise InputError(f"{path} lacks {', '.join(missing)}, which its index names; copy the whole checkpoint")
    weights = [path / name for name in names if checkpoint_files.holds_weights(name)]
    return Checkpoint(str(path), str(path), names, weight_bytes=sum(map(checkpoint_files.float32_bytes, weights)))


def fetch_configs(checkpoint: Checkpoint, hub_timeout: float) -> None:
    """The small files that describe the model."""
    if checkpoint.commit:
        from compiler.hub import client

        for name in checkpoint.names:
            if name.endswith(("config.json", "modules.json")):
                client.download_file(str(checkpoint.location), checkpoint.commit, name, hub_timeout)


def is_downloaded(store: Store, checkpoint: Checkpoint) -> bool:
    recorded = store.recall("download", checkpoint.download_key, dict[str, str])
    return checkpoint.commit is None or (recorded is not None and store.holds(Path(checkpoint.path), recorded))


def fetch(store: Store, checkpoint: Checkpoint, hub_timeout: float) -> None:
    """Downloads the files that this machine lacks, or that are damaged."""
    if checkpoint.commit is None:
        return
    from compiler.hub import client

    model_id, commit, folder = str(checkpoint.location), checkpoint.commit, Path(checkpoint.path)
    if client.snapshot(model_id, commit) != folder:
        raise InputError(f"another worker keeps {model_id} in {folder}; give all machines the same HF_HUB_CACHE")
    if not is_downloaded(store, checkpoint):
        _download(store, checkpoint, hub_timeout)
    with suppress(OSError):  # the Hugging Face cache may be read-only
        client.refer(model_id, checkpoint.revision, commit)


def _download(store: Store, checkpoint: Checkpoint, hub_timeout: float) -> None:
    from compiler.hub import client

    model_id, commit, folder = str(checkpoint.location), str(checkpoint.commit), Path(checkpoint.path)
    present = sum((folder / name).stat().st_size for name in checkpoint_files.listing_of(folder))
    files.require_space(folder, checkpoint.download_bytes - present)
    names = client.download(model_id, commit, checkpoint.names, hub_timeout)
    expected = (store.recall("download", checkpoint.download_key, dict[str, str]) or {}) | checkpoint.sha256
    for name, actual in store.digests(folder, names, ours=True).items():
        if expected.get(name, actual) != actual:
            client.download_file(model_id, commit, name, hub_timeout, again=True)
    digests = store.digests(folder, names, ours=True)
    if damaged := [name for name in names if checkpoint.sha256.get(name, digests[name]) != digests[name]]:
        raise ConversionError(f"{', '.join(damaged)} of {model_id} arrived damaged; check any proxy on the way")
    store.remember("download", checkpoint.download_key, digests)


def source(variant: Variant, checkpoint: Checkpoint, module: str = "") -> Source:
    """What a manifest says of the model's origin. Of a local path it keeps the last part."""
    fields = variant.effective().given()
    for name in ("id", "base", "factory", "calibration", "evaluation"):
        if name in fields and Path(fields[name]).is_absolute():
            fields[name] = Path(fields[name]).name
    # The revision is left out: a branch and the commit that it points to give one bundle.
    options = {name: value for name, value in fields.items() if name not in ("id", "factory", "name", "revision")}
    origin = Source(fields.get("id"), checkpoint.commit, fields.get("factory"), module=module or None, options=options)
    base = checkpoint.base
    code = {str(part.location): str(part.commit) for part in (*checkpoint.code, *(base.code if base else ()))}
    return replace(
        origin,
        base=base and Source(str(base.location) if base.commit else Path(base.path).name, base.commit),
        code=code,
    )
