"""The models that these tests convert, as small as can be, since the tests are about what surrounds them."""

import json

import numpy as np

NETS = '''
import ctypes
import os
import subprocess
import time
from pathlib import Path

import torch

HERE = Path(__file__).parent


def small(seed=0, width=8):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU()).eval(), (torch.randn(2, width),)


def other():
    return small(seed=1)


def medium():
    return small(width=64)


def counts():
    from compiler import progress

    for number in progress.track(range(5), "counting"):
        time.sleep(0.06)
        while number == 2 and not (HERE / "seen").exists():
            time.sleep(0.02)
    return small()


def hoards():
    hoard = torch.ones(150 << 20)
    time.sleep(1.5)
    return small(seed=int(hoard[0]))


def wide():
    return small(width=1024)


def raises():
    raise RuntimeError("=cmd|<script>alert(1)</script> \\x1b[2J with " + os.environ.get("HF_TOKEN", ""))


def crashes():
    ctypes.string_at(0)


def fragile():
    if (HERE / "broken").exists():
        raise RuntimeError("broken on purpose")
    return small()


def stalls():
    """Starts a program of its own and then waits, the first time only."""
    if not (HERE / "stalled").exists():
        helper = subprocess.Popen(["sleep", "600"])
        (HERE / "stalling").write_text(f"{os.getpid()} {helper.pid}")
        (HERE / "stalling").rename(HERE / "stalled")
        helper.wait()
    return small()
'''


def save_samples(file):
    """For the factory `medium`."""
    np.savez(file, input=np.random.default_rng(0).normal(size=(16, 2, 64)).astype(np.float32))


def save_checkpoint(folder, seed=0, **saving):
    """A one-layer BERT with its tokenizer, and every parameter random."""
    import torch
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
    words += [f"##{letter}" for letter in words[5:]]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(seed)
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    (folder / "vocab.txt").write_text("\n".join(words))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
    return folder
