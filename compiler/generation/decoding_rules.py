"""A checkpoint's generation config: each setting is followed, known to be harmless, or named in a warning."""

from typing import Any

from msgspec.structs import replace
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from compiler.common.generation_settings import SETTINGS, decoder_prompt, with_settings
from compiler.errors import InputError
from compiler.spec.generation import GenerationRules

_WHISPER = {"lang_to_id", "task_to_id", "language", "task", "forced_decoder_ids", "no_timestamps_token_id"}
# They leave the tokens as they are: they concern speed, extra outputs, or a search that another setting turns on.
_HARMLESS = {
    "bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version", "max_time",
    "num_return_sequences", "use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config",
    "disable_compile", "continuous_batching_config", "prefill_chunk_size", "low_memory", "remove_invalid_values",
    "output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate",
    "condition_on_prev_tokens", "diversity_penalty", "use_mtp", "is_assistant", "speculation_type",
    "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_early_exit",
    "assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight", "prompt_lookup_num_tokens",
    "max_matching_ngram_size", "is_multilingual", "alignment_heads", "prev_sot_token_id", "max_initial_timestamp_index",
}  # fmt: skip


def decoding_rules(model: Any, cache_length: int, decoder_start: int | None, warnings: list[str]) -> GenerationRules:
    """The checkpoint's settings for generation. `decoder_start` is None for a decoder-only model."""
    settings = vars(model.generation_config).items()
    stated = {name: value for name, value in settings if value not in (None, []) and not name.startswith("_")}
    is_whisper = hasattr(model, "detect_language")
    prompt: list[int | None] | None = None if decoder_start is None else [decoder_start]
    rules = GenerationRules(cache_length=cache_length, end_token_ids=[], suppress_tokens=[], decoder_prompt=prompt)
    try:
        rules = with_settings(rules, stated)
    except InputError as error:
        raise InputError(f"in the checkpoint's generation_config.json, {error}") from error
    unknown = sorted(stated.keys() - {*SETTINGS, *_HARMLESS, *(_WHISPER if is_whisper else ())})
    for names, consequence in (
        (rules.unsupported, "generate does not have, so it refuses to run. The programs themselves are right"),
        (unknown, "transformers' generate does not have either, so it is ignored"),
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
