"""Which class loads each task, and which task a checkpoint is for."""

from collections.abc import Iterator
from typing import Any

import transformers

from compiler.errors import InputError
from compiler.frontend.checkpoints.sentence_layers import refusal
from compiler.frontend.transformers_internals import architectures
from compiler.spec.tasks import TASKS

FEATURE_TASKS = ("feature-extraction", "image-feature-extraction")


def _classes_of(config: Any) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """(task, auto class, architectures) for each task that this kind of model has."""
    remote = getattr(config, "auto_map", None) or {}
    for task in sorted(TASKS, key=lambda name: -TASKS[name].precedence):
        for auto_class in (f"AutoModelFor{head}" if head else "AutoModel" for head in TASKS[task].heads):
            names = architectures(getattr(transformers, auto_class), config.model_type)
            if auto_class in remote:
                names += (remote[auto_class].rpartition(".")[2],)
            if names:
                yield task, auto_class, names


def infer_task(config: Any, architecture: str | None) -> str:
    """The task of a model class; feature extraction for a class without a known head."""
    classes = list(_classes_of(config))
    tasks = [task for task, _, names in classes if architecture in names]
    if "text-generation" in tasks and "image-to-text" in tasks:
        # A captioner always takes an image. A chat model takes one only where its prompt has image tokens.
        return "text-generation" if hasattr(config, "image_token_id") else "image-to-text"
    if tasks:
        return tasks[0]
    if architecture and architecture.endswith(("ForPreTraining", "LMHeadModel")):
        heads = [task for task, _, _ in classes if task in ("text2text-generation", "fill-mask", "text-generation")]
        if heads:
            return heads[0]
    return "feature-extraction"


def model_class(config: Any, task: str, keeps_head: bool = False, trusted: bool = False) -> Any:
    """The class whose `from_pretrained` gives the model for `task`.

    With `keeps_head`, a checkpoint whose head belongs to no task, such as next-sentence prediction, keeps its class.
    """
    own = next(iter(config.architectures or ()), None)
    classes = list(_classes_of(config))
    runs_own_code = trusted and "AutoModel" in (getattr(config, "auto_map", None) or ())
    if task in FEATURE_TASKS and own and not runs_own_code and infer_task(config, own) in FEATURE_TASKS:
        # Of the encoder of an encoder-decoder, or of one tower with its projection, AutoModel would build more.
        is_wanted = "For" not in own or (keeps_head and not own.endswith("ForPreTraining"))
        candidate = getattr(transformers, own, None)
        if is_wanted and candidate is not None and isinstance(config, candidate.config_class):
            return candidate
    matching = [(own not in names, auto_class) for its_task, auto_class, names in classes if its_task == task]
    if not matching:
        known = ", ".join(dict.fromkeys(its_task for its_task, _, _ in classes)) or "none"
        raise InputError(f"transformers has no {task} model of type {config.model_type!r}. Its tasks are: {known}")
    return getattr(transformers, min(matching, key=lambda match: match[0])[1])


def encoder_class(config: Any, trusted: bool) -> Any:
    """The class whose tokens sentence-transformers pools: of an encoder-decoder, the encoder."""
    if architectures(transformers.AutoModelForTextEncoding, config.model_type) and config.is_encoder_decoder:
        return transformers.AutoModelForTextEncoding
    if config.is_encoder_decoder:
        raise refusal(f"pooling of the encoder of a {config.model_type} model")
    return model_class(config, "feature-extraction", trusted=trusted)
