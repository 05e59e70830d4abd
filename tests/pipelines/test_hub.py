import json
import time

import pytest

from compiler.hub import checkpoint_files
from tests.pipelines.local_hub import LocalHub, closed_endpoint
from tests.pipelines.nets import save_checkpoint

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "vocab.txt": b"a"}
TOKEN = "a-token-that-must-stay-secret"
# huggingface_hub reads the environment when it is imported. The client's pauses are a tenth of their usual length.
FRESH_CLIENT = """
import sys
for name in [name for name in sys.modules if name.startswith(("huggingface_hub", "compiler.hub.client"))]:
    del sys.modules[name]
vars(sys.modules["compiler.hub"]).pop("client", None)
from compiler.hub import client
client.RETRY_DELAYS = tuple(delay / 10 for delay in client.RETRY_DELAYS)
"""


@pytest.fixture
def hub():
    hub = LocalHub()
    hub.push("acme/net", FILES)
    yield hub
    hub.close()


@pytest.fixture
def luigi(hub, project):
    def luigi(*arguments, expect=0, **env):
        home = project.scratch / "hf"
        own = {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN": ""}
        return project.run(*arguments, expect=expect, env={**own, "HF_HUB_OFFLINE": "0", **env}, prelude=FRESH_CLIENT)

    return luigi


def test_only_the_files_that_a_model_needs_are_chosen():
    wanted = [
        "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/pytorch_model.bin", "README.md", "config.json",
        "merges.txt", "model.safetensors", "modules.json", "preprocessor_config.json", "spiece.model",
    ]  # fmt: skip
    others = [
        ".gitattributes", "pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "onnx/config.json", "modeling.py",
        "model.fp16.safetensors", "pytorch_model.bin.index.json", "training_args.bin", "train.txt", "cat.png",
    ]  # fmt: skip
    assert checkpoint_files.needed(others + wanted, with_code=False) == wanted
    assert "modeling.py" in checkpoint_files.needed(others + wanted, with_code=True)


def test_shards_come_from_the_index_and_a_damaged_download_is_fetched_again(hub, luigi, project):
    index = json.dumps({"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}}).encode()
    needed = {"config.json": b"{}", "model.safetensors.index.json": index}
    needed |= {"part-1.safetensors": b"one", "part-2.safetensors": b"two"}
    hub.push("acme/net", {**needed, "pytorch_model.bin": b"pickle", "extra.safetensors": b"unused"})
    luigi("Download", "--model", "acme/net")
    assert sorted(hub.downloaded) == sorted(needed)

    (shard,) = project.scratch.rglob("part-2.safetensors")
    shard.write_bytes(b"tw0")
    luigi("Download", "--model", "acme/net")
    assert shard.read_bytes() == b"two"
    assert hub.downloaded[len(needed) :] == ["part-2.safetensors"]


def test_each_refusal_has_its_own_message_and_packed_weights_are_never_fetched(hub, luigi, project):
    hub.push("acme/gated", FILES)
    hub.gated.add("acme/gated")
    hub.private.add("acme/private")
    hub.push("acme/onnx", {"config.json": b"{}", "model.onnx": b""})
    for method in ("hqq", "aqlm"):
        config = json.dumps({"quantization_config": {"quant_method": method}}).encode()
        hub.push(f"acme/{method}", {**FILES, "config.json": config})
    expected = {
        "missing": "was not found", "gated": "is gated", "private": "is private", "onnx": "no PyTorch weights",
        "hqq": "hqq", "aqlm": "aqlm",
    }  # fmt: skip
    project.list(*(f"acme/{name}" for name in expected), {"id": "acme/net", "revision": "v9"})
    luigi("ConvertAll", "--config", "list.yaml", expect=1)

    index = project.index()
    for name, message in {**expected, "net": "has no revision 'v9'"}.items():
        entry = index[f"acme--{name}/none/tosa"]
        assert (entry["status"], entry["stage"]) == ("failed", "download")
        assert message.lower() in entry["error"].lower()
    assert "model.safetensors" not in hub.downloaded


def test_a_token_reaches_no_log(hub, luigi, project):
    hub.private.add("acme/net")
    output = luigi("Convert", "--model", "acme/net", expect=1, HF_TOKEN=TOKEN)
    assert "did not accept your token" in output
    written = [file.read_text() for file in project.folder.rglob("*") if file.is_file()]
    assert not any(TOKEN in text for text in (output, *written))


def test_rate_limits_server_errors_and_a_silent_hub_are_retried(hub, luigi):
    hub.mishaps = {"api": ["hang", 429, 503], "GET": [500]}
    luigi("Download", "--model", "acme/net", "--hub-timeout", "1")
    assert hub.mishaps == {"api": [], "GET": []}
    assert sorted(hub.downloaded) == sorted(FILES)


@pytest.mark.parametrize(
    ("mishaps", "told"),
    [
        ([503, "drop", 429], "the files are there"),
        ([403], "Xet storage refused a file of acme/net with HTTP 403"),
        (["drop", "drop"], "the Hub broke off the download"),
    ],
)
def test_a_download_through_xet_is_retried_and_explained_like_any_other(hub, luigi, mishaps, told):
    hub.xet_mishaps = list(mishaps)
    through_xet = {"HF_HUB_DISABLE_XET": "0", "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "0"}
    assert told in luigi("Download", "--model", "acme/net", expect=int("there" not in told), **through_xet)
    assert hub.xet_mishaps == []


def test_a_used_up_rate_limit_is_waited_out_and_every_chat_template_is_fetched(hub, luigi):
    files = {**FILES, "chat_template.jinja": b"plain", "additional_chat_templates/tool_use.jinja": b"tools"}
    hub.push("acme/net", files)
    luigi("Download", "--model", "./absent", expect=1)  # so that the commands' first start is not in the time below
    hub.limited_until = time.monotonic() + 3  # longer than all the retries' own delays
    luigi("Download", "--model", "acme/net")
    assert hub.turned_away <= 1
    assert sorted(hub.downloaded) == sorted(files)


@pytest.mark.slow
def test_an_adapters_base_and_its_code_are_pinned_fetched_and_followed(hub, luigi, project):
    def states():
        return luigi("ConvertAll", "--config", "list.yaml", "--dry-run").splitlines()[1].split()[3]

    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": "acme/net"}
    hub.push("acme/lora", {"adapter_config.json": json.dumps(config).encode(), "adapter_model.safetensors": b"lora"})
    base = {**FILES, "config.json": json.dumps({"auto_map": {"AutoModel": "acme/code--modeling.Net"}}).encode()}
    hub.push("acme/net", base)
    hub.push("acme/code", {"modeling.py": b"code", "pytorch_model.bin": b"another model's"})
    project.list({"id": "acme/lora", "trust_remote_code": True})
    luigi("Download", "--config", "list.yaml", "--model", "acme--lora")
    assert sorted(hub.downloaded) == sorted([*FILES, "adapter_config.json", "adapter_model.safetensors", "modeling.py"])
    assert states() == "cached"
    hub.push("acme/net", {**base, "model.safetensors": b"retrained"})
    assert states() == "would"

    del hub.branches["acme/net"]
    assert "`base` may name another" in luigi("Download", "--model", "acme/lora", expect=1)


def test_a_hub_that_keeps_failing_is_given_up(hub, luigi):
    hub.mishaps["api"] = [502] * 50
    assert "kept answering HTTP 502" in luigi("Download", "--model", "acme/net", expect=1)
    assert len(hub.mishaps["api"]) == 45


def test_offline_works_from_the_hub_cache_alone(hub, luigi):
    assert "HF_HUB_OFFLINE is set" in luigi("Download", "--model", "acme/net", expect=1, HF_HUB_OFFLINE="1")
    luigi("Download", "--model", "acme/net")
    hub.mishaps["api"] = [500]
    luigi("Download", "--model", "acme/net", "--cache-dir", "another", HF_HUB_OFFLINE="1")
    assert hub.mishaps["api"] == [500]


def test_a_model_that_cannot_fit_is_refused_before_its_download_whatever_its_config(hub, luigi, project):
    sizes = {"vocab_size": 250_000, "hidden_size": 8192, "num_hidden_layers": 80}  # an embedding of 7.6 GiB
    hub.push("acme/net", {**FILES, "config.json": json.dumps(sizes).encode()})
    project.list(
        {"name": "whole", "id": "acme/net"},
        {"name": "shallow", "id": "acme/net", "config": {"num_hidden_layers": 2}},
        {"name": "narrow", "id": "acme/net", "config": {"hidden_size": 64}},
    )
    command = ("ConvertAll", "--config", "list.yaml", "--memory-gib", "4")
    whole, shallow, narrow = luigi(*command, "--dry-run").splitlines()[1:4]
    assert "would fail" in whole and "would fail" in shallow
    assert whole.endswith(" GiB") and narrow.endswith(" MiB")
    assert "and the limit is 4.0 GiB" in luigi(*command, "--only", "shallow", expect=1)
    assert "does not fit in memory" in luigi("Download", "--model", "acme/net", "--memory-gib", "4", expect=1)
    assert hub.downloaded == ["config.json"]


def test_a_new_commit_is_converted_and_an_unreachable_hub_is_not_needed(hub, luigi, project):
    def push(seed):
        folder = save_checkpoint(project.scratch / f"checkpoint-{seed}", seed)
        return hub.push("acme/net", {file.name: file.read_bytes() for file in folder.iterdir()})

    project.list({"id": "acme/net", "sequence_length": 8})
    command = ("ConvertAll", "--config", "list.yaml")
    first = push(seed=0)
    luigi(*command)
    assert "the cached commit" in luigi(*command, HF_ENDPOINT=closed_endpoint())
    (entry,) = project.index().values()
    assert (entry["commit"], entry["change"], entry["ran"]) == (first, "same", [])

    second = push(seed=1)
    assert "changed: new commit" in luigi(*command)
    (entry,) = project.index().values()
    assert (entry["commit"], entry["change"], entry["cause"]) == (second, "changed", "new commit")
