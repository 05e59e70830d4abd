"""Finding an entry's checkpoint, on the Hub or on disk, and making sure that its files are there and undamaged."""

from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from compiler import files
from compiler.errors import ConversionError, InputError
from compiler.frontend.hub import checkpoint_files
from compiler.spec.manifest import Source
from compiler.spec.variant import Variant
from pipelines.cache.store import Store
from pipelines.records import digest

if TYPE_CHECKING:
    from compiler.frontend.hub.client import Pin


class Checkpoint(Struct):
    """A factory's is empty."""

    location: str | None = None  # a Hub id, or a local path
    names: list[str] = []
    revision: str = "main"
    commit: str | None = None
    weight_bytes: int = 0  # as float32; 0 when unknown
    download_bytes: int = 0
    sha256: dict[str, str] = {}  # as far as the Hub tells
    note: str | None = None

    @property
    def pin_key(self) -> str:
        return digest([self.location, self.revision])

    @property
    def download_key(self) -> str:
        return digest([self.location, self.commit, self.names])

    @property
    def path(self) -> Path:
        if self.commit is None:
            return Path(str(self.location))
        from compiler.frontend.hub import client

        return client.snapshot(str(self.location), self.commit)


def locate(store: Store, variant: Variant, hub_timeout: float, *, ask_hub: bool = True) -> Checkpoint:
    """Reads no weights and downloads nothing."""
    model_id, revision = variant.source.id, variant.source.revision or "main"
    if model_id is None:
        return Checkpoint()
    if not variant.source.is_on_hub:
        return _local(Path(model_id), variant.source.trust_remote_code)

    pin, note = _pin(store, model_id, revision, hub_timeout, ask_hub)
    names = checkpoint_files.needed(pin.listing, variant.source.trust_remote_code)
    checkpoint_files.require_model(names, model_id)
    formats = tuple(ending for ending in (".safetensors", ".bin") if any(ending in name for name in names))
    is_sharded = any(name.endswith(".index.json") for name in names)
    weights = [name for name in (pin.sizes if is_sharded else names) if name.endswith(formats) and "/" not in name]
    size = sum(pin.sizes.get(name, 0) for name in weights)
    count = pin.parameters or 0
    return Checkpoint(model_id, names, revision, pin.commit, 4 * count or size, size or 2 * count, pin.sha256, note)


def _pin(store: Store, model_id: str, revision: str, timeout: float, ask_hub: bool) -> "tuple[Pin, str | None]":
    from compiler.frontend.hub import client  # a list of local models does without this import

    key = Checkpoint(model_id, revision=revision).pin_key
    remembered = store.recall("pins", key, client.Pin)
    if remembered and (remembered.commit == revision or not ask_hub):
        return remembered, None
    fallback = remembered or client.cached_pin(model_id, revision)
    try:
        if not ask_hub:
            raise client.HubUnavailableError(f"{model_id} has not been downloaded")
        pin = client.resolve(model_id, revision, timeout, has_fallback=fallback is not None)
    except client.HubUnavailableError:
        if fallback is None:
            raise
        note = f"the Hub did not answer, so the cached commit {fallback.commit[:12]} is used"
        return fallback, None if client.is_offline() else note
    if pin != remembered:
        store.remember("pins", key, pin)
    return pin, None


def _local(path: Path, with_code: bool) -> Checkpoint:
    if path.is_file() and path.suffix.lower() == ".pt2":
        return Checkpoint(str(path), [path.name], weight_bytes=path.stat().st_size)
    if path.is_file():
        raise InputError(f"{path} is a file; give its checkpoint's folder, a .pt2 file, or a factory that loads it")
    if not path.is_dir():
        raise InputError(f"the model {path} does not exist; paths are relative to the model list")
    names = checkpoint_files.needed(checkpoint_files.listing_of(path), with_code)
    checkpoint_files.require_model(names, str(path))
    checkpoint_files.refuse_packed_weights(path, str(path))
    names += checkpoint_files.shards(path, names)
    if missing := [name for name in names if not (path / name).is_file()]:
        raise InputError(f"{path} lacks {', '.join(missing)}, which its index names; copy the whole checkpoint")
    weights = [path / name for name in names if checkpoint_files.holds_weights(name)]
    return Checkpoint(str(path), names, weight_bytes=sum(map(checkpoint_files.float32_bytes, weights)))


def is_downloaded(store: Store, checkpoint: Checkpoint) -> bool:
    recorded = store.recall("download", checkpoint.download_key, dict[str, str])
    return checkpoint.commit is None or (recorded is not None and store.holds(checkpoint.path, recorded))


def fetch(store: Store, checkpoint: Checkpoint, hub_timeout: float) -> None:
    """Downloads the files that this machine lacks, or that are damaged."""
    if is_downloaded(store, checkpoint):
        return
    from compiler.frontend.hub import client

    model_id, commit, folder = str(checkpoint.location), str(checkpoint.commit), checkpoint.path
    present = sum((folder / name).stat().st_size for name in checkpoint_files.listing_of(folder))
    files.require_space(folder, checkpoint.download_bytes - present)
    names = client.download(model_id, checkpoint.revision, commit, checkpoint.names, hub_timeout)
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
    for name in ("id", "factory", "calibration", "evaluation"):
        if name in fields and Path(fields[name]).is_absolute():
            fields[name] = Path(fields[name]).name
    # The revision is left out: a branch and the commit that it points to give one bundle.
    options = {name: value for name, value in fields.items() if name not in ("id", "factory", "name", "revision")}
    return Source(fields.get("id"), checkpoint.commit, fields.get("factory"), module=module or None, options=options)
