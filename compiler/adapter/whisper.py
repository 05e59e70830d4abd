"""Whisper has a `generate` of its own, for long speech, timestamps and languages."""

from typing import Any

import torch
from transformers import WhisperConfig, WhisperModel
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from compiler.adapter.generating import GeneratingModel
from compiler.errors import InputError
from compiler.runtime.programs import Programs


class _OneWindow(GeneratingModel):
    def generate(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("attention_mask", None)  # it is that of the whole recording, and the encoder reads none
        result = super().generate(inputs, *args, **kwargs)
        # The caller would take the cache's layers apart.
        return result if torch.is_tensor(result) else type(result)(**{**result, "cache": None})


class SpeechModel(WhisperGenerationMixin, _OneWindow):
    def __init__(self, config: WhisperConfig, programs: Programs) -> None:
        super().__init__(config, programs)
        with torch.device("meta"):  # `generate` reads the strides from it. It holds no weights, and is no sub-module.
            vars(self)["model"] = WhisperModel(config)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("return_token_timestamps"):
            raise InputError(
                "a word's time comes from attention weights, which the programs do not give. "
                "Use return_timestamps=True, for the times of segments."
            )
        return super().generate(*args, **kwargs)
