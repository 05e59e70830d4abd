"""Is the answer right? From a raw input to the answer, through the bundle's own files, beside the model's owner."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from compiler import files
from compiler.common.agreement import FLOAT_FLOOR_DB, reported, shortfall, sqnr
from compiler.data.questions import OwnerAnswer, near_best
from compiler.errors import InputError, VerificationError
from compiler.runtime.generation import Generator
from compiler.runtime.prediction import Predictor
from compiler.runtime.programs import Programs
from compiler.runtime.runners import OpenProgram
from compiler.spec.manifest import FORMAT_VERSION, Lowered, Manifest
from compiler.spec.verification import AnswerAgreement
from compiler.verify.exported import Exported

# Lower than the floor of a sample, since the owner computes an input alone and the bundle computes it padded.
_FLOOR_DB = 50.0


def check_answer(exported: Exported, lowered: Lowered, runtime: Callable[[str], OpenProgram]) -> AnswerAgreement | None:
    """Raises if a float bundle differs. A quantized one is expected to, so its figures are only recorded."""
    if (owner := exported.owner_answer) is None:
        return None
    if owner.failure is not None or owner.question is None:
        return AnswerAgreement("unchecked", owner.library, reason=f"{owner.library} failed: {owner.failure}")
    with tempfile.TemporaryDirectory() as scratch:
        exported.save_files(Path(scratch))
        programs = _Unpublished(Path(scratch), exported, lowered, runtime)
        try:
            found = (_generated if exported.model.generation else _predicted)(programs, owner, owner.question.raw())
        except InputError as error:  # which the bundle's users get too, so no answer is silently wrong
            return AnswerAgreement("unchecked", owner.library, reason=f"the bundle refuses the input: {error}")
    found = msgspec.structs.replace(found, input=str(owner.question))
    if found.status == "different" and _is_float(exported):
        raise VerificationError(
            f"the programs match PyTorch, but the bundle's answer is not that of {owner.library}: {found.reason}. "
            f"The input was {found.input!r}. So its tokenizer, its processor or a layer after the model differs from "
            "the checkpoint's. `verify: false` gives the bundle as it is, marked unverified."
        )
    return found


class _Unpublished(Programs):
    """A bundle that has no manifest yet: its tokenizer and the like in `folder`, and programs that are open already."""

    def __init__(self, folder: Path, exported: Exported, lowered: Lowered, runtime: Callable[[str], OpenProgram]):
        unknown: dict[str, Any] = dict.fromkeys(("source", "quantization", "verification"))
        manifest = Manifest(
            **msgspec.structs.asdict(lowered),
            **unknown,
            format_version=FORMAT_VERSION,
            name="",
            quantize="",
            status="unverified",
            model=exported.model,
            warnings=[],
            versions={},
            files=dict.fromkeys(files.names_under(folder), ""),
        )
        super().__init__(folder, manifest)
        self._runtime = cache(runtime)

    def runtime(self, name: str) -> OpenProgram:
        return self._runtime(name)

    def reading(self, names: Sequence[str], *, may_be_edited: bool = False) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def _is_float(exported: Exported) -> bool:
    """Whether nothing is rounded: by a recipe, in the cache, or by a checkpoint that quantizes its activations."""
    floors = (each.to_expected for outputs in exported.tolerances.values() for each in outputs.values())
    has_narrow_cache = exported.model.generation is not None and exported.model.generation.cache_quality is not None
    return exported.quantization is None and not has_narrow_cache and set(floors) <= {None, FLOAT_FLOOR_DB}


def _predicted(programs: Programs, owner: OwnerAnswer, raw: Any) -> AnswerAgreement:
    actual = {name: np.asarray(values[0]) for name, values in Predictor(programs).predict([raw]).items()}
    expected = safetensors.numpy.load(owner.outputs)
    if "scores" in expected and "scores" not in actual:  # the bundle takes the logits for the scores
        expected["logits"] = expected.pop("scores")
    pairs = {
        name: (y[0] if y.shape[:1] == (1,) else y, actual[name].astype(np.float32))
        for name, y in expected.items()
        if name in actual
    }
    if not pairs:
        return AnswerAgreement("unchecked", owner.library, reason="it gives none of the outputs that were kept")
    misses = [f"{name} {miss}" for name, pair in pairs.items() if (miss := shortfall(*pair, _FLOOR_DB))]
    label = None
    if (
        owner.labels
        and "logits" in pairs
        and pairs["logits"][0].shape == pairs["logits"][1].shape == (len(owner.labels),)
    ):
        label = files.read_object(programs.path / "labels.json").get(str(pairs["logits"][1].argmax()))
        if label not in (best := [owner.labels[index] for index in near_best(pairs["logits"][0])]):
            misses.append(f"its class is {label}, not {best[0]}")
    figures = [sqnr(*pair) for pair in pairs.values() if pair[0].shape == pair[1].shape]
    return AnswerAgreement(
        "different" if misses else "same",
        owner.library,
        reason="; ".join(misses) or None,
        outputs=list(pairs),
        sqnr_db=reported(min(figures)) if figures else None,
        answer=label,
    )


def _generated(programs: Programs, owner: OwnerAnswer, raw: Any) -> AnswerAgreement:
    generator, reason = Generator(programs), None
    greedy = {"do_sample": False, "num_beams": 1, "return_ids": True}
    tokens = generator.generate(raw, max_new_tokens=len(owner.steps), **greedy)
    if owner.prompt and (prompt := generator.prompts.read(raw, {}).ids) != list(owner.prompt):
        reason = f"its prompt has the tokens {prompt[:20]}, not {list(owner.prompt[:20])}"
    for number, (token, best) in enumerate(zip([*tokens, None], owner.steps, strict=False)):
        if token not in best:
            reason = reason or f"its new token {number + 1} is {token}, not {best[0]}"
        if token != best[0]:  # after a near tie, the two go on from different texts
            break
    has_tokenizer = "tokenizer_config.json" in programs.spec.files
    text = generator.prompts.tokenizer.decode(tokens) if has_tokenizer else None
    return AnswerAgreement("different" if reason else "same", owner.library, reason=reason, answer=text)
