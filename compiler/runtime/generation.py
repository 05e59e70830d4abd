"""`Bundle.generate` and `Bundle.stream`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.chat import is_conversation
from compiler.runtime.decoder import Decoder
from compiler.runtime.decoding import Row, Sampler, decoder_prompt, next_scores, require_count
from compiler.runtime.history import History
from compiler.runtime.programs import Programs
from compiler.runtime.prompts import Prompts, are_token_ids

logger = logging.getLogger("compiler")

# Of a prompt, enough to decode what follows it as the whole would.
_CONTEXT_TOKENS = 16


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = None
    return_ids: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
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
        if names := facts.generation.unsupported:
            raise InputError(
                f"the checkpoint's generation config has {', '.join(names)}, which generate does not have. "
                "Remove that from its generation_config.json, or write your own loop around `program`."
            )
        self.programs, self.rules, self.prompts = programs, facts.generation, Prompts(programs)
        self.batch = int(programs.with_role("decode")[0].inputs[0].shape[0])
        self.history = History()

    def generate(self, prompt: Any, **keywords: Any) -> Any:
        """The new text, or the new token ids if `return_ids` is set or the prompt is ids. A list gives a list."""
        (options, sampler), several = self._checked(keywords), _is_batch(prompt)
        items, results = list(prompt) if several else [prompt], list[Any]()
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
        options, sampler = self._checked(keywords)
        if _is_batch(prompt):
            raise InputError("stream takes one prompt. Use `generate` for a list of them.")
        (row,), steps = self._start([prompt], options, sampler)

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

    def _checked(self, keywords: Mapping[str, Any]) -> tuple[Options, Sampler]:
        names = [each.name for each in fields(Options)]
        if unknown := [name for name in keywords if name not in names]:
            raise InputError(f"generation has no option {', '.join(unknown)}. Its options are: {', '.join(names)}")
        options = Options(**keywords)
        require_count("max_new_tokens", options.max_new_tokens)
        if options.temperature is None and (options.top_k, options.top_p, options.seed) != (None, None, None):
            logger.warning("top_k, top_p and seed have no effect without a temperature: generation is greedy")
        return options, Sampler(self.rules, options.temperature, options.top_k, options.top_p, options.seed)

    def _start(self, group: Sequence[Any], options: Options, sampler: Sampler) -> tuple[list[Row], Iterator[None]]:
        """Feeds the prompts. Each step of the iterator then adds a token to the rows that have not ended."""
        decoder, opening = (
            Decoder(self.programs, self.rules, self.history),
            decoder_prompt(self.rules, options.language, options.task),
        )
        spare = self.batch - len(group)
        if self.rules.decoder_prompt is None:
            prompts = [self.prompts.read(item, options.template_variables) for item in group]
            self._require_room(max(len(prompt.ids) for prompt in prompts), options.max_new_tokens)
            logits = decoder.prefill(prompts + prompts[:1] * spare)
            rows = [Row(list(prompt.ids), prompt.ids) for prompt in prompts]
        else:
            self._require_room(len(opening), options.max_new_tokens)
            specs = self.programs.with_role("encode")[0].inputs
            inputs = [self.prompts.encoder_row(item, specs, options.sampling_rate) for item in group]
            openings, logits = decoder.encode(inputs + inputs[:1] * spare, opening)
            rows = [Row(tokens, _source(each)) for tokens, each in zip(openings, inputs, strict=False)]
        for row in rows:
            by_length = max((self.rules.max_length or 0) - len(row.tokens), 0) or None
            limits = (options.max_new_tokens, self.rules.max_new_tokens, by_length)
            row.limit = next((limit for limit in limits if limit is not None), None)
        return rows, self._steps(decoder, rows, logits, sampler)

    def _steps(self, decoder: Decoder, rows: list[Row], logits: np.ndarray, sampler: Sampler) -> Iterator[None]:
        running = [index for index, row in enumerate(rows) if row.limit != 0]
        # A row that has ended repeats its last token, to stay in step.
        fed = [list(row.tokens) for row in rows]
        while running:
            for index in running:
                rows[index].tokens.append(sampler.choose(next_scores(logits[index], rows[index], self.rules)))
                rows[index].new_count += 1
            for tokens, row in zip(fed, rows, strict=True):
                tokens.append(row.tokens[-1])
            running = [index for index in running if not self._has_ended(rows[index])]
            yield
            if running:
                logits = decoder.step(fed + fed[:1] * (self.batch - len(rows)))
        decoder.finish()

    def _has_ended(self, row: Row) -> bool:
        if row.tokens[-1] in self.rules.end_token_ids or row.new_count == row.limit:
            return True
        for stop in self.rules.stop_strings or ():
            recent = row.tokens[-len(stop) - _CONTEXT_TOKENS :]
            before, whole = (self.prompts.tokenizer.decode(ids, False) for ids in (recent[:-1], recent))
            if stop in whole[max(len(before) - len(stop) + 1, 0) :]:
                return True
        if is_full := len(row.tokens) > self.rules.cache_length:
            logger.warning("generation stopped before the end token: the cache of %d is full", self.rules.cache_length)
        return is_full

    def _require_room(self, prompt_length: int, max_new_tokens: int | None) -> None:
        # The last token is returned without being fed back, so it needs no slot.
        if prompt_length + (max_new_tokens or 1) - 1 > self.rules.cache_length:
            wanted = f" and {max_new_tokens} new ones" if max_new_tokens else ""
            raise InputError(
                f"a prompt of {prompt_length} tokens{wanted} would run past the cache of {self.rules.cache_length}. "
                "Shorten the prompt, lower max_new_tokens, or convert with a larger kv_cache."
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


def _source(inputs: Mapping[str, np.ndarray]) -> list[int]:
    """The tokens of an encoder's text, without the padding."""
    ids = inputs.get("input_ids", np.zeros(0, int))
    return ids[inputs.get("attention_mask", np.ones_like(ids)).astype(bool)].tolist() if ids.size else []


def _is_batch(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return bool(prompt) and not isinstance(prompt[0], int | float | np.number) and not is_conversation(prompt)
    return getattr(prompt, "ndim", None) == 2 and are_token_ids(prompt[0])
