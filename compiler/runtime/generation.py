"""`Bundle.generate` and `Bundle.stream`."""

import logging
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from compiler.common.generation_settings import (
    SEARCHES,
    SETTINGS,
    UNSUPPORTED,
    decoder_prompt,
    require_known_tokens,
    require_valid,
    with_settings,
)
from compiler.common.pictures import Arrays, Prompt
from compiler.errors import InputError
from compiler.runtime.chat import is_conversation
from compiler.runtime.decoder import Decoder
from compiler.runtime.decoding import Row, Sampler, cache_full, next_scores
from compiler.runtime.history import History
from compiler.runtime.programs import Programs
from compiler.runtime.prompts import Prompts, are_token_ids
from compiler.spec.generation import GenerationRules

logger = logging.getLogger("compiler")

# Of a prompt, enough to decode what follows it as the whole would.
_CONTEXT_TOKENS = 16
# What transformers samples from, if nobody says.
_USUAL_TOP_K = 50
# Named by text, as it needs torch.
_SEARCH = "compiler.adapter.search:Search"


@dataclass(frozen=True)
class Options:
    # The checkpoint's rules with the caller's settings, and those settings as transformers takes them.
    rules: GenerationRules
    settings: Mapping[str, Any]
    return_ids: bool = False
    seed: int | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    language: str | None = None
    task: str | None = None
    sampling_rate: int | None = None

    def gives_ids(self, prompt: Any) -> bool:
        return self.return_ids or are_token_ids(prompt) or isinstance(prompt, Mapping)


class Generator:
    def __init__(self, programs: Programs) -> None:
        facts = programs.spec.model
        if facts.generation is None:
            raise InputError("this bundle has no decode program. Convert the model with `kv_cache` to generate.")
        self.programs, self.rules, self.prompts = programs, facts.generation, Prompts(programs)
        self.batch = int(programs.with_role("decode")[0].inputs[0].shape[0])
        self.history = History()

    def generate(self, prompt: Any, **keywords: Any) -> Any:
        """The new text, or the new token ids if `return_ids` is set or the prompt is ids. A list gives a list."""
        options, several = self._checked(keywords), _is_batch(prompt)
        items, results = list(prompt) if several else [prompt], list[Any]()
        sampler = Sampler(options.rules, options.seed)
        for start in range(0, len(items), self.batch):
            group = items[start : start + self.batch]
            rows, steps = self._start(group, options, sampler)
            for _ in steps:
                pass
            for item, row in zip(group, rows, strict=True):
                self._hint_at_chat(item, row)
                results.append(row.new if options.gives_ids(item) else self._text(row))
        return results if several else results[0]

    def stream(self, prompt: Any, **keywords: Any) -> Iterator[Any]:
        """Pieces that add up to what `generate` gives: text, or one token id at a time."""
        options = self._checked(keywords)
        if _is_batch(prompt):
            raise InputError("stream takes one prompt. Use `generate` for a list of them.")
        (row,), steps = self._start([prompt], options, Sampler(options.rules, options.seed))

        def pieces() -> Iterator[str]:
            sent = ""
            for _ in steps:
                text = self.prompts.tokenizer.settled(self._text(row))
                if len(text) > len(sent) and text.startswith(sent):
                    yield text[len(sent) :]
                    sent = text
            if rest := self._text(row)[len(sent) :]:
                yield rest
            self._hint_at_chat(prompt, row)

        return (row.tokens[-1] for _ in steps) if options.gives_ids(prompt) else pieces()

    def _checked(self, keywords: Mapping[str, Any]) -> Options:
        own = [each.name for each in fields(Options)[2:]]
        if unknown := [name for name in keywords if name not in own and name not in SETTINGS]:
            raise InputError(
                f"generation has no option {', '.join(unknown)}. Its options are {', '.join(own)}, and these of "
                f"transformers: {', '.join(sorted(SETTINGS - UNSUPPORTED.keys()))}. `as_transformers()` has the others."
            )
        require_valid({name: value for name, value in keywords.items() if value is not None})
        # None leaves a setting to the checkpoint, unless that is how it is turned off.
        off = {name for name, value in (SEARCHES | UNSUPPORTED).items() if value is None}
        settings = {name: x for name, x in keywords.items() if name in SETTINGS and (x is not None or name in off)}
        if settings.get("temperature") == 0:
            settings |= {"do_sample": False, "temperature": 1.0}
        if self.rules.top_k is None and "top_k" not in settings:
            if settings.get("do_sample", self.rules.do_sample):
                settings["top_k"] = _USUAL_TOP_K
            elif "temperature" in settings and "do_sample" not in settings:
                settings["top_k"] = 0
        if "temperature" in settings:
            settings.setdefault("do_sample", True)
        rules = with_settings(self.rules, settings)
        if names := rules.unsupported:
            raise InputError(
                f"generate does not have {', '.join(names)}. If the checkpoint asks for that, turn it off in the call, "
                f"as in {names[0]}={UNSUPPORTED.get(names[0])!r}, or remove it from its generation_config.json."
            )
        require_known_tokens(rules, int(self.programs.with_role("decode")[0].outputs[0].shape[-1]))
        if not rules.do_sample and any(keywords.get(name) is not None for name in ("top_k", "top_p", "seed")):
            logger.warning("top_k, top_p and seed have no effect without do_sample or a temperature")
        return Options(rules, settings, **{name: keywords[name] for name in own if name in keywords})

    def _start(self, group: Sequence[Any], options: Options, sampler: Sampler) -> tuple[list[Row], Iterator[None]]:
        """Feeds the prompts. Each step of the iterator then adds a token to the rows that have not ended."""
        rules, spare = options.rules, self.batch - len(group)
        opening = decoder_prompt(rules, options.language, options.task)
        decoder = Decoder(self.programs, self.rules, self.history)
        if rules.decoder_prompt is None:
            prompts = [self.prompts.read(item, options.template_variables) for item in group]
            self._require_capacity(max(len(prompt.ids) for prompt in prompts))
            rows = [Row(list(prompt.ids), prompt.ids) for prompt in prompts]
            if rules.search:
                return rows, self._searched([_as_batch(prompt) for prompt in prompts], rows, options)
            self.programs.runtime(decoder.decode.name)  # or the text would stall after its first token
            logits = decoder.prefill(prompts + prompts[:1] * spare)
        else:
            self._require_capacity(len(opening))
            specs = self.programs.with_role("encode")[0].inputs
            inputs = [self.prompts.encoder_row(item, specs, options.sampling_rate) for item in group]
            if rules.search:
                rows = [Row([token or 0 for token in opening]) for _ in group]
                return rows, self._searched([{n: x[None] for n, x in each.items()} for each in inputs], rows, options)
            openings, logits = decoder.encode(inputs + inputs[:1] * spare, opening)
            rows = [Row(tokens, _source(each)) for tokens, each in zip(openings, inputs, strict=False)]
        for row in rows:
            row.limit = _limit(row, rules)
        return rows, self._steps(decoder, rows, logits, sampler)

    def _steps(self, decoder: Decoder, rows: list[Row], logits: np.ndarray, sampler: Sampler) -> Iterator[None]:
        running, rules = [index for index, row in enumerate(rows) if row.limit != 0], sampler.rules
        # A row that has ended repeats its last token, to stay in step.
        fed = [list(row.tokens) for row in rows]
        while running:
            for index in running:
                rows[index].add(sampler.choose(next_scores(logits[index], rows[index], rules)))
            for tokens, row in zip(fed, rows, strict=True):
                tokens.append(row.tokens[-1])
            yield
            if running := [index for index in running if not self._has_ended(rows[index], rules)]:
                logits = decoder.step(fed + fed[:1] * (self.batch - len(rows)))
        decoder.finish()

    def _searched(self, inputs: Sequence[Arrays], rows: Sequence[Row], options: Options) -> Iterator[None]:
        """Generates through transformers' own search.

        No token is certain until the search has ended, so they all come then.
        """
        rules, settings = options.rules, dict(options.settings)
        try:
            search = self._search
        except ImportError as error:
            name = (rules.search or [])[0]
            raise InputError(
                f"{name} needs transformers and torch. Run `pip install transformers torch`, or turn it off with "
                f"{name}={SEARCHES[name]!r}."
            ) from error
        settings |= {name: x for name, x in (("language", options.language), ("task", options.task)) if x is not None}
        if rules.stop_strings:
            settings["tokenizer"] = self.prompts.whole_tokenizer

        def steps() -> Iterator[None]:
            for given, row in zip(inputs, rows, strict=True):
                # The last token is not fed back, so it needs no slot.
                row.limit, capacity = _limit(row, rules), rules.cache_length + 1 - len(row.tokens)
                limit = {"max_new_tokens": capacity} if row.limit is None else {}
                for token in search(given, settings | limit, options.seed) if row.limit != 0 else ():
                    row.add(token)
                    yield
                self._has_ended(row, rules)  # for its warning

        return steps()

    @cached_property
    def _search(self) -> Callable[[Arrays, Mapping[str, Any], int | None], list[int]]:
        return pkgutil.resolve_name(_SEARCH)(self.programs)

    def _has_ended(self, row: Row, rules: GenerationRules) -> bool:
        """Raises if the row is short of its limit and has no slot left."""
        if row.tokens[-1] in rules.end_token_ids or row.new_count == row.limit:
            return True
        for stop in rules.stop_strings or ():
            recent = row.tokens[-len(stop) - _CONTEXT_TOKENS :]
            before, whole = (self.prompts.tokenizer.decode(ids, False) for ids in (recent[:-1], recent))
            if stop in whole[max(len(before) - len(stop) + 1, 0) :]:
                return True
        if is_full := len(row.tokens) > rules.cache_length:
            if row.limit is not None:
                raise cache_full(rules)
            logger.warning("generation stopped before the end token: the cache of %d is full", rules.cache_length)
        return is_full

    def _require_capacity(self, prompt_length: int) -> None:
        if prompt_length > self.rules.cache_length:
            raise InputError(
                f"a prompt of {prompt_length} tokens would run past the cache of {self.rules.cache_length}. "
                "Shorten the prompt, or convert with a larger kv_cache."
            )

    def _text(self, row: Row) -> str:
        return self.prompts.text(row.new, after=row.tokens[: len(row.tokens) - row.new_count][-_CONTEXT_TOKENS:])

    def _hint_at_chat(self, prompt: Any, row: Row) -> None:
        ended_at_once = row.new_count == 1 and row.tokens[-1] in self.rules.end_token_ids
        if ended_at_once and isinstance(prompt, str) and self.prompts.tokenizer.templates:
            logger.warning(
                "the model ended the text at once. It is made for chat, so give it a conversation: "
                'generate([{"role": "user", "content": "..."}])'
            )


def _limit(row: Row, rules: GenerationRules) -> int | None:
    """The most new tokens. A max_length that the prompt has reached already is no limit."""
    by_length = max((rules.max_length or 0) - len(row.tokens), 0) or None
    return by_length if rules.max_new_tokens is None else rules.max_new_tokens


def _as_batch(prompt: Prompt) -> Arrays:
    ids = np.array([prompt.ids])
    return {**prompt.media, "input_ids": ids, "attention_mask": np.ones_like(ids)}


def _source(inputs: Mapping[str, np.ndarray]) -> list[int]:
    """The tokens of an encoder's text, without the padding."""
    ids = inputs.get("input_ids", np.zeros(0, int))
    return ids[inputs.get("attention_mask", np.ones_like(ids)).astype(bool)].tolist() if ids.size else []


def _is_batch(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return bool(prompt) and not isinstance(prompt[0], int | float | np.number) and not is_conversation(prompt)
    return getattr(prompt, "ndim", None) == 2 and are_token_ids(prompt[0])
