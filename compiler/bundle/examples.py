"""The example that a bundle's README shows, chosen to fit the model's task and the programs' sizes."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from compiler.common.generation_settings import decoder_prompt
from compiler.files import read_object
from compiler.runtime.tokenizer import Tokenizer
from compiler.spec.manifest import Json, Manifest, ProgramSpec
from compiler.spec.model_facts import TextRules

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TEXT = {"text": "The river is in the north."}
_BEGINNING = {"text": "The river is in the"}
_RANKED = {"query": "Where is the river?", "passage": "The river is in the north."}
_ASKED = {"question": "Where is the river?", "context": "The river is in the north."}
_QUESTION = "What is a river?"
_ROOMY = 64  # tokens, which hold any of these


@dataclass
class Example:
    # By program, which of "text", "image" and "audio" the bundle's own files can prepare for it.
    media: dict[str, list[str]]
    is_timm: bool
    # One text or a pair, with the names that a script gives them, and the prompt that it must put before them.
    texts: list[str] = field(default_factory=list)
    text_names: list[str] = field(default_factory=list)
    prompt: str = ""
    most_tokens: int = 0
    has_fixed_length: bool = True
    padding_side: str | None = "right"
    messages: list[Json] | None = None  # for a chat model
    language: str | None = None  # for a model that is told the language of its speech
    opening: list[int | None] = field(default_factory=list)  # the decoder's first tokens, for that language
    names_its_class: bool = False
    # The call of a `Bundle` that does the task.
    call: str | None = None


def example_for(manifest: Manifest, folder: Path, files: Collection[str]) -> Example:
    facts, rules = manifest.model, manifest.model.generation
    is_timm = (facts.architecture or "").startswith("TimmWrapper")
    has_processor = is_timm or any(name in files for name in _PROCESSOR_FILES)
    example = Example({p.name: _media(manifest, p, has_processor, files) for p in manifest.programs}, is_timm)
    readers = [program for program in manifest.programs if "text" in example.media[program.name]]
    if readers:
        _choose_texts(example, manifest, readers, folder)
    if rules and rules.decoder_prompt is None and "chat_template.jinja" in files:
        content = [{"type": "text", "text": _QUESTION}] if rules.images else _QUESTION
        example.messages = [{"role": "user", "content": content}]
    if rules and rules.languages and None in (rules.decoder_prompt or ()):
        example.language = "en" if "en" in rules.languages else min(rules.languages)
        example.opening = decoder_prompt(rules, example.language, None)
    logits = next((y for y in manifest.programs[-1].outputs if y.name == "logits"), None)
    is_classifier = logits is not None and len(logits.shape) == 2 and logits.shape[1] != 1
    example.names_its_class = is_classifier and "labels.json" in files
    call = _call(example, manifest)
    example.call = call if call and "`" not in call else None  # a mask token may hold any character
    return example


def _media(manifest: Manifest, program: ProgramSpec, has_processor: bool, files: Collection[str]) -> list[str]:
    inputs = {x.name: x for x in program.inputs}
    rules, ids = manifest.model.text, inputs.get("input_ids")
    # No example has just the length of a program whose texts cannot be padded.
    can_fill = ids and (rules is None or rules.padding_side or isinstance(ids.shape[-1], str))
    takes = {
        "text": can_fill and "tokenizer_config.json" in files,
        "image": has_processor and "pixel_values" in inputs and len(inputs["pixel_values"].shape) == 4,
        "audio": has_processor and manifest.model.sampling_rate and inputs.keys() & {"input_values", "input_features"},
    }
    return [medium for medium, is_taken in takes.items() if is_taken]


def _choose_texts(example: Example, manifest: Manifest, readers: Sequence[ProgramSpec], folder: Path) -> None:
    facts, rules = manifest.model, manifest.model.text or TextRules(padding_side="right")
    named = _RANKED if rules.takes_pairs else _ASKED if facts.task == "question-answering" else _TEXT
    mask = read_object(folder / "tokenizer_config.json").get("mask_token")
    if facts.task == "fill-mask" and isinstance(mask, str):
        named = {"text": f"The {mask} is in the north."}
    if facts.generation and facts.generation.decoder_prompt is None:
        named, lengths = _BEGINNING, [facts.generation.cache_length]
    else:
        sizes = [(p, x.shape[1]) for p in readers if p.role != "decode" for x in p.inputs if x.name == "input_ids"]
        lengths = [size if isinstance(size, int) else program.symbols[size].max for program, size in sizes]
        example.has_fixed_length = all(isinstance(size, int) for _, size in sizes)
    example.most_tokens = min(max(lengths, default=0), rules.max_tokens or max(lengths, default=0))
    example.prompt = rules.prompt_to_add
    example.padding_side, example.text_names = rules.padding_side, list(named)
    example.texts = list(named.values())
    if example.most_tokens < _ROOMY and (folder / "tokenizer.json").is_file():
        tokenizer = Tokenizer(folder)
        for words in range(6, 0, -1):
            first, *second = example.texts = [" ".join(text.split()[:words]) for text in named.values()]
            if len(tokenizer.encode_with_types(example.prompt + first, *second)[0]) <= example.most_tokens:
                break


def _call(example: Example, manifest: Manifest) -> str | None:
    first = manifest.programs[0]
    media = example.media[first.name]
    if example.messages:
        return f"generate({json.dumps(example.messages)})"
    if len(media) != 1 or any(x.name == "decoder_input_ids" for x in first.inputs):
        return None
    if media == ["text"]:
        given = ", ".join(map(json.dumps, example.texts))
        given = f"({given})" if len(example.texts) == 2 else given
    else:
        given = '"clip.wav"' if media == ["audio"] else '"photo.jpg"'
    if manifest.model.generation:
        return f"generate({given}" + (f', language="{example.language}")' if example.language else ")")
    return f"predict([{given}])"
