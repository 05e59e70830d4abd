"""What a sentence-transformers checkpoint says about its model and its text, beside the layers that follow it."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec import structs
from tokenizers import normalizers

from compiler.errors import UnsupportedError
from compiler.frontend.checkpoints.sentence_layers import SentenceEmbedding, activation, check_settings, refusal
from compiler.hub.checkpoint_files import sentence_modules
from compiler.hub.json_files import JsonObject, read_object
from compiler.spec.model_facts import TextRules
from compiler.spec.readers import MAX_SEQUENCE_LENGTH

_GENERAL = "config_sentence_transformers.json"
_OLD_ACTIVATION = "sbert_ce_default_activation_function"
_PACKAGE = "sentence_transformers."
_USUAL = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_USUAL_OF_CROSS_ENCODERS = {
    "transformer_task": "sequence-classification",
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
    "module_output_name": "scores",
}
_ARGUMENTS = {"model_args": "model_kwargs", "tokenizer_args": "processor_kwargs", "config_args": "config_kwargs"}
_TOKENIZER_SETTINGS = ("model_max_length", "padding_side", "truncation_side")
# These choose a kernel or a precision, or apply only to calls other than a plain `encode`.
_HARMLESS = ("unpad_inputs", "query_length", "document_length", "backend")
_HARMLESS_ARGUMENTS = ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation")
_PROBES = ("What is the Capital of France?", " 42 rivers, and one sea.", "é")


@dataclass
class SentenceParts:
    """What sentence-transformers puts before and after the model."""

    tokenizer: Any
    rules: TextRules
    embedding: torch.nn.Module | None = None  # from the tokens' states and their mask to `sentence_embedding`
    scores: torch.nn.Module | None = None  # from a cross-encoder's logits to `scores`


class SentencePipeline:
    """The modules of `modules.json`. A checkpoint without that file has none."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Another package's class keeps its whole name, so that it is never taken for the library's own.
        self.steps = [
            (module.type.rpartition(".")[2] if module.type.startswith(_PACKAGE) else module.type, folder / module.path)
            for module in sentence_modules(folder)
        ]
        self.pools = any(kind == "Pooling" for kind, _ in self.steps)

    def refuse_without_pooling(self) -> None:
        """Refuses a pipeline that does not end in one embedding, such as a sparse or a multi-vector one."""
        if (later := ", ".join(kind for kind, _ in self.steps[1:])) and not self.pools:
            raise UnsupportedError(
                f"sentence-transformers would go on with {later}, which is not supported without a pooling layer. "
                "For the transformer alone, set its `task` or its `outputs`."
            )

    def settings(self) -> JsonObject:
        """The settings of the checkpoint's first module, under their present names."""
        kind, folder = self.steps[0] if self.steps else ("Transformer", self.folder)
        if kind != "Transformer":
            raise refusal(f"layer {kind}")
        file = min(folder.glob("sentence_*_config.json"), key=lambda file: "_bert_" not in file.name, default=None)
        if file is None:
            return {}
        settings = {_ARGUMENTS.get(key, key): value for key, value in read_object(file).items()}
        known = ("max_seq_length", "do_lower_case", *_ARGUMENTS.values(), *_HARMLESS)
        check_settings(settings, file.name, *known, usual=_USUAL if self.pools else _USUAL_OF_CROSS_ENCODERS)
        for key, honoured in {"model_kwargs": (), "processor_kwargs": _TOKENIZER_SETTINGS}.items():
            for argument in (settings.get(key) or {}).keys() - {*honoured, *_HARMLESS_ARGUMENTS}:
                raise refusal(f"setting {key}.{argument} of {file.name}")
        return settings

    def config_overrides(self) -> JsonObject:
        stated = self.settings().get("config_kwargs") or {}
        return {key: value for key, value in stated.items() if key not in _HARMLESS_ARGUMENTS}

    def is_cross_encoder(self, config: Any) -> bool:
        stated = any(hasattr(config, key) for key in ("sentence_transformers", _OLD_ACTIVATION))
        return stated or read_object(self.folder / _GENERAL).get("model_type") == "CrossEncoder"

    def embedder(self, tokenizer: Any, warnings: list[str]) -> SentenceParts:
        """The layers after the model, and a tokenizer that treats text as `encode` does."""
        general = self._general("SentenceTransformer", "truncate_dim", "similarity_fn_name")
        layers = SentenceEmbedding(self.steps[1:], general.get("truncate_dim"))
        if tokenizer is None:
            return SentenceParts(None, TextRules(), embedding=layers)
        tokenizer, rules = self._text_handling(tokenizer, general)
        pooling, prompt, prompting = layers.pooling, rules.default_prompt, None
        pooling.pads_left = tokenizer.padding_side == "left"
        if prompt:
            if not pooling.includes_prompt:
                ids = tokenizer(prompt).input_ids
                pooling.skipped_tokens = len(ids) - (ids[-1] in tokenizer.all_special_ids)
            prompting = _prompting(tokenizer, prompt, warnings)
        elif not pooling.includes_prompt:
            warnings.append(
                "The checkpoint sets include_prompt: false, and has no default prompt. The program pools every token, "
                "so it is for texts without a prompt."
            )
        rules = structs.replace(rules, tokenizer_adds_prompt=bool(prompting), pools_prompt=pooling.includes_prompt)
        return SentenceParts(prompting or tokenizer, rules, embedding=layers)

    def cross_encoder(self, tokenizer: Any, config: Any) -> SentenceParts:
        """The activation that `CrossEncoder.predict` applies to the logits, unless that leaves them as they are."""
        general = self._general("CrossEncoder", "activation_fn", "keep_in_fp32_modules")
        named = general.get("activation_fn") or (getattr(config, "sentence_transformers", None) or {}).get(
            "activation_fn"
        )
        named = named or getattr(config, _OLD_ACTIVATION, None)
        usual = "torch.nn.Sigmoid" if config.num_labels == 1 else "torch.nn.Identity"
        function = activation(named or usual, "the cross-encoder")
        tokenizer, rules = self._text_handling(tokenizer, general) if tokenizer else (None, TextRules())
        scores = None if isinstance(function, torch.nn.Identity) else function.eval()
        return SentenceParts(tokenizer, structs.replace(rules, takes_pairs=True), scores=scores)

    def _general(self, model_type: str, *known: str) -> JsonObject:
        general = read_object(self.folder / _GENERAL)
        common = ("__version__", "requirements", "prompts", "default_prompt_name")
        check_settings(general, _GENERAL, *common, *known, usual={"model_type": model_type})
        return general

    def _text_handling(self, tokenizer: Any, general: JsonObject) -> tuple[Any, TextRules]:
        """The tokenizer with the checkpoint's settings, and those settings that `predict` must follow itself."""
        settings = self.settings()
        arguments = settings.get("processor_kwargs") or {}
        for side in arguments.keys() & {"padding_side", "truncation_side"}:
            setattr(tokenizer, side, arguments[side])
        if settings.get("do_lower_case") and not _lowers(tokenizer):
            tokenizer = _normalizing(tokenizer, normalizers.Lowercase())
            if tokenizer is None:
                raise refusal("setting do_lower_case, which this tokenizer cannot follow,")
        limit = arguments.get("model_max_length") or settings.get("max_seq_length") or tokenizer.model_max_length
        prompts = {name: text or "" for name, text in (general.get("prompts") or {}).items()}
        default = prompts.get(general.get("default_prompt_name"), "")
        most = limit if limit <= MAX_SEQUENCE_LENGTH else None  # transformers' stand-in for no limit is 1e30
        return tokenizer, TextRules(max_tokens=most, prompts=prompts, default_prompt=default)


def _lowers(tokenizer: Any) -> bool:
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return bool(getattr(tokenizer, "do_lower_case", False))
    return backend.normalizer is not None and backend.normalizer.normalize_str("A").islower()


def _prompting(tokenizer: Any, prompt: str, warnings: list[str]) -> Any:
    """A tokenizer that puts the prompt before each text, or None if this one cannot be made to."""
    prompting = _normalizing(tokenizer, normalizers.Prepend(prompt))
    words = [word for word in tokenizer.get_added_vocab() if word not in tokenizer.all_special_tokens]
    texts = [*_PROBES, *(f"a {word}" for word in words[:8])]
    if prompting and all(prompting(text).input_ids == tokenizer(prompt + text).input_ids for text in texts):
        warnings.append(
            f"The bundle's tokenizer starts each text with the checkpoint's default prompt, {prompt!r}. Outside "
            "`predict` it repeats that after any special token in the text. With another tokenizer, add the prompt."
        )
        return prompting
    warnings.append(f"Outside `predict`, start each text with the checkpoint's default prompt, {prompt!r}.")
    return None


def _normalizing(tokenizer: Any, first: Any) -> Any:
    """A copy that normalizes with `first` before its own steps, or None if it has no such steps.

    The copy is of the generic class, because a model's own class would rebuild its steps when it is loaded again.
    """
    if (backend := copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))) is None:
        return None
    own = backend.normalizer
    steps = [] if own is None else list(own) if isinstance(own, normalizers.Sequence) else [own]  # type: ignore[call-overload]
    backend.normalizer = normalizers.Sequence([first, *steps])
    kept = {name: getattr(tokenizer, name) for name in (*_TOKENIZER_SETTINGS, "model_input_names")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map, **kept)
