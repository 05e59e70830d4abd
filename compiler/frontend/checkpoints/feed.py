"""Which inputs a transformers model takes, and the wrapper that passes them."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compiler.data import modalities
from compiler.data.modalities import InputSource, Tensors, TextSource, first_id, setting
from compiler.data.records import Record, passages
from compiler.errors import InputError, UnsupportedError
from compiler.frontend.checkpoints.checkpoint import Checkpoint
from compiler.frontend.checkpoints.padding_token import scores_padding, with_last_valid_token_scored
from compiler.frontend.shapes import BATCH, SEQUENCE, Shape
from compiler.frontend.signature import flat_outputs
from compiler.graph.program import Inputs, Outputs
from compiler.spec.tasks import INPUT_MEDIA, TASKS
from compiler.spec.variant import Variant

DECODER_INPUT = "decoder_input_ids"
GENERATING_TASKS = tuple(name for name, task in TASKS.items() if task.generates and name != "text-generation")

# What a model may call the mask that its feature extractor calls attention_mask.
_AUDIO_MASKS = ("input_features_mask", "feature_attention_mask", "input_values_mask", "padding_mask")
_SHORT_TEXTS = ("It rained all day.", "Nobody came.", "What a good idea!", "The train is late again.")


class TaskModule(torch.nn.Module):
    """A transformers model, taking tensors by position and returning them by name."""

    def __init__(
        self, checkpoint: Checkpoint, names: list[str], fixed: dict[str, bool], variant: Variant, pad_id: int
    ) -> None:
        super().__init__()
        self.model, parts = checkpoint.model, checkpoint.sentence_parts
        self.sentence_embedding, self.scores = (parts.embedding, parts.scores) if parts else (None, None)
        self.names, self.fixed, self.keep = names, fixed, variant.shapes.outputs
        self.scores_padding = scores_padding(checkpoint, pad_id)
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> Outputs:
        inputs = dict(zip(self.names, tensors, strict=True))
        call = {**inputs, **self.fixed}
        result = with_last_valid_token_scored(self.model, call) if self.scores_padding else self.model(**call)
        if self.sentence_embedding is not None:
            mask = inputs["attention_mask"] if "attention_mask" in inputs else torch.ones_like(inputs["input_ids"])
            result = {**result, "sentence_embedding": self.sentence_embedding(result["last_hidden_state"], mask)}
        if self.scores is not None:
            result = {"logits": result["logits"], "scores": self.scores(result["logits"]), **result}
        return flat_outputs(result, self.names, self.keep)


@dataclass
class Feed:
    """Makes a model's inputs from records."""

    sources: dict[str, InputSource]  # by "text", "image" or "audio"; the first is the kind that the user's files hold
    parameters: list[str]
    decoder: TextSource | None
    decoder_start: int

    def __post_init__(self) -> None:
        given = self.encode(numbered_records(0, 1), 8)
        self.names = [name for name in self.parameters if name in given]
        self.token_names = [DECODER_INPUT] if self.decoder else []
        if "text" in self.sources:
            tokenized = self.sources["text"].encode(numbered_records(0, 1), 8)
            self.token_names += [name for name in self.names if name in tokenized]

    @property
    def kind(self) -> str:
        return next(iter(self.sources))

    def encode(self, records: Sequence[Record], length: int) -> Tensors:
        texts = [r if r.text else Record(passages()[r.seed % len(passages())], seed=r.seed) for r in records]
        tensors: Tensors = {}
        for kind, source in self.sources.items():
            tensors |= source.encode(texts if kind == "text" else records, length)
        if self.decoder:
            targets = [Record(record.text_pair or record.text, seed=record.seed + 1) for record in texts]
            ids = self.decoder.encode(targets, length)["input_ids"]
            tensors[DECODER_INPUT] = torch.cat([torch.full_like(ids[:, :1], self.decoder_start), ids[:, :-1]], 1)
        return tensors

    def inputs(self, records: Sequence[Record], length: int) -> Inputs:
        tensors = self.encode(records, length)
        return tuple(tensors[name] for name in self.names)

    def numbered(self, number: int, shape: Shape) -> Inputs:
        """Fixed inputs: 0 is the example, odd numbers are padded, and the other even ones are sentence pairs."""
        return self.inputs(numbered_records(number, shape[BATCH], shape.get(SEQUENCE, 0)), shape.get(SEQUENCE, 0))

    def axes(self) -> dict[str, dict[int, str]]:
        return {name: {0: BATCH, 1: SEQUENCE} if name in self.token_names else {0: BATCH} for name in self.names}


def numbered_records(number: int, count: int, length: int = 0) -> list[Record]:
    texts = passages()
    records = []
    for row in range(count):
        seed = 100 * number + row
        # Enough passages to fill every position.
        long_text = " ".join(texts[(7 * number + 3 * row + step) % len(texts)] for step in range(2 + length // 20))
        if number % 2 and row % 2 == 0:
            records.append(Record(_SHORT_TEXTS[(number + row) // 2 % len(_SHORT_TEXTS)], seed=seed))
        elif number and number % 2 == 0:
            records.append(Record(texts[seed % len(texts)], long_text, seed=seed))
        else:
            records.append(Record(long_text, seed=seed))
    return records


def candidate_feeds(checkpoint: Checkpoint, pad_id: int, variant: Variant) -> Iterator[tuple[Feed, TaskModule]]:
    """The sets of inputs that the model's signature suggests, likeliest first."""
    model, task, preprocessors = checkpoint.model, checkpoint.task, checkpoint.preprocessors
    config = model.config
    parameters = list(inspect.signature(model.forward).parameters)
    if "input_ids" in parameters and "kwargs" in parameters and "attention_mask" not in parameters:
        parameters.append("attention_mask")

    def text_source(decoder: bool) -> TextSource:
        input_config = config.encoder if "encoder" in config.sub_configs else config.get_text_config()
        text_config = config.get_text_config(decoder=True) if decoder else input_config
        vocabulary = getattr(text_config, "vocab_size", None) or setting(config, "vocab_size") or 2**31
        # Padding on the left would leave a causal model rows that attend to nothing.
        pad_right = decoder or task in ("text-generation", "image-to-text")
        return TextSource(preprocessors.tokenizer, text_config, vocabulary, pad_id, pad_right)

    def sources_for(name: str) -> Sequence[InputSource]:
        if INPUT_MEDIA[name] == "image":
            return modalities.image_sources(config, preprocessors.images, name, variant)
        if INPUT_MEDIA[name] == "audio":
            mask = next((each for each in _AUDIO_MASKS if each in parameters), None)
            return modalities.audio_sources(config, preprocessors.audio, name, variant, mask)
        return [text_source(decoder=False)]

    teacher_forced = DECODER_INPUT in parameters and (task in GENERATING_TASKS or task == "feature-extraction")
    decoder = text_source(decoder=True) if teacher_forced else None
    start = decoder_start(model, pad_id) if teacher_forced else 0
    for names in _input_sets(model, task, parameters):
        for chosen in itertools.product(*map(sources_for, names)):
            sources = {INPUT_MEDIA[name]: source for name, source in zip(names, chosen, strict=True)}
            feed = Feed(sources, parameters, decoder, start)
            yield feed, TaskModule(checkpoint, feed.names, _flags(config, feed, variant), variant, pad_id)


def _input_sets(model: Any, task: str, parameters: list[str]) -> list[list[str]]:
    """The main input alone, then with one input of each other kind, for models such as image-text encoders."""
    known = [name for name in parameters if name in INPUT_MEDIA]
    if not known:
        raise UnsupportedError(
            f"{type(model).__name__} takes {', '.join(parameters[:4])}, and none of these is text, an image or audio. "
            "Give it example inputs through a `factory`."
        )
    wanted = TASKS[task].medium
    if wanted and not any(INPUT_MEDIA[name] == wanted for name in known):
        raise InputError(f"the task is {task}, but {type(model).__name__} takes no {wanted}")
    known.sort(key=lambda name: (INPUT_MEDIA[name] != wanted, name != model.main_input_name, name == modalities.VIDEO))
    one_of_each = list({INPUT_MEDIA[name]: name for name in reversed(known)}.values())
    one_of_each.sort(key=known.index)
    if task == "image-to-text" and DECODER_INPUT not in parameters:
        return [one_of_each]
    return [one_of_each[:1]] + [one_of_each] * (len(one_of_each) > 1)


def _flags(config: Any, feed: Feed, variant: Variant) -> dict[str, bool]:
    """The keyword arguments of every call."""
    flags = {}
    if "use_cache" in feed.parameters or ("kwargs" in feed.parameters and setting(config, "use_cache")):
        flags["use_cache"] = False
    for kind in ("hidden_states", "attentions"):
        if any(name.partition(".")[0].endswith(kind) for name in variant.shapes.outputs or ()):
            flags[f"output_{kind}"] = True
    own_size = setting(config, "image_size")
    own_size = (own_size, own_size) if isinstance(own_size, int) else own_size and tuple(own_size)
    if variant.shapes.image_size not in (None, own_size) and "interpolate_pos_encoding" in feed.parameters:
        flags["interpolate_pos_encoding"] = True
    return flags


def decoder_start(model: Any, fallback: int) -> int:
    generation = getattr(model, "generation_config", None)
    candidates = (
        getattr(generation, "decoder_start_token_id", None),
        setting(model.config, "decoder_start_token_id"),
        getattr(generation, "bos_token_id", None),
    )
    found = next((first_id(token) for token in candidates if token is not None), None)
    return fallback if found is None else found
