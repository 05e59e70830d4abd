"""A `Subject` from a module and its example arguments. This module does not import transformers."""

import inspect
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from compiler.data import jitter, metrics
from compiler.data import tensors as tensor_data
from compiler.data.batches import Data, Metric
from compiler.data.sampling import MAX_EVALUATION_SAMPLES, Given, choose_samples
from compiler.errors import InputError, UnsupportedError
from compiler.frontend import extents, shapes
from compiler.frontend.dynamic_axes import with_dynamic_axes
from compiler.frontend.experts import use_static_experts
from compiler.frontend.modules.state import carrying, with_carried_state
from compiler.frontend.noise import Draws, with_noise_inputs
from compiler.frontend.prequantized.quantizers import freeze_observers, is_fake_quantize
from compiler.frontend.replica import eval_replica
from compiler.frontend.shapes import BATCH, SEQUENCE, Shape
from compiler.frontend.signature import Call, flat_outputs
from compiler.frontend.subject import Subject
from compiler.graph.program import Inputs, Outputs, Program
from compiler.graph.size_guards import resized
from compiler.graph.substitutes import GradientWatch
from compiler.spec.model_facts import ModelFacts
from compiler.spec.readers import Sizes
from compiler.spec.targets import TARGETS
from compiler.spec.variant import Shapes, Variant

logger = logging.getLogger("compiler")

_SYNTHETIC_SAMPLES = 8
# These describe how to load or feed a checkpoint, and mean nothing for a ready module.
_CHECKPOINT_KEYS = ("task", "config", "image_size", "audio_seconds", "kv_cache", "columns", "allow_missing_weights")


class FlatModule(torch.nn.Module):
    """The user's model, taking tensors by position and returning them by name."""

    def __init__(self, model: torch.nn.Module, call: Call, keep: Sequence[str] | None) -> None:
        super().__init__()
        self.model, self.call, self.keep = model, call, keep
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> Outputs:
        # A model may write into its arguments. That must change neither the samples nor the program's inputs.
        args, kwargs = self.call.arguments([tensor.clone() for tensor in tensors])
        return flat_outputs(self.model(*args, **kwargs), self.call.names, self.keep)


def subject_from_module(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    variant: Variant,
    calibration: Iterable[Any] | None = None,
) -> Subject:
    """The subject for a PyTorch module and its example.

    `calibration` yields argument tuples, and is read only if the recipe asks for data.
    """
    _refuse_checkpoint_keys(variant)
    args, kwargs = _as_arguments(args), dict(kwargs or {})
    exported = model if isinstance(model, torch.export.ExportedProgram) else None
    if exported is not None:
        if not args and not kwargs and exported.example_inputs:
            args, kwargs = exported.example_inputs
        model = exported.module(check_guards=False)
    replica = eval_replica(_plain_module(model))
    use_static_experts(replica)
    freeze_observers({path: module for path, module in replica.named_modules() if is_fake_quantize(module)})
    if _caches_by_default(replica, args):
        kwargs = {"use_cache": False, **kwargs}
    call = Call(replica, args, kwargs)
    asked, declared = variant.shapes, dict[str, range]()
    if exported is not None and asked.dynamic_axes is None:
        asked, declared = _with_own_symbols(exported, call, variant)
    with GradientWatch(), Draws() as draws:
        module = with_carried_state(FlatModule(replica, call, asked.outputs), call.names, call.example)
    if asked.outputs is not None:
        with torch.no_grad():
            module(*call.example)  # names a wrong output now, and not from inside a trace

    sizes = _requested_sizes(asked, call)
    family = replace(_family(module, call, sizes), size_bound=asked.size_bound)
    programs, calibration_program, buckets = shapes.programs_of(*with_dynamic_axes(family, sizes, asked, declared))
    data = cache(partial(_data, calibration_program, call, variant, calibration))
    subject = carrying(Subject(programs, calibration_program, data, facts=ModelFacts(buckets=buckets)))
    return with_noise_inputs(subject) if draws.seen else subject


def _with_own_symbols(
    exported: torch.export.ExportedProgram, call: Call, variant: Variant
) -> tuple[Shapes, dict[str, range]]:
    """An exported program's symbolic sizes count as `dynamic_axes`, but for those that another key sets."""
    asked, (axes, ranges) = (
        variant.shapes,
        extents.declared_axes(exported, dict(zip(call.names, call.example, strict=True))),
    )
    set_axes = [axis for axis, given in enumerate((asked.batch_size, asked.sequence_length)) if given is not None]
    taken = {label for own in axes.values() for axis, label in own.items() if axis in set_axes}
    axes = {name: {axis: label for axis, label in own.items() if label not in taken} for name, own in axes.items()}
    axes = {name: own for name, own in axes.items() if own}
    if axes and not TARGETS[variant.target.name].symbolic_sizes:
        raise UnsupportedError(
            f"the exported program has symbolic sizes in {', '.join(axes)}, and only StableHLO has those.\n"
            "Set `dynamic_axes: {}` to keep the sizes of the example, or give `batch_size` or `sequence_length`."
        )
    return replace(asked, dynamic_axes=axes), ranges


def _refuse_checkpoint_keys(variant: Variant) -> None:
    if given := [key for key in _CHECKPOINT_KEYS if key in variant.given()]:
        raise InputError(
            f"{', '.join(given)}: only for transformers checkpoints, not for a module with example arguments. "
            "Remove it, or save the model with save_pretrained and list its folder as `id`."
        )


def _as_arguments(args: Any) -> tuple[Any, ...]:
    if args is None or isinstance(args, torch.Tensor):
        return () if args is None else (args,)
    if not isinstance(args, tuple | list):
        raise InputError(f"the example arguments must be a tuple, not a {type(args).__name__}. Keywords go in kwargs.")
    return tuple(args)


def _plain_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.jit.ScriptModule):
        raise UnsupportedError(
            "torch.export cannot capture a TorchScript module. Pass the module that it was made from."
        )
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"the model must be an nn.Module or an ExportedProgram, not a {type(model).__name__}")
    if lazy := [
        name for name, x in (*model.named_parameters(), *model.named_buffers()) if torch.nn.parameter.is_lazy(x)
    ]:
        raise InputError(
            f"{lazy[0]} has no values yet, since its layer is lazy. Call the model once, or load its weights."
        )
    return getattr(model, "_orig_mod", model)  # what torch.compile wraps


def _caches_by_default(model: torch.nn.Module, args: Sequence[Any]) -> bool:
    """Whether this is a transformers model that would build a cache, which the program does not return."""
    if getattr(getattr(model, "config", None), "use_cache", None) is not True:
        return False
    return "use_cache" in list(inspect.signature(model.forward).parameters)[len(args) :]


def _requested_sizes(asked: Shapes, call: Call) -> dict[str, Sizes]:
    """The sizes that the user set. Without them a module keeps the shapes of its example."""
    given = {BATCH: asked.batch_size, SEQUENCE: asked.sequence_length}
    sizes = {symbol: wanted for symbol, wanted in given.items() if wanted is not None}
    # A matrix of floats is a batch of waveforms only if nothing else is a sequence, and its length is to vary.
    has_waveform = sizes.get(SEQUENCE) == "dynamic" and any(x.ndim == 2 for x in call.example)
    if SEQUENCE in sizes and not (has_waveform or any(map(_is_sequence, call.example))):
        # Not an error, because a list's `defaults` reach models of every kind.
        logger.warning("sequence_length has no effect: no argument is [batch, tokens] or [batch, steps, features]")
        del sizes[SEQUENCE]
    return sizes


def _is_sequence(x: torch.Tensor) -> bool:
    return x.ndim == 3 or (x.ndim == 2 and not x.is_floating_point())


def _family(module: torch.nn.Module, call: Call, sizes: Mapping[str, Sizes]) -> shapes.Family:
    """The batch is axis 0 and the sequence axis 1, of every input that agrees there with the first that has one."""
    axes: dict[str, dict[int, str]] = {}
    usual = {}
    for axis, symbol in enumerate((BATCH, SEQUENCE)):
        if symbol not in sizes:
            continue
        lengths = {name: x.shape[axis] for name, x in zip(call.names, call.example, strict=True) if x.ndim > axis}
        if not any(lengths.values()):
            raise InputError(f"a {symbol} size was given, but no example argument has an axis {axis} to apply it to")
        usual[symbol] = next(filter(None, lengths.values()))
        for name in (name for name, length in lengths.items() if length == usual[symbol]):
            axes.setdefault(name, {})[axis] = symbol

    if sizes.get(SEQUENCE) == "dynamic":
        pairs = zip(call.names, call.example, strict=True)
        if fixed := [name for name, x in pairs if _is_sequence(x) and 1 not in axes.get(name, {})]:
            logger.warning("%s has another length, and keeps it unless `dynamic_axes` names it", ", ".join(fixed))

    def example(shape: Shape) -> Inputs:
        return resized(call.names, call.example, axes, shape)

    def accepts(length: int) -> bool:
        return jitter.non_finite_outputs(module, example(usual | {SEQUENCE: length})) is not None

    def sample(shape: Shape, index: int) -> Inputs | None:
        return jitter.accepted_variation(module, call.names, example(shape), index)

    found, largest = {}, {BATCH: max(extents.MAX_DYNAMIC_BATCH, usual.get(BATCH, 0))}
    if sizes.get(SEQUENCE) == "dynamic":
        first = next(x for x in call.example if x.ndim > 1 and x.shape[1])
        guess = extents.LONGEST_SEQUENCE if _is_sequence(first) else extents.longest_guess(first, 1)
        valid = extents.accepted_sizes(SEQUENCE, accepts, usual[SEQUENCE], guess)
        largest[SEQUENCE] = valid[-1]
        if (valid.start, valid.step) != (1, 1) or not _is_sequence(first):
            found[SEQUENCE] = extents.Extent.around(valid, usual[SEQUENCE], valid[-1])
    return shapes.Family(module, call.names, axes, example, sample, largest.__getitem__, usual, extents=found)


def _data(calibration_program: Program, call: Call, variant: Variant, calibration: Iterable[Any] | None) -> Data:
    tensors = tensor_data.TensorSamples(calibration_program)

    def from_file(path: Path | None) -> Given | None:
        if path is not None and path.suffix.lower() != ".npz":
            raise InputError(
                f"{path}: a module has no tokenizer or processor, so its samples must be an .npz file "
                f"with the arrays {', '.join(call.names)}"
            )
        return None if path is None else tensors.read(path)

    if calibration is None:
        given = from_file(variant.data.calibration)
    else:
        calls = itertools.islice(calibration, MAX_EVALUATION_SAMPLES)
        given = Given([sample for item in calls for sample in tensors.from_call(call.tensors_of(item), "calibration")])
        if not given.samples:
            raise InputError("calibration is empty. Give at least one tuple of arguments; an iterator works only once.")
    chosen = choose_samples(given, from_file(variant.data.evaluation), tensor_data.tensor_key)

    def synthetic(first_seed: int) -> list:
        seeds = range(first_seed, first_seed + _SYNTHETIC_SAMPLES)
        made = (
            jitter.accepted_variation(calibration_program.module, call.names, calibration_program.example, seed)
            for seed in seeds
        )
        return [(calibration_program.example if inputs is None else inputs, None) for inputs in made]

    return Data(
        calibration=tensors.batches(chosen[0] or synthetic(100)),
        evaluation=tensors.batches(chosen[1] or synthetic(200)),
        metric=metrics.EveryOutput(
            _metric(calibration_program, [labels for _, labels in chosen[1] if labels is not None])
        ),
        calibration_source="user" if chosen[0] else "synthetic",
        evaluation_source="user" if chosen[1] else "synthetic",
        files=chosen[2],
        example=tensors.batches([(calibration_program.example, None)]),
    )


def _metric(calibration_program: Program, labels: list[torch.Tensor]) -> Metric | None:
    if not labels:
        return None
    with torch.no_grad():
        name, first = next(iter(calibration_program.module(*calibration_program.example).items()))
    if first.numel() == labels[0].numel() or first.shape[-1] == 1:
        return metrics.Correlation(name)
    classes = torch.cat(labels)
    if first.ndim > 2 or classes.is_floating_point() or classes.min() < 0 or classes.max() >= first.shape[-1]:
        raise InputError(
            f"the labels must be class indices into the first output, {name}, whose shape is {list(first.shape)}"
        )
    return metrics.Accuracy(name)
