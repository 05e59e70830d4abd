"""What a checkpoint's generation config says about greedy decoding."""

from typing import Any

from compiler.spec.generation import GenerationRules

_AS_STATED = (
    "begin_suppress_tokens", "forced_bos_token_id", "repetition_penalty", "no_repeat_ngram_size", "min_length",
    "min_new_tokens",
)  # fmt: skip


def decoding_rules(generation_config: Any, cache_length: int, decoder_start: int | None) -> GenerationRules:
    def stated(name: str) -> Any:
        return getattr(generation_config, name, None)

    rules = {name: stated(name) for name in _AS_STATED if stated(name) not in (None, [])}
    ends = _as_list(stated("eos_token_id"))
    bad = [word[0] for word in stated("bad_words_ids") or () if len(word) == 1 and word[0] not in ends]
    if decoder_start is not None:
        prompt: list[int | None] = [decoder_start]
        forced = dict(map(tuple, stated("forced_decoder_ids") or ()))
        if languages := stated("lang_to_id"):
            rules["languages"] = {name.strip("<|>"): token for name, token in languages.items()}
            prompt.append(rules["languages"].get(str(stated("language")).strip("<|>"), forced.get(1)))
            if task := (stated("task_to_id") or {}).get(stated("task")) or forced.get(2):
                prompt.append(task)
        else:
            prompt += [token for _, token in sorted(forced.items()) if token is not None]
        if stated("no_timestamps_token_id") not in (None, prompt[-1]):
            prompt.append(stated("no_timestamps_token_id"))
        rules["decoder_prompt"] = prompt
    suppressed = [*_as_list(stated("suppress_tokens")), *bad]
    return GenerationRules(cache_length=cache_length, end_token_ids=ends, suppress_tokens=suppressed, **rules)


def _as_list(value: int | list[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)
