"""How much worse a quantized model is than its float original, by the measure of its task.

Every metric reduces a call to a few numbers per sample. Resampling the samples, the same ones for both models,
gives the interval.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from msgspec import structs

from compiler.common.agreement import MASK_MAGNITUDE
from compiler.data.batches import Batch, Metric
from compiler.data.fidelity import box_overlaps, unexplained_variance
from compiler.errors import InputError
from compiler.graph.program import Outputs
from compiler.spec.quality import Quality

IGNORED = -100  # the label of a position that is not scored

_RESAMPLES = 1000
_TINY = 1e-12
_WORST_LOG_LOSS = 50.0  # what a NaN costs: enough to miss any budget, and still finite in JSON
_MAX_POSITIONS = 1024  # per sample, of pixels or other dense decisions
_MAX_VALUES = 32768  # per sample and output, kept to compare them
_MAX_FEATURES = 4096  # of those, per token
_TOP_CLASSES = 16
_LEAST_ACCURACY = 0.05  # below it, the labels are taken not to be this model's


@dataclass
class RowBatch(Batch):
    """A batch whose last rows may only be there to fill it. `rows` is None when axis 0 is not a batch."""

    rows: int | None = None


def valid_rows(tensor: torch.Tensor, batch: Batch) -> torch.Tensor:
    """`tensor` with one real sample per row; as a single row if it has no batch axis."""
    rows = getattr(batch, "rows", None)
    if rows is None or tensor.ndim == 0 or tensor.shape[0] != batch.inputs[0].shape[0]:
        return tensor[None]
    return tensor[:rows]


def _samples_of(tensor: torch.Tensor, batch: Batch) -> list[torch.Tensor]:
    """Each real sample of an output, without its padded positions."""
    rows, mask = list(valid_rows(tensor.detach(), batch)), _mask_of(tensor, batch)
    return rows if mask is None else [row[keep] for row, keep in zip(rows, mask, strict=False)]


def _mask_of(tensor: torch.Tensor, batch: Batch) -> torch.Tensor | None:
    has_tokens = tensor.ndim >= 3 and getattr(batch, "rows", None) is not None
    return next((mask for mask in reversed(batch.masks) if has_tokens and tensor.shape[:2] == mask.shape), None)


def _thinned(values: torch.Tensor, limit: int) -> torch.Tensor:
    if len(values) <= limit:
        return values
    return values[torch.randint(len(values), (limit,), generator=torch.Generator().manual_seed(0))]


def _kl_divergence(original: torch.Tensor, quantized: torch.Tensor) -> float:
    expected, actual = original.float().log_softmax(-1), quantized.float().log_softmax(-1)
    terms = torch.where(expected.isneginf(), 0.0, expected.exp() * (expected - actual))
    return max(0.0, float(terms.sum(-1).nan_to_num(_WORST_LOG_LOSS, _WORST_LOG_LOSS).mean())) if len(terms) else 0.0


def _relative_error(original: Outputs, quantized: Outputs, names: Sequence[str], batch: Batch) -> float:
    errors = []
    for name in names:
        expected, actual = (
            torch.cat([row.flatten() for row in _samples_of(outputs[name], batch)]).double()
            for outputs in (original, quantized)
        )
        finite = expected.isfinite()
        error = (expected - actual)[finite].square().sum() / (expected[finite].square().sum() + _TINY)
        errors.append(float(error.nan_to_num(_WORST_LOG_LOSS, _WORST_LOG_LOSS)))
    return float(np.mean(errors))


def _interval(
    table: np.ndarray, loss_of: Callable[[np.ndarray], float], least_half_width: float = 0.0
) -> tuple[float, float, float]:
    """The loss of `table`, which has a row per sample, and its 95% bounds.

    The bootstrap alone is too sure of itself on few samples, so its spread is scaled by Student's t.
    """
    from scipy.special import stdtrit

    count, loss = len(table), loss_of(table)
    if count < 2:
        half_width = 1 + abs(loss)
    else:
        generator = np.random.default_rng(0)
        spread = np.std([loss_of(table[generator.integers(count, size=count)]) for _ in range(_RESAMPLES)])
        half_width = max(least_half_width, float(stdtrit(count - 1, 0.975) * spread * np.sqrt(count / (count - 1))))
    return loss, loss - half_width, loss + half_width


def _unseen_rate(decisions: float) -> float:
    """The rule of three: an event that n trials never showed may still have a rate of 3/n."""
    return 3 / max(float(decisions), 1)


def _joined(summaries: Sequence[list]) -> list:
    return [sample for summary in summaries for sample in summary]


@dataclass
class Perplexity:
    """The metric for language models. `batch.labels` holds the token that each position should predict, or IGNORED."""

    name: str = "perplexity"
    output: str = "logits"

    def class_axis_of(self, output: str) -> int | None:
        return -1 if output == self.output else None

    def summarize(self, outputs: Outputs, batch: Batch) -> list[tuple[float, int]]:
        assert batch.labels is not None
        samples = []
        for logits, labels in zip(valid_rows(outputs[self.output].detach(), batch), batch.labels, strict=False):
            scored = labels != IGNORED
            if scored.any():
                losses = torch.nn.functional.cross_entropy(logits[scored].float(), labels[scored], reduction="none")
                samples.append((float(losses.nan_to_num(_WORST_LOG_LOSS, _WORST_LOG_LOSS).sum()), len(losses)))
        return samples

    def compare(self, original: Sequence[list], quantized: Sequence[list]) -> Quality:
        table = np.array([(a, b, n) for (a, n), (b, _) in zip(_joined(original), _joined(quantized), strict=True)])
        if not len(table):
            raise InputError("no evaluation text has a token to predict. Use longer texts or a longer sequence_length.")
        bounds = _interval(table, lambda rows: float((rows[:, 1] - rows[:, 0]).sum() / rows[:, 2].sum()))
        loss, low, high = (float(np.expm1(min(bound, _WORST_LOG_LOSS))) for bound in bounds)
        before, after = np.exp(np.minimum(table[:, :2].sum(0) / table[:, 2].sum(), 2 * _WORST_LOG_LOSS))
        return Quality(self.name, float(before), float(after), loss, (low, high), len(table))

    def divergence(self, original: Outputs, quantized: Outputs, batch: Batch) -> float:
        return _kl_divergence(*(torch.cat(_samples_of(side[self.output], batch)) for side in (original, quantized)))


@dataclass
class Agreement:
    """Whether the quantized model makes the float model's choices.

    A changed choice counts by how much less likely the float model finds it. So a flip between two classes that
    the float model could not tell apart, as happens on data from another domain, costs next to nothing.
    """

    outputs: tuple[str, ...] = ("logits",)
    class_axis: int = -1
    # The classes are the positions themselves, as in the start and end of an answer.
    over_positions: bool = False
    # Each logit is a yes-or-no decision of its own.
    independent: bool = False

    def class_axis_of(self, output: str) -> int | None:
        return self.class_axis if output in self.outputs else None

    def _logits(self, outputs: Outputs, batch: Batch) -> list[torch.Tensor]:
        """The logits of each sample, as [decisions, classes]."""
        per_output = []
        for name in self.outputs:
            logits = outputs[name].float()
            if self.over_positions and batch.masks:
                logits = logits.masked_fill(~batch.masks[0], -torch.inf)
            rows = _samples_of(logits.movedim(self.class_axis, -1), batch)
            if self.independent:
                rows = [torch.stack([torch.zeros_like(row), row], -1) for row in rows]
            per_output.append([_thinned(row.reshape(-1, row.shape[-1]), _MAX_POSITIONS) for row in rows])
        return [torch.cat(parts) for parts in zip(*per_output, strict=True)]

    def summarize(self, outputs: Outputs, batch: Batch) -> list[tuple[np.ndarray, np.ndarray]]:
        samples = []
        for logits in self._logits(outputs, batch):
            chances, classes = logits.softmax(-1).topk(min(_TOP_CLASSES, logits.shape[-1]))
            samples.append((chances.nan_to_num().numpy(), classes.masked_fill(chances.isnan(), -1).numpy()))
        return samples

    def compare(self, original: Sequence[list], quantized: Sequence[list]) -> Quality:
        pairs = zip(_joined(original), _joined(quantized), strict=True)
        table = np.array(
            [
                (chances[:, 0].sum(), chances[classes == chosen[:, :1]].sum(), len(chances))
                for (chances, classes), (_, chosen) in pairs
            ]
        )
        loss, low, high = _interval(
            table, lambda rows: float(1 - rows[:, 1].sum() / (rows[:, 0].sum() or 1)), _unseen_rate(table[:, 2].sum())
        )
        return Quality("weighted agreement", 1.0, 1 - loss, loss, (max(low, 0.0), min(high, 1.0)), len(table))

    def divergence(self, original: Outputs, quantized: Outputs, batch: Batch) -> float:
        return _kl_divergence(*(torch.cat(self._logits(side, batch)) for side in (original, quantized)))


@dataclass
class Accuracy:
    """Top-1 accuracy against `batch.labels`. On batches without labels it is the agreement."""

    output: str = "logits"

    def class_axis_of(self, output: str) -> int | None:
        return -1 if output == self.output else None

    def summarize(self, outputs: Outputs, batch: Batch) -> tuple[list, list[bool] | None]:
        choices = Agreement((self.output,)).summarize(outputs, batch)
        if batch.labels is None:
            return choices, None
        return choices, [
            classes[0, 0] == int(label) for (_, classes), label in zip(choices, batch.labels, strict=False)
        ]

    def compare(self, original: Sequence[tuple], quantized: Sequence[tuple]) -> Quality:
        if any(hits is None for _, hits in original):
            return Agreement().compare(*([choices for choices, _ in side] for side in (original, quantized)))
        table = np.array([_joined([hits for _, hits in side]) for side in (original, quantized)], dtype=float).T
        before, after = table.mean(0)
        if before < _LEAST_ACCURACY:
            # Such as file names that start with a serial number. Losing none of no accuracy would prove nothing.
            return self.compare(*([(choices, None) for choices, _ in side] for side in (original, quantized)))
        drops = _interval(table, lambda rows: float((rows[:, 0] - rows[:, 1]).mean()), _unseen_rate(len(table)))
        loss, low, high = (float(drop / before) for drop in drops)
        return Quality("accuracy", float(before), float(after), loss, (low, min(high, 1.0)), len(table))

    def divergence(self, original: Outputs, quantized: Outputs, batch: Batch) -> float:
        return Agreement((self.output,)).divergence(original, quantized, batch)


@dataclass
class Cosine:
    """The metric for embeddings and features: each output's mean cosine with float.

    Integer outputs must be equal.

    The product is divided by the mean of the two squared lengths, so that a change of length counts too.
    """

    own: tuple[str, ...] = ()  # the task's own output, if it has one

    def class_axis_of(self, output: str) -> None:
        return None

    def summarize(self, outputs: Outputs, batch: Batch) -> dict[str, list[np.ndarray]]:
        return {
            name: [_as_array(_thinned(row.flatten(), _MAX_VALUES)) for row in _samples_of(outputs[name], batch)]
            for name in dict.fromkeys((*self.own, *outputs))
        }

    def compare(self, original: Sequence[dict], quantized: Sequence[dict]) -> Quality:
        parts = []
        for name in original[0]:
            sides = (_joined([summary[name] for summary in side]) for side in (original, quantized))
            table = np.array([_similarity(*pair) for pair in zip(*sides, strict=True)])
            loss, low, high = _interval(table, lambda rows: max(0.0, float(1 - rows.mean())))
            output = None if name in self.own else name
            parts.append(Quality("cosine", 1.0, 1 - loss, loss, (max(low, 0.0), high), len(table), output=output))
        return _worst(parts)

    def divergence(self, original: Outputs, quantized: Outputs, batch: Batch) -> float:
        return _relative_error(original, quantized, self.own or list(original), batch)


def _worst(parts: Sequence[Quality]) -> Quality:
    worst = max(parts, key=lambda part: part.loss)
    return structs.replace(worst, outputs=tuple(parts)) if len(parts) > 1 else worst


def _as_array(values: torch.Tensor) -> np.ndarray:
    return (values.float() if values.is_floating_point() else values).numpy().copy()


def _similarity(expected: np.ndarray, actual: np.ndarray) -> float:
    if np.array_equal(expected, actual, equal_nan=expected.dtype.kind == "f"):
        return 1.0
    if expected.dtype.kind != "f":
        return float(np.mean(expected == actual))
    finite = np.isfinite(expected)
    a, b = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    if not np.isfinite(b).all():
        return 0.0
    return float(2 * a @ b / (a @ a + b @ b + _TINY))


@dataclass
class Correlation:
    """Pearson's correlation of a head with one logit: with the labels if there are any, else with float."""

    output: str = "logits"

    def class_axis_of(self, output: str) -> None:
        return None

    def summarize(self, outputs: Outputs, batch: Batch) -> list[tuple[float, float]]:
        scores = valid_rows(outputs[self.output].detach(), batch).flatten().tolist()
        labels = [np.nan] * len(scores) if batch.labels is None else batch.labels.tolist()
        return list(zip(scores, labels, strict=False))

    def compare(self, original: Sequence[list], quantized: Sequence[list]) -> Quality:
        (before, labels), (after, _) = np.array(_joined(original)).T, np.array(_joined(quantized)).T
        table = np.stack([before if np.isnan(labels).any() else labels, before, after], 1)
        float_value, value = _pearson(table[:, 0], before), _pearson(table[:, 0], after)
        scale = max(abs(float_value), 0.1)  # a float model that does not fit the labels has nothing to lose

        def loss_of(rows: np.ndarray) -> float:
            return (_pearson(rows[:, 0], rows[:, 1]) - _pearson(rows[:, 0], rows[:, 2])) / scale

        # Any two or three points lie close to a line.
        loss, low, high = _interval(table, loss_of, least_half_width=1.0 if len(table) <= 3 else 0.0)
        return Quality("correlation", float_value, value, loss, (low, high), len(table))

    def divergence(self, original: Outputs, quantized: Outputs, batch: Batch) -> float:
        return _relative_error(original, quantized, [self.output], batch)


def _pearson(a: np.ndarray, b: np.ndarray) -> float:
    if np.array_equal(a, b):
        return 1.0
    if not np.isfinite(b).all():
        return 0.0
    a, b = a - a.mean(), b - b.mean()
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + _TINY))


@dataclass
class EveryOutput:
    """A metric for all outputs: `task` where they are choices between classes, and else the distance from float."""

    task: Metric | None = None
    least_observations: int = 0  # see `unexplained_variance`

    def class_axis_of(self, output: str) -> int | None:
        return self.task.class_axis_of(output) if self.task else None

    def _others(self, outputs: Outputs) -> list[str]:
        return [name for name, tensor in outputs.items() if self.class_axis_of(name) is None and tensor.numel()]

    def summarize(self, outputs: Outputs, batch: Batch) -> tuple[Any, dict[str, list[np.ndarray]]]:
        others = {name: _observations(outputs[name], batch) for name in self._others(outputs)}
        return self.task and self.task.summarize(outputs, batch), others

    def compare(self, original: Sequence[tuple], quantized: Sequence[tuple]) -> Quality:
        sides = original, quantized
        parts = [self.task.compare(*([own for own, _ in side] for side in sides))] if self.task else []
        for name in original[0][1]:
            expected, actual = (_joined([others[name] for _, others in side]) for side in sides)
            parts += _against_float(name, expected, actual, self.least_observations)
        return _worst(parts)

    def divergence(self, original: Outputs, quantized: Outputs, batch: Batch) -> float:
        others = self._others(original)
        own = self.task.divergence(original, quantized, batch) if self.task else 0.0
        return max(own, _relative_error(original, quantized, others, batch)) if others else own


def _observations(output: torch.Tensor, batch: Batch) -> list[np.ndarray]:
    """Each sample's values along a first axis: one entry for each valid token, or else a single entry.

    Long axes are thinned, alike in each call.
    """
    has_tokens, samples = _mask_of(output, batch) is not None, []
    for sample in _samples_of(output, batch):
        sample = sample if has_tokens else torch.atleast_1d(sample)[None]
        while sample.shape[1:].numel() > (_MAX_FEATURES if has_tokens else _MAX_VALUES):
            axis = 1 + int(np.argmax(sample.shape[1:]))
            sample = _thinned(sample.movedim(axis, 0), sample.shape[axis] // 2).movedim(0, axis)
        samples.append(_as_array(_thinned(sample, _MAX_VALUES // sample.shape[1:].numel())))
    return [sample for sample in samples if len(sample)]


def _against_float(name: str, expected: list[np.ndarray], actual: list[np.ndarray], least: int) -> list[Quality]:
    """Each loss is half a squared relative error, as one less a cosine is, so that one budget suits them all."""

    def judged(metric: str, table: np.ndarray, value: Callable[[float], float]) -> Quality:
        """Each row has a count, and sums of losses over that many."""
        table = np.nan_to_num(table, nan=np.inf).clip(max=_WORST_LOG_LOSS * np.maximum(table[:, :1], 1))
        loss, low, high = _interval(table, lambda rows: float(rows[:, 1:].sum(0).max() / max(rows[:, 0].sum(), 1)))
        return Quality(metric, 1.0, value(loss), loss, (max(low, 0.0), high), len(table), output=name)

    if not expected:
        return []
    if expected[0].dtype.kind != "f":
        changes = [(want.size, (want != got).sum()) for want, got in zip(expected, actual, strict=True)]
        return [judged("equal values", np.array(changes, float), lambda loss: 1 - loss)]
    real = [np.abs(want) < MASK_MAGNITUDE for want in expected]
    expected, actual = ([np.where(*pair, 0) for pair in zip(real, side, strict=True)] for side in (expected, actual))
    with np.errstate(invalid="ignore", over="ignore"):
        table = unexplained_variance(expected, actual, least)
        table[:, 1:] /= 2
        parts = [judged("explained variance", table, lambda loss: 1 - 2 * loss)]
        if name.endswith("boxes") and expected[0].shape[-1] == 4 and (overlaps := box_overlaps(expected, actual)):
            table = np.array([(len(each), np.square(1 - each).sum() / 2) for each in overlaps])
            parts.append(judged("box overlap", table, lambda loss: float(np.concatenate(overlaps).mean())))
    return parts
