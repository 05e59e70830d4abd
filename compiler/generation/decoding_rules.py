"""A checkpoint's generation config: each setting is followed, known to be harmless, or named in a warning."""

from typing import Any

import msgspec
from msgspec.structs import replace
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from compiler.errors import InputError
from compiler.runtime.decoding import decoder_prompt
from compiler.spec.generation import GenerationRules

_AS_STATED = {
    "begin_suppress_tokens", "forced_bos_token_id", "repetition_penalty", "encoder_repetition_penalty",
    "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "min_length",
    "min_new_tokens", "max_length", "max_new_tokens", "top_k", "top_p", "min_p",
}  # fmt: skip
_RESHAPED = {"eos_token_id", "forced_eos_token_id", "suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings"}
_WHISPER = {"lang_to_id", "task_to_id", "language", "task", "forced_decoder_ids", "no_timestamps_token_id"}
# They leave the tokens as they are: they concern speed, extra outputs, or a search that another setting turns on.
_HARMLESS = {
    "bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version", "temperature", "max_time",
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile",
    "continuous_batching_config", "prefill_chunk_size", "low_memory", "renormalize_logits", "remove_invalid_values",
    "output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate",
    "early_stopping", "length_penalty", "diversity_penalty", "use_mtp", "is_assistant", "speculation_type",
    "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_early_exit",
    "assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight", "prompt_lookup_num_tokens",
    "max_matching_ngram_size", "is_multilingual", "alignment_heads", "prev_sot_token_id", "max_initial_timestamp_index",
}  # fmt: skip
# Each with the value at which it does nothing. The first kind asks for another search than the caller's.
_OTHER_SEARCH = {
    "do_sample": False, "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "penalty_alpha": 0,
    "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None,
}  # fmt: skip
_NOT_BUILT = {
    "guidance_scale": 1, "token_healing": False, "watermarking_config": None, "dola_layers": None,
    "constraints": None, "force_words_ids": None, "return_timestamps": False, "no_speech_threshold": None,
}  # fmt: skip


def decoding_rules(model: Any, cache_length: int, decoder_start: int | None, warnings: list[str]) -> GenerationRules:
    """`decoder_start` is None for a decoder-only model."""
    settings = vars(model.generation_config).items()
    stated = {name: value for name, value in settings if value not in (None, []) and not name.startswith("_")}
    is_whisper = hasattr(model, "detect_language")
    ends, bad_words = _as_list(stated.get("eos_token_id")), stated.get("bad_words_ids", ())
    biases = stated.get("sequence_bias")
    fields = {name: value for name, value in stated.items() if name in _AS_STATED} | {
        "cache_length": cache_length,
        "end_token_ids": ends,
        "forced_eos_token_id": _as_list(stated.get("forced_eos_token_id")) or None,
        "suppress_tokens": [
            *stated.get("suppress_tokens", ()),
            *(word[0] for word in bad_words if len(word) == 1 and word[0] not in ends),
        ],
        "bad_words_ids": [word for word in bad_words if len(word) > 1] or None,
        "sequence_bias": list(biases.items()) if isinstance(biases, dict) else biases,
        "stop_strings": _as_list(stated.get("stop_strings")) or None,
        "unsupported": [name for name, off in _NOT_BUILT.items() if stated.get(name, off) != off] or None,
        "decoder_prompt": None if decoder_start is None else [decoder_start],
    }
    try:
        rules = msgspec.convert(fields, GenerationRules, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the checkpoint's generation_config.json is not valid: {error}. Correct it.") from error

    known = {*_AS_STATED, *_RESHAPED, *_HARMLESS, *_OTHER_SEARCH, *_NOT_BUILT, *(_WHISPER if is_whisper else ())}
    other_search = [f"{name}: {stated[name]}" for name, off in _OTHER_SEARCH.items() if stated.get(name, off) != off]
    for names, consequence in (
        (other_search, "generate does not follow: it is greedy, and samples when it is given a temperature"),
        (rules.unsupported, "generate does not have, so it refuses to run. The programs themselves are right"),
        (sorted(stated.keys() - known), "generate does not know, and ignores"),
    ):
        if names:
            warnings.append(f"the generation config has {', '.join(names)}, which {consequence}")
    return _with_whisper_prompt(rules, model) if is_whisper else rules


def _with_whisper_prompt(rules: GenerationRules, model: Any) -> GenerationRules:
    stated = vars(model.generation_config).get
    languages = {name.strip("<|>"): token for name, token in (stated("lang_to_id") or {}).items()}
    forced = stated("forced_decoder_ids") or getattr(model.config, "forced_decoder_ids", None) or ()
    prompt = [*(rules.decoder_prompt or ()), *(token for _, token in sorted(forced))]
    if languages and len(prompt) == 1:
        prompt.append(None)
    if stated("no_timestamps_token_id") not in (None, prompt[-1]):
        prompt.append(stated("no_timestamps_token_id"))
    prompt = [token for at, token in enumerate(prompt) if token is not None or (at == 1 and languages)]
    if not languages or stated("is_multilingual") is False:
        return replace(rules, decoder_prompt=prompt, languages=languages if None in prompt else None)
    rules = replace(
        rules,
        decoder_prompt=prompt,
        languages=languages,
        language_names={name: code for name, code in TO_LANGUAGE_CODE.items() if code in languages},
        tasks=stated("task_to_id"),
        language=stated("language"),
        task=stated("task"),
        no_timestamps_token_id=stated("no_timestamps_token_id"),
    )
    return replace(rules, decoder_prompt=decoder_prompt(rules, rules.language, rules.task))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, int | str) else list(value)
