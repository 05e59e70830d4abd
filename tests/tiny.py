"""Tiny checkpoints with every parameter disturbed."""

import re
from collections import Counter

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from compiler.data.records import passages

VOCABULARY = 160
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 40,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
DECODER = {**TEXT, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
T5 = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0, "eos_token_id": 3}
SEQ2SEQ = {
    "vocab_size": VOCABULARY,
    "d_model": 16,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 3,
    "decoder_start_token_id": 2,
    **{
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
    },
}
WHISPER = {**SEQ2SEQ, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 40}
WAV2VEC2 = {**TEXT, "conv_dim": (8, 8), "conv_stride": (8, 8), "conv_kernel": (10, 8)}
WAV2VEC2 |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"image_size": 16, "patch_size": 8}


def disturbed(model, strength=0.2):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(strength * torch.randn_like(parameter))
    return model.eval()


def build(auto_class, model_type, sizes, strength=0.2, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**sizes, **more})
    return disturbed(getattr(transformers, auto_class).from_config(config), strength)


def tokenizer(causal=False):
    """Whole words. Like GPT-2's, the causal one has no pad token and adds no special token."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = Counter(re.findall(r"\w+|[^\w\s]", " ".join(passages()).lower())).most_common(VOCABULARY - len(special))
    vocabulary = {word: index for index, word in enumerate([*special, *(word for word, _ in words)])}
    backend = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    if causal:
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="[SEP]")
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="[PAD]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        mask_token="[MASK]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def image_processor():
    return transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})


def whisper_extractor():
    return transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)


def saved(folder, *parts, **settings):
    for part in parts:
        part.save_pretrained(folder, **settings)
    return folder


def run(program, inputs):
    with torch.no_grad():
        return program.module(*inputs)
