"""Faults put into the lowering of real models, to count how many of them verification lets through.

    python -m benchmarks.faults [MODEL ...] [--recipes R ...] [--targets T ...] [--every N] [--images FOLDER]

Each fault makes one rule wrong, in one layer unless it says otherwise. The sound program is verified first. With
`--every N`, each recipe and target gets every Nth fault, starting one further than the one before.
"""

import argparse
import itertools
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.subjects import downloaded
from compiler import conversion
from compiler.errors import VerificationError
from compiler.frontend.subject import Subject
from compiler.graph.torch_internals import aten, quantized
from compiler.loading import load_subject
from compiler.lowering.integer import fixed as real
from compiler.lowering.integer import matmul, walker
from compiler.lowering.integer.shapes import moved
from compiler.lowering.registry import INTEGER_RULES, RULES
from compiler.primitives.builder import Builder
from compiler.primitives.primitive import P
from compiler.quantize.rotation.rewriting import rotated
from compiler.spec.recipes import RECIPES, Recipe
from compiler.spec.targets import TARGETS
from compiler.spec.variant import Variant
from compiler.targets.programs import write_programs
from compiler.verify import programs
from compiler.verify.integer_rules import check_rules

# Takes the right rule, the builder and the rule's arguments.
Spoiler = Callable[..., Any]
Fault = Callable[[], AbstractContextManager[Any]]

_PRODUCTS = (aten.linear.default, aten.conv2d.default)
_QUANTIZE = (quantized.quantize_per_tensor.default, quantized.quantize_per_token.default)
_ATTENTION = aten.scaled_dot_product_attention.default


@dataclass(frozen=True)
class Places:
    """The modules that get the faults. A model without attention has no norm or GELU either."""

    layer: str
    attention: str | None = None
    gelu: str = ""
    norm: str = ""


def bert_places(index: int, prefix: str = "") -> Places:
    block = f"{prefix}encoder.layer.{index}"
    modules = ("output.dense", "attention.self", "intermediate.intermediate_act_fn")
    return Places(*(f"{block}.{module}" for module in modules), f"{prefix}embeddings.LayerNorm")


_BLOCK = "distilbert.transformer.layer.3"
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", {"sequence_length": (16,)}, bert_places(3)),
    "sst2": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        {"sequence_length": (16,)},
        Places(
            f"{_BLOCK}.ffn.lin2", f"{_BLOCK}.attention", f"{_BLOCK}.ffn.activation", "distilbert.embeddings.LayerNorm"
        ),
    ),
    "resnet": (
        "microsoft/resnet-50",
        {"image_size": (64, 64)},
        Places("resnet.encoder.stages.2.layers.2.layer.1.convolution"),
    ),
}


@contextmanager
def _spoiled(module: str, ops: tuple[Any, ...], spoil: Spoiler, is_integer: bool = False) -> Iterator[None]:
    hits = []

    def wrong(right: Callable[..., Any]) -> Callable[..., Any]:
        def lower(b: Builder, *args: Any, **kwargs: Any) -> Any:
            if not b.origin.module.endswith(module):
                return right(b, *args, **kwargs)
            hits.append(b.origin)
            return spoil(lambda *changed, **more: right(b, *changed, **kwargs | more), b, *args)

        return lower

    with ExitStack() as stack:
        for op in ops:
            if isinstance(op, tuple):  # a module, and the name of a function in it
                stack.enter_context(mock.patch.object(*op, wrong(getattr(*op))))
            elif is_integer:
                rule = wrong(INTEGER_RULES[op.overloadpacket])
                stack.enter_context(mock.patch.dict(INTEGER_RULES, {op.overloadpacket: rule}))
            else:
                stack.enter_context(mock.patch.dict(RULES, {op: replace(RULES[op], lower=wrong(RULES[op].lower))}))
        yield
    if not hits:
        raise RuntimeError(f"the fault was never put in: {module} has none of {ops}")


def _without_a_channel(b: Builder) -> torch.Tensor:
    """A factor for the current layer's result."""
    axis = 1 if b.op is aten.conv2d.default else len(b.out.shape) - 1
    return (torch.arange(b.out.shape[axis]) != 5).float().reshape(-1, *[1] * (len(b.out.shape) - 1 - axis))


def _swapped_heads(b: Builder, x: Any) -> Any:
    return b.take(x, b.const(torch.tensor([1, 0, *range(2, x.shape[1])], dtype=torch.int32)), 1)


def _truncated_cast(right: Any, b: Builder, x: Any, *rest: Any) -> Any:
    """Half a step towards zero, on average, before the rounding."""
    return right(x * (1 - 0.36 * torch.finfo(b.out.dtype).eps) if b.out.dtype.itemsize == 2 else x, *rest)


def float_faults(at: Places, recipe: Recipe) -> dict[str, tuple[str, tuple[Any, ...], Spoiler]]:
    faults: dict[str, tuple[str, tuple[Any, ...], Spoiler]] = {
        "dropped bias": (at.layer, _PRODUCTS, lambda right, b, x, w, bias, *rest: right(x, w, None, *rest)),
        "scale 5% off": (at.layer, _PRODUCTS, lambda right, b, *args: right(*args) * 1.05),
        "zeroed channel": (at.layer, _PRODUCTS, lambda right, b, *args: right(*args) * b.const(_without_a_channel(b))),
    }
    if recipe.activations and recipe.activations.is_cast:
        faults["truncation"] = at.layer, (aten._to_copy.default,), _truncated_cast
    elif recipe.activations:
        faults["zero point off by one"] = at.layer, _QUANTIZE, lambda right, b, x, s, z, *r: right(x, s, z + 1, *r)
        faults["truncation"] = at.layer, _QUANTIZE, lambda right, b, x, s, *r: right(x - s * 0.5, s, *r)
    if at.attention is None:
        return faults
    return faults | {
        "GELU by tanh": (at.gelu, (aten.gelu.default,), lambda right, b, x: right(x, approximate="tanh")),
        "GELU by sigmoid": (at.gelu, (aten.gelu.default,), lambda right, b, x: x * b.unary(P.SIGMOID, x * 1.702)),
        "epsilon 1e-5": (at.norm, (aten.layer_norm.default,), lambda right, b, *args: right(*args[:4], 1e-5)),
        "swapped heads": (at.attention, (_ATTENTION,), lambda right, b, *args: _swapped_heads(b, right(*args))),
        "ignored mask": (at.attention, (_ATTENTION,), lambda right, b, *args: right(*args[:3], None, *args[4:])),
    }


def integer_faults(at: Places) -> dict[str, tuple[str, tuple[Any, ...], Spoiler]]:
    def shifted_zero(right: Any, b: Any, *args: Any) -> Any:
        return [replace(part, zero=part.zero + 1) for part in right(*args)]

    def truncated(right: Any, b: Any, x: Any, scale: Any, zero: int, dtype: torch.dtype, *rest: Any) -> Any:
        lower = real.add(b, x, -real.number(scale).float() / 2) if dtype == torch.int8 else x
        return right(lower, scale, zero, dtype, *rest)

    def other_curve(curve: Callable[[torch.Tensor], torch.Tensor]) -> Spoiler:
        return lambda right, b, x, _: right(x, curve)

    gelu, table = torch.nn.functional.gelu, ((walker, "tabulated"),)
    faults: dict[str, tuple[str, tuple[Any, ...], Spoiler]] = {
        "dropped bias": (at.layer, _PRODUCTS, lambda right, b, x, w, bias, *rest: right(x, w, None, *rest)),
        "scale 5% off": (at.layer, _PRODUCTS, lambda right, b, *args: real.times(b, right(*args), 1.05)),
        "zeroed channel": (
            at.layer,
            _PRODUCTS,
            lambda right, b, *a: real.multiply(b, right(*a), _without_a_channel(b)),
        ),
        "zero point off by one": (at.layer, ((matmul, "layer_input"),), shifted_zero),
        "truncation": (at.layer, ((real, "rescaled"),), truncated),
    }
    if at.attention is None:
        return faults
    return faults | {
        "GELU by tanh": (at.gelu, table, other_curve(lambda x: gelu(x, approximate="tanh"))),
        "GELU by sigmoid": (at.gelu, table, other_curve(lambda x: x * (1.702 * x).sigmoid())),
        "epsilon 1e-5": (at.norm, (aten.layer_norm.default,), lambda right, b, *args: right(*args[:4], 1e-5)),
        "swapped heads": (
            at.attention,
            (_ATTENTION,),
            lambda right, b, *args: moved(b, right(*args), lambda values: _swapped_heads(b, values)),
        ),
        "ignored mask": (at.attention, (_ATTENTION,), lambda right, b, *args: right(*args[:3], None, *args[4:])),
    }


class Trials:
    """One model in one recipe. `outcome` is the error that verification gives, or None."""

    def __init__(self, subject: Subject, variant: Variant, places: Places, explains: bool = False) -> None:
        self.explains = explains
        self.variant, self.recipe = variant, RECIPES[variant.recipe.name]
        self.plan = conversion.quantize(subject, variant)
        self.exported = conversion.export(subject, self.plan)
        self.faults = integer_faults(places) if self.recipe.integer_only else float_faults(places, self.recipe)
        self.captured = None
        if self.plan and self.plan.integer:
            self.captured = rotated(conversion.capture_program(subject.calibration_program), self.plan.rotations)

    def outcome(self, target: str, fault: str | None) -> str | None:
        try:
            with ExitStack() as stack:
                if fault is not None:
                    stack.enter_context(_spoiled(*self.faults[fault], self.recipe.integer_only))
                if fault is None or self.captured is None or self.plan is None:
                    self._verify(self.variant.but(target=target))
                else:  # the program would equal its simulation, which has the same fault
                    check_rules(self.captured, self.plan, self.exported.samples["main"])
        except VerificationError as error:
            return str(error)
        return None

    def _verify(self, variant: Variant) -> None:
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            # Finding the place of a fault is not what is measured, and takes longer than the rest.
            stack.enter_context(mock.patch.object(programs, "locate", return_value=""))
            if not self.explains:
                stack.enter_context(mock.patch.object(programs._Verifier, "explain", return_value=""))
            lowered = write_programs(self.exported.graphs, variant, Path(scratch))
            self.verified = programs.verify(self.exported, lowered, Path(scratch), variant, Path(scratch) / "mismatch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--recipes", nargs="+", default=list(RECIPES))
    parser.add_argument("--targets", nargs="+", default=["tosa", "stablehlo"])
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--images", type=Path, help="ResNet's calibration; without it the pictures are synthetic")
    given, starts, outcomes = parser.parse_args(), itertools.count(), list[bool]()
    logging.disable(logging.WARNING)
    for name, recipe in itertools.product(given.models, given.recipes):
        model_id, shapes, places = MODELS[name]
        data = {"calibration": given.images} if "image_size" in shapes else {}
        variant = Variant.of(id=model_id, quantize=recipe, max_loss=None, **shapes, **data)
        subject = load_subject(downloaded(model_id), variant)
        trials = Trials(subject, variant, places)
        for target in (each for each in given.targets if TARGETS[each].integer_only or not trials.recipe.integer_only):
            for fault in [None, *list(trials.faults)[next(starts) % given.every :: given.every]]:
                began, error = time.process_time(), trials.outcome(target, fault)
                verdict = ("caught" if error else "SURVIVED") if fault else ("FAILED" if error else "verified")
                detail = " ".join(error.split()) if error else "" if fault else str(trials.verified)
                seconds = f"{time.process_time() - began:.1f} s"
                print(name, recipe, target, fault or "sound", verdict, seconds, detail, sep=" | ", flush=True)
                outcomes += [error is not None] if fault else []
    print(f"{sum(outcomes)} of {len(outcomes)} faults fail verification")


if __name__ == "__main__":
    main()
