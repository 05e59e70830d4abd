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

    names: list[str] = []
    commit: str | None = None
    weight_bytes: int = 0  # as float32; 0 when unknown
    download_bytes: int = 0
    sha256: dict[str, str] = {}  # as far as the Hub tells
    note: str | None = None


def locate(store: Store, variant: Variant, hub_timeout: float, *, ask_hub: bool = True) -> Checkpoint:
    """Reads no weights and downloads nothing."""
    if variant.source.id is None:
        return Checkpoint()
    if not variant.source.is_on_hub:
        return _local(Path(variant.source.id), variant.source.trust_remote_code)

    pin, note = _pin(store, variant.source.id, variant.source.revision or "main", hub_timeout, ask_hub)
    names = checkpoint_files.needed(pin.listing, variant.source.trust_remote_code)
    checkpoint_files.require_model(names, variant.source.id)
    formats = tuple(ending for ending in (".safetensors", ".bin") if any(ending in name for name in names))
    is_sharded = any(name.endswith(".index.json") for name in names)
    weights = [name for name in (pin.sizes if is_sharded else names) if name.endswith(formats) and "/" not in name]
    size = sum(pin.sizes.get(name, 0) for name in weights)
    parameters = pin.parameters or 0
    return Checkpoint(names, pin.commit, 4 * parameters or size, size or 2 * parameters, pin.sha256, note)


def pin_key(variant: Variant) -> str:
    return digest([variant.source.id, variant.source.revision or "main"])


def download_key(variant: Variant, checkpoint: Checkpoint) -> str:
    return digest([variant.source.id, checkpoint.commit, checkpoint.names])


def _pin(store: Store, model_id: str, revision: str, timeout: float, ask_hub: bool) -> "tuple[Pin, str | None]":
    from compiler.frontend.hub import client  # a list of local models does without this import

    key = pin_key(Variant.of(id=model_id, revision=revision))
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
        return Checkpoint([path.name], weight_bytes=path.stat().st_size)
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
    return Checkpoint(names, weight_bytes=sum(map(checkpoint_files.float32_bytes, weights)))


def is_downloaded(store: Store, variant: Variant, checkpoint: Checkpoint) -> bool:
    if checkpoint.commit is None:
        return True
    recorded = store.recall("download", download_key(variant, checkpoint), dict[str, str])
    return recorded is not None and store.holds(_snapshot(variant, checkpoint), recorded)


def fetch(store: Store, variant: Variant, checkpoint: Checkpoint, hub_timeout: float) -> Path | None:
    """The checkpoint's path on this machine, with missing or damaged files downloaded."""
    if variant.source.id is None or checkpoint.commit is None:
        return Path(variant.source.id) if variant.source.id else None
    from compiler.frontend.hub import client

    model_id, folder = variant.source.id, _snapshot(variant, checkpoint)
    if is_downloaded(store, variant, checkpoint):
        return folder
    present = [folder / name for name in checkpoint_files.listing_of(folder)]
    files.require_space(folder, checkpoint.download_bytes - sum(file.stat().st_size for file in present))
    names = client.download(
        model_id, variant.source.revision or "main", checkpoint.commit, checkpoint.names, hub_timeout
    )
    key = download_key(variant, checkpoint)
    expected = (store.recall("download", key, dict[str, str]) or {}) | checkpoint.sha256
    for name, actual in store.digests(folder, names, ours=True).items():
        if expected.get(name, actual) != actual:
            client.download_file(variant.source.id, checkpoint.commit, name, hub_timeout, again=True)
    digests = store.digests(folder, names, ours=True)
    if damaged := [name for name in names if checkpoint.sha256.get(name, digests[name]) != digests[name]]:
        raise ConversionError(f"{', '.join(damaged)} of {model_id} arrived damaged; check any proxy on the way")
    store.remember("download", key, digests)
    return folder


def _snapshot(variant: Variant, checkpoint: Checkpoint) -> Path:
    from compiler.frontend.hub import client

    return client.snapshot(str(variant.source.id), str(checkpoint.commit))


def source(variant: Variant, checkpoint: Checkpoint, module: str = "") -> Source:
    """What a manifest says of the model's origin. Of a local path it keeps the last part."""
    fields = variant.effective().given()
    for name in ("id", "factory", "calibration", "evaluation"):
        if name in fields and Path(fields[name]).is_absolute():
            fields[name] = Path(fields[name]).name
    # The revision is left out: a branch and the commit that it points to give one bundle.
    options = {name: value for name, value in fields.items() if name not in ("id", "factory", "name", "revision")}
    return Source(fields.get("id"), checkpoint.commit, fields.get("factory"), module=module or None, options=options)
