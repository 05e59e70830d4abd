"""What a checkpoint's generation config says about greedy decoding, as JSON for the manifest."""

from typing import Any

_RULES = (
    "suppress_tokens",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "min_length",
    "min_new_tokens",
)


def decoding_rules(generation_config: Any, decoder_start: int | None) -> dict[str, Any]:
    def stated(name: str) -> Any:
        return getattr(generation_config, name, None)

    rules = {name: stated(name) for name in _RULES if stated(name) not in (None, [])}
    rules["end_token_ids"] = _as_list(stated("eos_token_id"))
    rules["suppress_tokens"] = [
        *rules.get("suppress_tokens", ()),
        *(
            word[0]
            for word in stated("bad_words_ids") or ()
            if len(word) == 1 and word[0] not in rules["end_token_ids"]
        ),
    ]
    if decoder_start is None:
        return rules

    # In the prompt, None stands for the language, which the model detects unless the caller names it.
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
    return {**rules, "decoder_prompt": prompt}


def _as_list(value: int | list[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)
