"""The settings of transformers' generation config, as a checkpoint states them or a caller of `generate` gives them."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import msgspec
import numpy as np

from compiler.errors import InputError
from compiler.spec.generation import GenerationRules

_COUNTS = (
    "max_new_tokens", "max_length", "min_new_tokens", "min_length", "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size", "top_k", "num_beams",
)  # fmt: skip
_SHARES = ("top_p", "typical_p")
_AMOUNTS = ("temperature", "min_p", "epsilon_cutoff", "eta_cutoff", "repetition_penalty", "encoder_repetition_penalty")
# `generate` follows these itself.
FOLLOWED = {
    *_COUNTS, *_SHARES, *_AMOUNTS, "do_sample", "eos_token_id", "forced_bos_token_id", "forced_eos_token_id",
    "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings",
    "exponential_decay_length_penalty",
} - {"num_beams"}  # fmt: skip
# Each with the value at which it does nothing. At any other, `generate` goes through transformers.
SEARCHES: dict[str, Any] = {
    "num_beams": 1, "top_h": None, "guidance_scale": 1, "watermarking_config": None, "return_timestamps": False,
    "no_speech_threshold": None, "logprob_threshold": None, "compression_ratio_threshold": None,
}  # fmt: skip
# They matter only to those searches.
SEARCH_OPTIONS = ("length_penalty", "early_stopping", "renormalize_logits")
# The same, but `generate` refuses to run. transformers itself has all but the first only as code from the Hub.
UNSUPPORTED: dict[str, Any] = {
    "token_healing": False, "num_beam_groups": 1, "penalty_alpha": 0, "dola_layers": None, "constraints": None,
    "force_words_ids": None,
}  # fmt: skip
SETTINGS = {*FOLLOWED, *SEARCHES, *SEARCH_OPTIONS, *UNSUPPORTED}


def with_settings(rules: GenerationRules, stated: Mapping[str, Any]) -> GenerationRules:
    """The rules, with these settings in the place of their own. Names that are not in `SETTINGS` are passed over."""
    fields = {name: value for name, value in stated.items() if name in FOLLOWED}
    for name in fields.keys() & {"eos_token_id", "forced_eos_token_id", "stop_strings"}:
        fields[name] = fields[name] if isinstance(fields[name], list | tuple) else [fields[name]]
    if "eos_token_id" in fields:
        fields["end_token_ids"] = fields.pop("eos_token_id")
    if isinstance(fields.get("sequence_bias"), dict):
        fields["sequence_bias"] = list(fields["sequence_bias"].items())
    fields["search"] = _in_use(SEARCHES, rules.search, stated)
    fields["unsupported"] = _in_use(UNSUPPORTED, rules.unsupported, stated)
    try:
        plain = msgspec.to_builtins(fields, enc_hook=lambda value: np.asarray(value).tolist())
        return msgspec.convert(msgspec.to_builtins(rules) | plain, GenerationRules, strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"a setting of generation is not valid: {error}. Correct it.") from error


def _in_use(when_off: Mapping[str, Any], before: list[str] | None, stated: Mapping[str, Any]) -> list[str] | None:
    kept = [name for name in before or () if name not in stated]
    return kept + [name for name, off in when_off.items() if stated.get(name, off) != off] or None


def require_valid(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        is_number = isinstance(value, Real)
        if name in (*_COUNTS, "seed") and not (isinstance(value, Integral) and int(value) >= (name == "num_beams")):
            raise InputError(f"{name} must be a whole number, {int(name == 'num_beams')} or more, not {value!r}")
        if name in _SHARES and not (is_number and 0 < value <= 1):
            raise InputError(f"{name} must be above 0 and at most 1, not {value!r}")
        if name in _AMOUNTS and not (is_number and 0 <= value < math.inf):
            raise InputError(f"{name} must be a number, 0 or more, not {value!r}")


def require_known_tokens(rules: GenerationRules, vocabulary: int) -> None:
    """Raises if a setting favours a token that the model lacks. Banning such a token does no harm."""
    words = [word for word, _ in rules.sequence_bias or ()]
    if not all((*words, *(rules.bad_words_ids or ()))):
        raise InputError("sequence_bias and bad_words_ids cannot hold an empty word. Leave it out.")
    favoured = [*(word[-1] for word in words), *(rules.forced_eos_token_id or ()), rules.forced_bos_token_id or 0]
    if unknown := [token for token in favoured if not 0 <= token < vocabulary]:
        raise InputError(f"a setting forces or favours the token {unknown[0]}, and the model has {vocabulary} tokens")


def decoder_prompt(rules: GenerationRules, language: str | None, task: str | None) -> list[int | None]:
    """An encoder-decoder's first tokens. Whisper's depend on the language and the task; None is to be detected."""
    stored, languages, tasks = rules.decoder_prompt or [], rules.languages or {}, rules.tasks or {}
    if task is not None and task not in tasks:
        raise InputError(f"this model has no task {task!r}. Its tasks are: {', '.join(tasks) or 'none'}")
    if language is None and task is None:
        return stored
    token = None
    if (language := rules.language if language is None else language) is not None:
        name = str(language).lower().strip("<|>")
        if (token := languages.get((rules.language_names or {}).get(name, name))) is None:
            known = ", ".join(languages) or "none"
            raise InputError(f"this model has no language {language!r}. Its languages are: {known}")
    if not tasks:
        return [stored[0], token, *stored[2:]]
    last = [] if rules.no_timestamps_token_id is None else [rules.no_timestamps_token_id]
    return [stored[0], token, tasks[task or rules.task or "transcribe"], *last]
