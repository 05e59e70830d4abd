"""`Bundle.as_transformers` and `Bundle.pipeline`. They read only the bundle's files, and run none of its code."""

from typing import Any

import transformers
from transformers.pipelines import get_supported_tasks

from compiler.adapter.base import BundleModel
from compiler.adapter.forward import ForwardModel
from compiler.adapter.generating import GeneratingModel
from compiler.adapter.whisper import SpeechModel
from compiler.errors import InputError
from compiler.files import read_object
from compiler.runtime.programs import Programs
from compiler.runtime.prompts import Prompts
from compiler.spec.model_facts import CONFIG_FOLDER
from compiler.spec.tasks import INPUT_MEDIA

_PIPELINE_NAMES = {"image-to-text": "image-text-to-text"}
# They leave the tokens as they are, and concern transformers' own cache and drafts.
_SPEED_SETTINGS = (
    "use_cache", "cache_implementation", "prefill_chunk_size", "prompt_lookup_num_tokens", "assistant_early_exit",
    "use_mtp", "speculation_type",
)  # fmt: skip


def as_transformers(programs: Programs) -> BundleModel:
    facts = programs.spec.model
    if facts.task is None:
        raise InputError("this bundle is not of a transformers model. Give its tensors to `run`.")
    if programs.with_role("component"):
        raise InputError("this bundle has a program for each tower. Use `predict`, or convert without `components`.")
    if f"{CONFIG_FOLDER}/config.json" not in programs.spec.files:
        raise InputError("this bundle is from an earlier release, and lacks the model's config. Convert it again.")
    folder = programs.path / CONFIG_FOLDER
    with programs.reading_settings():
        settings, generation = (read_object(folder / name) for name in ("config.json", "generation_config.json"))
    if not settings:
        raise InputError(f"{folder / 'config.json'} is damaged. Copy the bundle again, or convert the model again.")
    kind = str(settings.get("model_type"))
    is_known = kind in transformers.CONFIG_MAPPING  # that of a checkpoint with its own code is not
    config = (transformers.CONFIG_MAPPING[kind] if is_known else transformers.PreTrainedConfig).from_dict(settings)
    base: Any = ForwardModel if facts.generation is None else SpeechModel if kind == "whisper" else GeneratingModel
    # Pipelines tell what a model does by the name of its class.
    model = type(str(facts.architecture), (base,), {"__module__": base.__module__})(config, programs)
    if facts.generation is not None:
        kept = {name: value for name, value in generation.items() if name not in _SPEED_SETTINGS}
        model.generation_config = transformers.GenerationConfig.from_dict(kept)
    return model


def pipeline(programs: Programs, **options: Any) -> Any:
    """transformers' pipeline for the bundle's task.

    `options` are those of `transformers.pipeline`. With `task`, it is another pipeline that the model fits.
    """
    model, facts = as_transformers(programs), programs.spec.model
    task: Any = options.pop("task", None) or _PIPELINE_NAMES.get(str(facts.task), facts.task)
    if task not in get_supported_tasks() and task == facts.task:
        remedy = "generate" if facts.generates else "predict"
        raise InputError(f"transformers has no pipeline for {task}. Use `{remedy}` or `as_transformers`.")
    if facts.generates and facts.generation is None and task != "feature-extraction":
        raise InputError("this bundle is one forward pass. Convert the model with `kv_cache` to generate.")
    if task == "text-to-speech" and programs.with_role("forward")[0].outputs[0].name != "waveform":
        raise InputError("this model's first output is no waveform. Use `as_transformers`, and then a vocoder.")
    return transformers.pipeline(task, model, **{**_preprocessors(programs, task), "device": "cpu", **options})


def _preprocessors(programs: Programs, task: str) -> dict[str, Any]:
    prompts = Prompts(programs)
    if task == "image-text-to-text":
        return {"processor": prompts.processor}
    media = {INPUT_MEDIA.get(x.name) for program in programs.spec.programs for x in program.inputs}
    found = {}
    if "tokenizer_config.json" in programs.spec.files or media == {"text", None}:
        found["tokenizer"] = prompts.whole_tokenizer
    if "audio" in media:
        found["feature_extractor"] = prompts.processor
    elif "image" in media and not task.startswith("text"):
        found["image_processor"] = _loaded(transformers.AutoImageProcessor, programs)
    return found


def _loaded(auto_class: Any, programs: Programs) -> Any:
    with programs.reading_settings():
        try:
            return auto_class.from_pretrained(programs.path, trust_remote_code=False, backend="pil")
        except (ImportError, OSError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"transformers cannot load this bundle's processor: {reason}") from error
