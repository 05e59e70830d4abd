"""The geometry of the page's charts, in SVG units. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from compiler import files
from compiler.spec.quantization import QuantizationReport
from pipelines.results.summary import NOT_FINITE, Summary

WIDTH, HEIGHT = 420, 220
LEFT, RIGHT, TOP, BOTTOM = 64, 408, 14, 184
_LINE_HEIGHT = 13
_CHARACTER_WIDTH = 6.5


@dataclass
class Mark:
    x: float
    y: float
    text: str
    tip: str = ""
    kind: str = ""
    label_y: float = 0
    # The ends of an error bar, or a bar's width.
    span: tuple[float, float] = (0, 0)


@dataclass
class Chart:
    marks: list[Mark]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    x_title: str


def size_against_loss(recipes: Sequence[Summary]) -> Chart | None:
    """One point for each recipe whose quality was measured, beside the float model."""
    points = [(summary, _losses(summary)) for summary in recipes if summary.bytes and _losses(summary)]
    if not any(summary.quality for summary, _ in points):
        return None
    largest = max(summary.bytes or 0 for summary, _ in points)
    unit = 1024 ** min(3, int(math.log(largest, 1024)))
    sizes = [tick * unit for tick in _ticks(0, largest / unit)]
    losses = _ticks(min(0, *(min(ends) for _, ends in points)), max(0.001, *(max(ends) for _, ends in points)))

    marks: list[Mark] = []
    for summary, (loss, low, high) in sorted(points, key=lambda point: point[1][0]):
        size, recipe = summary.bytes or 0, summary.entry.quantize
        x, y = _scale(size, sizes, LEFT, RIGHT), _scale(loss, losses, BOTTOM, TOP)
        label_y = y - 6
        for other in marks:
            is_beside = abs(other.x - x) < _CHARACTER_WIDTH * max(len(recipe), len(other.text)) + 12
            if is_beside and abs(other.label_y - label_y) < _LINE_HEIGHT:
                label_y = other.label_y - _LINE_HEIGHT
        span = (_scale(low, losses, BOTTOM, TOP), _scale(high, losses, BOTTOM, TOP))
        tip = f"{recipe}: {files.readable_size(size)}, {summary.judgement or 'float'}"
        marks.append(Mark(x, y, recipe, tip, summary.verdict or "", max(label_y, 10), span))
    return Chart(
        marks,
        [(_scale(size, sizes, LEFT, RIGHT), f"{size / unit:g}") for size in sizes],
        [(_scale(loss, losses, BOTTOM, TOP), f"{loss * 100:g}%") for loss in losses],
        f"program size in {files.readable_size(unit).split()[1]}",
    )


def error_by_layer(report: QuantizationReport) -> Chart | None:
    """One bar for each layer: its noise as a share of its signal, so that the worst layers stand out."""
    layers = [(layer, layer.sqnr_db) for layer in report.layers if layer.sqnr_db is not None]
    if not layers:
        return None
    raised = {layer.name for layer in report.raised}
    errors = [10 ** (-max(sqnr_db, -40) / 20) for _, sqnr_db in layers]
    ticks = _ticks(0, max(*errors, 1e-6))
    step = (RIGHT - LEFT) / len(layers)
    marks = [
        Mark(
            x=round(LEFT + position * step, 1),
            y=_scale(error, ticks, BOTTOM, TOP),
            text=layer.name,
            tip=f"{layer.name}: {sqnr_db:.1f} dB, {layer.precision}",
            kind="raised" if layer.name in raised else "",
            span=(0, round(min(step * 0.8, 24), 2)),
        )
        for position, ((layer, sqnr_db), error) in enumerate(zip(layers, errors, strict=True))
    ]
    y_ticks = [(_scale(tick, ticks, BOTTOM, TOP), f"{tick * 100:g}%") for tick in ticks]
    return Chart(marks, [], y_ticks, "layers, first to last" + ("; raised ones in amber" if raised else ""))


def _losses(summary: Summary) -> tuple[float, ...]:
    """The loss and the ends of its interval; empty when it is unknown."""
    if summary.entry.quantize == "none":
        return 0.0, 0.0, 0.0
    losses = (summary.quality.loss, *summary.quality.interval) if summary.quality else ()
    return losses if all(abs(loss) < NOT_FINITE for loss in losses) else ()


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers that cover the range."""
    rough = (high - low) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * 0.999)
    return [round(index * step, 12) for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _scale(value: float, ticks: Sequence[float], start: float, end: float) -> float:
    return round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)
