"""Models of reference.yaml that a checkpoint's id alone does not describe."""

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

SENTENCE = "The committee met on Tuesday and agreed to [MASK] the old bridge before the winter floods. "


def dynamically_quantized_bert_large() -> tuple[torch.nn.Module, tuple[()], dict[str, torch.Tensor]]:
    """BERT-large at [1, 384], as eager `quantize_dynamic` leaves it."""
    checkpoint = "google-bert/bert-large-uncased"
    model = AutoModelForMaskedLM.from_pretrained(checkpoint, dtype=torch.float32).eval()
    quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, dtype=torch.qint8, inplace=True)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    inputs = tokenizer(SENTENCE * 18, padding="max_length", truncation=True, max_length=384, return_tensors="pt")
    return quantized, (), dict(inputs)
