"""What the library that owns a checkpoint answers to a raw input: transformers, sentence-transformers or timm.

The checkpoint is loaded anew for this, so nothing that the conversion set or tried has touched the model, its tokenizer
or its processor.
"""

import importlib.util
import inspect
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.numpy
import torch
import transformers

from compiler.data.questions import OwnerAnswer, Question, near_best
from compiler.frontend.checkpoints.asking import NEW_TOKENS, chat_inputs, question_for
from compiler.frontend.checkpoints.checkpoint import Checkpoint, load_checkpoint
from compiler.frontend.signature import flat_outputs
from compiler.frontend.subject import Subject
from compiler.graph.program import Outputs
from compiler.hub.json_files import read_object
from compiler.spec.model_facts import TextRules
from compiler.spec.tasks import TASKS
from compiler.spec.variant import Variant


def owner_answer(checkpoint: Checkpoint, subject: Subject, variant: Variant) -> OwnerAnswer | None:
    """None for a bundle that takes no raw input."""
    if (folder := checkpoint.folder) is None:
        return None
    library, question = _owner_of(folder, checkpoint, variant), None
    named = f"{library} {metadata.version(library)}"
    try:
        if (question := question_for(checkpoint, subject)) is None:
            return None
        with torch.no_grad():
            if library == "timm":
                return OwnerAnswer(named, question, outputs=_stored(_of_timm(folder, question)))
            fresh = load_checkpoint(folder, variant)
            if library == "sentence-transformers":
                outputs = _of_sentence_transformers(folder, fresh.model, question, variant.source.trust_remote_code)
                return OwnerAnswer(named, question, outputs=_stored(outputs))
            return _of_transformers(named, fresh, checkpoint, subject, question)
    except MemoryError:
        raise
    except Exception as error:  # a library may reject a checkpoint or an input with any exception
        return OwnerAnswer(named, question, failure=f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")


def _owner_of(folder: Path, checkpoint: Checkpoint, variant: Variant) -> str:
    """transformers stands in where the owner is not installed, or cannot follow the entry's keys."""
    if checkpoint.sentence_parts and importlib.util.find_spec("sentence_transformers"):
        return "sentence-transformers"
    is_as_published = not (variant.source.config or variant.shapes.image_size or variant.shapes.outputs)
    is_timm = "pretrained_cfg" in read_object(folder / "config.json") and checkpoint.task == "image-classification"
    return "timm" if is_timm and is_as_published else "transformers"


def _of_timm(folder: Path, question: Question) -> Outputs:
    import timm

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    settings = timm.data.resolve_model_data_config(model)
    picture = question.raw().convert("L" if settings["input_size"][0] == 1 else "RGB")
    return {"logits": model(timm.data.create_transform(**settings)(picture)[None])}


def _of_sentence_transformers(folder: Path, model: Any, question: Question, trusted: bool) -> Outputs:
    import sentence_transformers as library

    is_pair = len(question.texts) == 2
    # It would read every weight into memory. It gets them as transformers has loaded them, and reads all else itself.
    with mock.patch.object(transformers.PreTrainedModel, "from_pretrained", return_value=model):
        kind = library.CrossEncoder if is_pair else library.SentenceTransformer
        owner: Any = kind(str(folder), device="cpu", local_files_only=True, trust_remote_code=trusted)
    options = {"convert_to_tensor": True, "show_progress_bar": False}
    if is_pair:
        return {"scores": owner.predict([question.raw()], **options).reshape(1, -1)}
    return {"sentence_embedding": owner.encode([question.raw()], **options)}


def _of_transformers(
    library: str, fresh: Checkpoint, converted: Checkpoint, subject: Subject, question: Question
) -> OwnerAnswer:
    model, inputs = fresh.model, dict(_preprocessed(fresh, question))
    size = subject.facts.image_size if question.picture and not question.is_chat else None
    if size and list(inputs["pixel_values"].shape[-2:]) != size:
        # The program has one size, and the checkpoint's own processor gives another for this picture.
        inputs = dict(_preprocessed(converted, question, size))
    if "token_type_ids" not in inspect.signature(model.forward).parameters:
        inputs.pop("token_type_ids", None)
    if subject.facts.generation is None:
        fixed: Any = subject.calibration_program.module.fixed
        outputs = flat_outputs(model(**inputs, **fixed, return_dict=True), list(inputs))
        labels = [name for _, name in sorted(model.config.id2label.items())] if TASKS[fresh.task].labelled else []
        return OwnerAnswer(library, question, outputs=_stored(outputs), labels=tuple(map(str, labels)))
    steps = _Steps()
    count = min(NEW_TOKENS, subject.facts.generation.cache_length - len(subject.facts.generation.decoder_prompt or ()))
    if not question.is_chat:  # a tokenizer may give them to a model that adds an embedding of its own for each type
        inputs.pop("token_type_ids", None)
    model.generate(**inputs, max_new_tokens=count, do_sample=False, num_beams=1, logits_processor=[steps])
    prompt = inputs["input_ids"][0].tolist() if "input_ids" in inputs else []
    return OwnerAnswer(library, question, prompt=tuple(prompt), steps=tuple(steps.found[:count]))


class _Steps(transformers.LogitsProcessor):
    """Comes after the checkpoint's own processors, and notes the best tokens of each step."""

    def __init__(self) -> None:
        self.found: list[tuple[int, ...]] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.found.append(near_best(scores[0].numpy()))
        return scores


def _preprocessed(checkpoint: Checkpoint, question: Question, size: Any = None) -> Mapping[str, Any]:
    """As transformers' pipelines do it. A picture is first given `size`, if its processor resizes none."""
    tools = checkpoint.preprocessors
    if question.is_chat:
        return chat_inputs(tools.combined if question.picture else tools.tokenizer, question)
    if question.clip:
        return tools.audio(question.raw(), sampling_rate=question.clip[1], return_tensors="pt")
    if not question.picture:
        rules = checkpoint.sentence_parts.rules if checkpoint.sentence_parts else TextRules()
        return tools.tokenizer(rules.prompt_to_add + question.texts[0], *question.texts[1:], return_tensors="pt")
    picture = question.raw().convert("L" if getattr(checkpoint.model.config, "num_channels", 3) == 1 else "RGB")
    if size and not getattr(tools.images, "do_resize", True):
        picture = picture.resize((size[1], size[0]))
    return {name: x for name, x in tools.images(images=picture, return_tensors="pt").items() if torch.is_tensor(x)}


def _stored(outputs: Outputs) -> bytes:
    return safetensors.numpy.save({name: y.float().contiguous().numpy() for name, y in outputs.items()})
