"""The models that the benchmarks share, and torch-mlir's conversion of them."""

import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

MODELS = {
    "BERT-base": ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
    "DistilGPT2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "ResNet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
}
# Those of a size that people put on devices.
DEVICE_MODELS = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "ResNet-50": MODELS["ResNet-50"],
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
}


def downloaded(model_id: str) -> Path:
    """The checkpoint's folder in the Hugging Face cache, without the weights that it keeps for other frameworks."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model_id, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))


def load(name: str, layers: int | None = None) -> tuple[Any, tuple[Any, ...]]:
    """A module from tensors to its first output, and its example. With `layers`, its weights are random."""
    import torch
    import transformers

    model_id, loader = (MODELS | DEVICE_MODELS)[name]
    config = transformers.AutoConfig.from_pretrained(model_id, **({"num_hidden_layers": layers} if layers else {}))
    config.use_cache = False
    auto = getattr(transformers, loader)
    model = auto.from_config(config) if layers else auto.from_pretrained(model_id, config=config, dtype=torch.float32)

    for owner in model.modules():  # torch-mlir cannot import a buffer that is not persistent
        for key, buffer in list(owner.named_buffers(recurse=False)):
            owner.register_buffer(key, buffer, persistent=True)

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = model

        def forward(self, first: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
            return (self.net(first) if mask is None else self.net(first, attention_mask=mask))[0]

    torch.manual_seed(0)
    if name == "ResNet-50":
        args: tuple[Any, ...] = (torch.randn(1, 3, 224, 224),)
    else:
        args = (torch.randint(1000, 20000, (1, 128)), torch.ones(1, 128, dtype=torch.long))
    module = Logits().eval()
    with torch.no_grad():
        module(*args)
        for parameter in module.parameters():
            parameter.sum()  # weights are mapped from their file, and count as loaded only once they are read
    return module, args


def peer_files(model: Any, args: tuple[Any, ...], target: str, folder: Path) -> Any:
    """What torch-mlir makes: bytecode, and for TOSA the flatbuffer too."""
    from torch_mlir import fx, passmanager

    module = fx.export_and_import(model, *args, output_type=target)
    if target == "tosa":  # its layer norms are in f64, on which the serializer aborts. This takes milliseconds.
        narrow = "builtin.module(func.func(tosa-narrow-f64-to-f32{aggressive-rewrite=1}))"
        passmanager.PassManager.parse(narrow, module.context).run(module.operation)
    with (folder / "peer.mlirbc").open("wb") as file:
        module.operation.write_bytecode(file)
    if target != "tosa":
        return module
    del module
    tool = metadata.distribution("tosa-tools").locate_file("tosa_tools/bin/tosa-opt")
    serialize = "--tosa-serialize=tosa-flatbuffer-filename=peer.tosa"
    quiet = [
        "--emit-bytecode",
        "--elide-resource-data-from-bytecode",
        "-o",
        "/dev/null",
        "--mlir-print-op-on-diagnostic=false",
    ]
    subprocess.run([str(tool), "peer.mlirbc", serialize, *quiet], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return None
