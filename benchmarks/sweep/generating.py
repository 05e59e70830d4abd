"""One architecture by its own task: through a bundle's cache, it must give the tokens of transformers' `generate`."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import compiler
from benchmarks.sweep import tiny
from benchmarks.sweep.completing import fit_processor
from benchmarks.sweep.trial import FAILED, NOT_BUILT, NOT_CAPTURED, VERIFIED, Outcome, failure, first_subject
from compiler import conversion
from compiler.bundle.writing import complete_bundle
from compiler.data.preprocessing import load_preprocessors
from compiler.data.records import Record
from compiler.errors import InputError, UnsupportedError
from compiler.frontend.subject import Subject
from compiler.generation.picture_prompts import NoisePrompts
from compiler.loading import load_subject
from compiler.spec.manifest import Source
from compiler.spec.variant import Variant
from compiler.targets.programs import write_programs

_NEW_TOKENS = 6
# Shorter than one call of prefill, and longer than two and than a sliding window.
_PROMPT_LENGTHS = (3, 11)
_PICTURE_SIZES = ((112, 224), (168, 112))
IN_BUCKETS = "in buckets"
Prompt = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Task:
    title: str
    auto_class: Any
    model_types: tuple[str, ...]
    variant: Variant

    def model(self, config: Any) -> Any:
        if hasattr(config, "is_decoder") and not config.is_encoder_decoder:
            config.is_decoder = True  # BERT and its kin are causal only when told so
        model = tiny.random_model(config, self.auto_class)
        model.generation_config = transformers.GenerationConfig(pad_token_id=0)
        if model.config.is_encoder_decoder:
            model.generation_config.decoder_start_token_id = 0
        return model

    def subject(self, checkpoint: Path, config: Any) -> Subject:
        """From what the config says of pictures if that is enough, and otherwise with the default image processor."""
        try:
            return self._loaded(checkpoint)
        except UnsupportedError:
            processor = next(tiny.default_processors(config), None)
            if self.variant.source.task == "text-generation" or processor is None:
                raise
        fit_processor(processor, config)
        processor.save_pretrained(checkpoint)
        return self._loaded(checkpoint)

    def _loaded(self, checkpoint: Path) -> Subject:
        try:
            return load_subject(checkpoint, self.variant)
        except InputError:  # the tokens of a picture attend to each other, so a prefill must hold them all
            return load_subject(checkpoint, self.variant.but(sequence_length=None))

    def prompts(self, model: Any, checkpoint: Path, bundle: compiler.Bundle) -> list[Prompt]:
        if self.variant.source.task == "text-generation":
            generator = torch.Generator().manual_seed(0)
            return [{"input_ids": torch.randint(5, 90, (1, n), generator=generator)} for n in _PROMPT_LENGTHS]
        if model.config.is_encoder_decoder:
            (encode,) = bundle.with_role("encode")
            files = [{x.name: bundle.path / each / f"{x.name}.npy" for x in encode.inputs} for each in encode.samples]
            return [{name: torch.from_numpy(np.load(file)) for name, file in each.items()} for each in files]
        source = NoisePrompts(model, load_preprocessors(checkpoint).images)
        return [source.encode([Record(seed=seed)], 0, size) for seed, size in enumerate(_PICTURE_SIZES)]

    def outcomes(self, model_type: str) -> Iterator[Outcome]:
        """As `trial.outcomes` gives them, on StableHLO."""
        with tempfile.TemporaryDirectory() as scratch:
            status, folder = NOT_BUILT, Path(scratch, "bundle")
            try:
                yield Outcome(model_type, status)
                if isinstance(found := first_subject(model_type, Path(scratch), self.model, self.subject), Outcome):
                    yield found
                    return
                yield Outcome(model_type, status := NOT_CAPTURED)
                exported = conversion.export(found[0], None)
                yield Outcome(model_type, status := FAILED)
                folder.mkdir()
                lowered = write_programs(exported.graphs, self.variant, folder)
                verified = conversion.verify(exported, lowered, folder, self.variant, folder / "mismatch")
                complete_bundle(folder, exported, lowered, verified, self.variant, Source())
                if miss := self._other_tokens(found[1], compiler.load_bundle(folder)):
                    yield Outcome(model_type, FAILED, "other tokens", miss)
                else:
                    rules = exported.model.generation
                    limit = IN_BUCKETS if rules and rules.images and rules.images.buckets else ""
                    yield Outcome(model_type, VERIFIED, "", limit, {"stablehlo": verified.verification.min_sqnr_db})
            except Exception as error:
                yield failure(model_type, status, error)

    def _other_tokens(self, checkpoint: Path, bundle: compiler.Bundle) -> str | None:
        model = self.auto_class.from_pretrained(checkpoint, dtype=torch.float32)
        for prompt in self.prompts(model, checkpoint, bundle):
            ids = prompt.get("input_ids")
            mask, count = ({}, 1) if ids is None else ({"attention_mask": torch.ones_like(ids)}, ids.shape[1])
            expected = model.generate(**prompt, **mask, max_new_tokens=_NEW_TOKENS)[0, count:].tolist()
            if list(found := bundle.generate(prompt, max_new_tokens=_NEW_TOKENS, return_ids=True)) != expected:
                return f"after {count} tokens it gives {found}, and transformers {expected}"
        return None


TASKS = {
    "text": Task(
        "Causal language models",
        transformers.AutoModelForCausalLM,
        tuple(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        Variant.of(task="text-generation", sequence_length=(4,), kv_cache=24),
    ),
    "picture": Task(
        "Vision-language models",
        transformers.AutoModelForImageTextToText,
        tuple(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
        Variant.of(
            task="image-to-text", sequence_length=(4,), kv_cache=320, image_tokens=40, picture_sizes=_PICTURE_SIZES
        ),
    ),
}
