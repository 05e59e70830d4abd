"""The searches that `Bundle.generate` leaves to transformers, such as beams."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from compiler.adapter.base import as_tensor
from compiler.adapter.loading import as_transformers
from compiler.adapter.whisper import SpeechModel
from compiler.errors import InputError
from compiler.runtime.programs import Programs
from compiler.runtime.session import Arrays


class Search:
    def __init__(self, programs: Programs) -> None:
        self.model: Any = as_transformers(programs)

    def __call__(self, inputs: Arrays, settings: Mapping[str, Any], seed: int | None) -> list[int]:
        """The new tokens for one prompt. `settings` replace the checkpoint's."""
        model, one_result = self.model, {"num_return_sequences": 1, "return_dict_in_generate": False}
        tensors = {name: as_tensor(np.asarray(x)) for name, x in inputs.items()}
        with torch.random.fork_rng(devices=[], enabled=seed is not None):
            if seed is not None:
                torch.manual_seed(seed)
            try:
                tokens = model.generate(**tensors, **settings, **one_result)[0].tolist()
            except (TypeError, ValueError) as error:
                if isinstance(error, InputError):
                    raise
                raise InputError(f"transformers refuses these settings: {error}") from error
        if isinstance(model, SpeechModel):  # it leaves its opening out itself
            return tokens
        return tokens[1 if model.encoder_specs else inputs["input_ids"].shape[1] :]
