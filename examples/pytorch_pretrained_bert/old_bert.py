"""A factory for a model that transformers does not load: the `BertModel` of the old pytorch-pretrained-bert package.

It returns a list of twelve layers and a pooled output, which become output_0 to output_12.
"""

import torch
from huggingface_hub import hf_hub_download
from pytorch_pretrained_bert import BertConfig, BertModel, BertTokenizer
from safetensors.torch import load_file

CHECKPOINT = "google-bert/bert-base-uncased"


def build() -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    model = BertModel(BertConfig.from_json_file(hf_hub_download(CHECKPOINT, "config.json")))
    weights = load_file(hf_hub_download(CHECKPOINT, "model.safetensors"))
    model.load_state_dict(
        {
            name.removeprefix("bert.").replace("gamma", "weight").replace("beta", "bias"): tensor
            for name, tensor in weights.items()
            if name.startswith("bert.")
        }
    )

    tokenizer = BertTokenizer(hf_hub_download(CHECKPOINT, "vocab.txt"))
    question = ["[CLS]", *tokenizer.tokenize("Where is the key?"), "[SEP]"]
    answer = [*tokenizer.tokenize("It is under the mat."), "[SEP]"]
    input_ids = torch.tensor([tokenizer.convert_tokens_to_ids(question + answer)])
    token_type_ids = torch.tensor([[0] * len(question) + [1] * len(answer)])
    return model, (input_ids, token_type_ids)
