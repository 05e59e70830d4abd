"""Choosing the raw input on which a bundle's answer is compared with its owner's: short, and one that it can take."""

import bisect
from collections.abc import Iterator
from typing import Any

from compiler.data.questions import Question
from compiler.data.records import passages
from compiler.frontend.checkpoints.checkpoint import Checkpoint
from compiler.frontend.subject import Subject
from compiler.spec.model_facts import TextRules
from compiler.spec.tasks import INPUT_MEDIA

NEW_TOKENS = 4
_SHORT_TEXT = 12  # tokens
_PICTURE = (180, 260)  # not square, so that resizing and cropping show
_MOST_CHAT_TOKENS = 512


def question_for(checkpoint: Checkpoint, subject: Subject) -> Question | None:
    """None where the bundle takes no raw input: it lacks a tokenizer or a processor, or needs tensors besides."""
    facts, tools, first = subject.facts, checkpoint.preprocessors, subject.programs[0]
    if facts.generation and facts.generation.decoder_prompt is None:
        return tools.tokenizer and next(
            _prompts(checkpoint, facts.generation.cache_length, facts.generation.images), None
        )
    media = {INPUT_MEDIA[name] for name in first.input_names if name in INPUT_MEDIA}
    draws_noise = any(each.noise for each in first.annotations.values())
    if first.role == "component" or draws_noise or "decoder_input_ids" in first.input_names:
        return None
    if media == {"image"} and tools.images and "pixel_values_videos" not in first.input_names:
        return Question(picture=_PICTURE)
    if media == {"audio"} and facts.sampling_rate and facts.audio_seconds:
        count = round(facts.audio_seconds * facts.sampling_rate)
        return Question(clip=(3 * count // 4 if facts.clips else count, facts.sampling_rate))
    if media != {"text"} or tools.tokenizer is None:
        return None
    lengths = [each.example[0].shape[1] for each in subject.programs if each.role == first.role]
    rules = facts.text or TextRules(padding_side="right")
    is_pair = rules.takes_pairs or facts.task == "question-answering"
    prompt = rules.prompt_to_add
    if rules.padding_side is None:
        return _text(tools.tokenizer, min(lengths), is_pair, prompt)
    most = min(max(lengths), rules.max_tokens or max(lengths))
    # One token short of the program where that can be, so that the padding is checked too.
    found = (_text(tools.tokenizer, limit, is_pair, prompt) for limit in (min(most - 1, _SHORT_TEXT), most))
    return next(filter(None, found), None)


def _prompts(checkpoint: Checkpoint, capacity: int, takes_images: object) -> Iterator[Question]:
    """Those that fit a decoder-only model's cache, the one that shows the most first."""
    tools, most = checkpoint.preprocessors, capacity - NEW_TOKENS
    text = _text(tools.tokenizer, min(most, _SHORT_TEXT), is_pair=False, prompt="")
    if text is None:
        return
    chats = [Question(text.texts, picture=_PICTURE, is_chat=True)] if takes_images and tools.combined else []
    for chat in [*chats, Question(text.texts, is_chat=True)]:
        writer = tools.combined if chat.picture else tools.tokenizer
        # A template that prints the date may give another prompt when the bundle is verified.
        is_steady = writer.chat_template and "strftime_now" not in str(writer.chat_template)
        if is_steady and chat_inputs(writer, chat)["input_ids"].shape[1] <= min(most, _MOST_CHAT_TOKENS):
            yield chat
    yield text


def chat_inputs(writer: Any, chat: Question) -> Any:
    """`writer` is a tokenizer, or a processor for a chat with a picture."""
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return writer.apply_chat_template(chat.raw(), **options)


def _text(tokenizer: Any, most: int, is_pair: bool, prompt: str) -> Question | None:
    """The longest opening of the built-in passages that has at most this many tokens."""
    words = " ".join(passages()).split()

    def opening(count: int) -> tuple[str, ...]:
        cut = (count + 2) // 3 if is_pair else count
        return tuple(filter(None, (" ".join(words[:cut]), " ".join(words[cut:count]))))

    def tokens(count: int) -> int:
        first, *second = opening(count)
        return len(tokenizer(prompt + first, *second, verbose=False)["input_ids"])

    counts = range(1 + is_pair, min(most, len(words)) + 1)
    fitting = bisect.bisect_right(counts, most, key=tokens)
    return Question(opening(counts[fitting - 1])) if fitting else None
