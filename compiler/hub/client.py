"""Pinning a revision on the Hub and downloading its files into the standard Hugging Face cache."""

import errno
import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import httpx2
from huggingface_hub import HfApi, constants, errors, get_token, hf_hub_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import parse_ratelimit_headers
from msgspec import Struct
from tqdm import tqdm

from compiler import progress
from compiler.errors import ConversionError, InputError
from compiler.hub import checkpoint_files

T = TypeVar("T")
log = logging.getLogger("compiler")

RETRY_DELAYS = (0.0, 1.0, 2.0, 4.0)
MAX_WAIT = 310.0  # the Hub counts requests over five minutes
# How the errors of hf_xet start. Their types are built-in ones.
_XET_ERROR = re.compile(r"(Task|Network|Authentication|Data processing|Data integrity|I/O|Internal) error: |Timeout: ")


class HubUnavailableError(ConversionError):
    """The Hub gave no answer about a model, as opposed to a refusal."""


class _Setback(NamedTuple):
    """A failed request that is worth repeating."""

    symptom: str  # completes "the Hub ..."
    has_answered: bool = False
    wait: float = 0  # the seconds that the Hub asks for


class Pin(Struct):
    """A revision, resolved."""

    commit: str
    listing: list[str]
    parameters: int | None = None
    # Only for the files of which the Hub tells them.
    sizes: dict[str, int] = {}
    sha256: dict[str, str] = {}


class _Bar(tqdm):
    """Passes a download's progress on, and draws nothing."""

    monitor_interval = 0  # no thread
    activity = ""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings | {"disable": True})

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        progress.report(self.activity, int(self.n), int(self.total or 0))

    def update_transfer(self, *arguments: Any, **settings: Any) -> None:
        """With these two, a Xet download has one bar, and not a second for its compressed bytes."""

    set_transfer_postfix_str = update_transfer


def is_offline() -> bool:
    return constants.HF_HUB_OFFLINE


def resolve(model_id: str, revision: str, timeout: float, on_wait: Callable[[str], None], *, has_fallback: bool) -> Pin:
    """Asks the Hub. With `has_fallback`, a Hub that cannot be reached at all is not waited for."""
    if is_offline():
        raise HubUnavailableError(f"HF_HUB_OFFLINE is set and {model_id} is not in the cache; unset it for one run")
    info = _asking(
        lambda: HfApi().model_info(model_id, revision=revision, timeout=timeout, files_metadata=True),
        model_id,
        revision,
        connection_retries=1 if has_fallback else len(RETRY_DELAYS),
        on_wait=on_wait,
    )
    if not info.sha:
        raise HubUnavailableError(f"the Hub named no commit for {model_id}; check HF_ENDPOINT")
    files = info.siblings or []
    return Pin(
        commit=info.sha,
        listing=sorted(file.rfilename for file in files),
        parameters=info.safetensors.total if info.safetensors else None,
        sizes={file.rfilename: file.size for file in files if file.size is not None},
        sha256={file.rfilename: file.lfs.sha256 for file in files if file.lfs},
    )


def cached_pin(model_id: str, revision: str, is_needed: Callable[[str], bool]) -> Pin | None:
    """What the Hugging Face cache holds of a revision, whichever program downloaded it, if a file is needed."""
    reference = _repository(model_id) / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    listing = checkpoint_files.listing_of(snapshot(model_id, commit))
    return Pin(commit, sorted(listing)) if any(map(is_needed, listing)) else None


def snapshot(model_id: str, commit: str) -> Path:
    return _repository(model_id) / "snapshots" / commit


def download(model_id: str, commit: str, names: list[str], timeout: float) -> list[str]:
    """Completes the snapshot, weights last, and returns `names` with the shards that they stand for."""
    folder = snapshot(model_id, commit)
    for name in names:
        if not checkpoint_files.holds_weights(name):
            download_file(model_id, commit, name, timeout)
    checkpoint_files.refuse_unsupported(folder, model_id, names)
    names = [*names, *checkpoint_files.shards(folder, names)]
    for name in filter(checkpoint_files.holds_weights, names):
        download_file(model_id, commit, name, timeout)

    return names


def refer(model_id: str, revision: str, commit: str) -> None:
    """A download by commit leaves no reference, without which the snapshot could not be found offline."""
    reference = _repository(model_id) / "refs" / revision
    is_current = reference.is_file() and reference.read_text() == commit
    if revision != commit and ".." not in revision and not revision.startswith("/") and not is_current:
        reference.parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(commit)


def download_file(model_id: str, commit: str, name: str, timeout: float, *, again: bool = False) -> None:
    if not again and (snapshot(model_id, commit) / name).is_file():
        return
    if is_offline():
        raise HubUnavailableError(f"HF_HUB_OFFLINE is set and {name} of {model_id} is not cached; unset it for one run")
    bar = type("Bar", (_Bar,), {"activity": name})
    _asking(
        lambda: hf_hub_download(
            model_id, name, revision=commit, etag_timeout=timeout, force_download=again, tqdm_class=bar
        ),
        model_id,
        commit,
        connection_retries=1,  # huggingface_hub has retried already
    )


def _repository(model_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=model_id, repo_type="model")


def _asking(
    request: Callable[[], T],
    model_id: str,
    revision: str,
    connection_retries: int,
    on_wait: Callable[[str], None] = log.info,
) -> T:
    delays = list(RETRY_DELAYS)
    while True:
        try:
            return request()
        except errors.HFValidationError:
            raise InputError(f"{model_id!r} is neither a Hub id nor a folder; start a folder's path with ./") from None
        except (httpx2.HTTPError, errors.LocalEntryNotFoundError, ValueError) as error:
            setback = _http_setback(error, model_id, revision)
        except (RuntimeError, OSError) as error:
            if not _XET_ERROR.match(str(error)):
                raise
            setback = _xet_setback(str(error), model_id)
        connection_retries -= not setback.has_answered
        if not delays or connection_retries < 0:
            raise HubUnavailableError(
                f"the Hub {setback.symptom} when asked for {model_id}; check the network, or try again later"
            )
        if setback.wait > max(RETRY_DELAYS):
            on_wait(f"the Hub limits requests, so {model_id} waits for {setback.wait:.0f} s")
        time.sleep(max(setback.wait, delays.pop(0)))


def _may_pass(status: int) -> bool:
    return status in (408, 429) or status >= 500


def _http_setback(error: Exception, model_id: str, revision: str) -> _Setback:
    """Raises for a refusal, which asking again would not change."""
    cause = error if isinstance(error, httpx2.HTTPError) else error.__cause__ or error
    if not isinstance(cause, errors.HfHubHTTPError):
        return _Setback("timed out" if isinstance(cause, httpx2.TimeoutException) else f"is unreachable ({cause})")
    if not _may_pass(cause.response.status_code):
        raise InputError(_refusal(cause, model_id, revision)) from None
    return _Setback(f"kept answering HTTP {cause.response.status_code}", True, _asked_wait(cause.response))


def _xet_setback(text: str, model_id: str) -> _Setback:
    """Xet tells the cause only in its text. That is not repeated, since it may hold a signed address."""
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS):  # of this machine's disk
        if f"(os error {code})" in text:
            raise OSError(code, os.strerror(code)) from None
    if not (found := re.search(r"HTTP status [a-z ]+\((\d{3})\b", text)):
        return _Setback("broke off the download from its Xet storage")
    if not _may_pass(status := int(found[1])):
        raise InputError(
            f"the Hub's Xet storage refused a file of {model_id} with HTTP {status}; check HF_TOKEN and any proxy, or "
            "set HF_HUB_DISABLE_XET=1 to download over plain HTTP"
        ) from None
    return _Setback(f"kept answering HTTP {status}", has_answered=True)


def _asked_wait(response: httpx2.Response) -> float:
    limit, retry_after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
    # Every answer tells of the limit, also one that failed for another reason. Its seconds are rounded down.
    until_reset = limit.reset_in_seconds + 1 if limit and response.status_code == httpx2.codes.TOO_MANY_REQUESTS else 0
    return min(max(until_reset, int(retry_after) if retry_after.isdecimal() else 0.25), MAX_WAIT)


def _refusal(error: errors.HfHubHTTPError, model_id: str, revision: str) -> str:
    status = error.response.status_code
    log_in = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.GatedRepoError):
        return f"{model_id} is gated; accept its terms at https://huggingface.co/{model_id}, then {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model_id} has no revision {revision!r}; give one of its branches, tags or commits"
    if isinstance(error, errors.DisabledRepoError):
        return f"{model_id} has been disabled on the Hub; choose another model"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{model_id} lacks a file that its index names: {error.response.url.path.rpartition('/')[2]}"
    if status == 404:
        return f"{model_id} was not found on the Hub; check its spelling, or start a local folder's path with ./"
    if status == 401 and not get_token():
        return f"{model_id} is private or does not exist, and the Hub does not say which; check the id, or {log_in}"
    if status == 401:
        return f"the Hub did not accept your token for {model_id}, which may be private; {log_in} with a valid one"
    if status == 403:
        return f"access to {model_id} is forbidden (HTTP 403); if it is private, {log_in} with a token that may read it"
    return f"the Hub refused the request for {model_id} with HTTP {status}; check the id and the revision"
