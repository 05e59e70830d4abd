"""Small models and data for the recipe tests."""

import torch
import transformers
from torch import nn

from tests.support import disturbed


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU())
        self.body = nn.Sequential(
            nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1, groups=32)
        )
        self.back = nn.Conv2d(32, 16, 1)
        self.head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 6 * 6, 300))

    def forward(self, image):
        x = self.stem(image)
        return self.head(x + self.back(self.body(x)))


def conv_net():
    torch.manual_seed(0)
    calls = [(torch.randn(2, 3, 12, 12),) for _ in range(17)]
    return disturbed(Residual(), 0.05), calls[0], calls[1:]


def language_model(model_type, **sizes):
    """Ties its embedding to its head."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=512,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=32,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=1,
        **sizes,
    )
    calls = [(torch.randint(512, (1, 12)),) for _ in range(17)]
    return disturbed(transformers.AutoModelForCausalLM.from_config(config), 0.05), calls[0], calls[1:]
