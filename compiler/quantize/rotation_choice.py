"""Which rotations pay."""

import statistics
from collections.abc import Mapping

import torch

from compiler.formats.base import format_of
from compiler.formats.matrices import quantize_matrix, restored
from compiler.graph.layers import Site
from compiler.graph.weights import loaded
from compiler.lowering.plan import Rotated
from compiler.quantize.fitting import Fit
from compiler.quantize.rotation.orthogonal import run_time_rotation
from compiler.quantize.rotation.places import Places, Stream
from compiler.quantize.rotation.rewriting import folded
from compiler.quantize.smoothing import sharing_inputs
from compiler.spec.recipes import Scheme

# A stream is entered by one or two embeddings and left once. Each more crossing must be worth this many layers.
_USUAL_CROSSINGS, _READERS_FOR_A_CROSSING = 3, 16
_LEAST_RUN_TIME_SIZE = 16
# A rotation at run time must cut a weight's error by this factor, or save this many times a usual input's loss.
_WEIGHT_GAIN, _INPUT_GAIN = 1.3, 2.0
_ROWS_SAMPLED = 64


def for_weights(places: Places, scheme: Scheme, has_cache: bool) -> dict[str, Rotated]:
    """The rotations that lower the weights' error.

    Only four bits with one scale for a whole row gain from these. Groups and smoothing do as well without.

    A KV cache holds the model's own values, so with one the heads are left as they are.
    """
    if not format_of(scheme).is_coarse or scheme.group is not None:
        return {}
    chosen = folded(list(filter(_is_closed, places.streams())), [] if has_cache else list(places.heads()))
    for sites in _open_inputs(places, chosen):
        errors = torch.tensor([_weight_errors(site, scheme) for site in sites]).sum(0)
        if errors[0] > _WEIGHT_GAIN * errors[1]:
            chosen |= _at_run_time(sites, chosen)
    return chosen


def for_inputs(places: Places, fits: Mapping[str, Fit], chosen: Mapping[str, Rotated]) -> dict[str, Rotated]:
    """More rotations at run time, for static inputs whose outliers move from channel to channel."""
    costs = [fit.activation_cost for fit in fits.values() if fit.activation_cost]
    more: dict[str, Rotated] = {}
    for sites in _open_inputs(places, chosen) if costs else ():
        if all(site.key in fits for site in sites):
            before = statistics.mean(fits[site.key].activation_cost for site in sites)
            after = statistics.mean(fits[site.key].rotated_activation_cost for site in sites)
            if before - after > max(after, _INPUT_GAIN * statistics.median(costs)):
                more |= _at_run_time(sites, chosen)
    return more


def _is_closed(stream: Stream) -> bool:
    allowed = _USUAL_CROSSINGS + len(stream.readers) // _READERS_FOR_A_CROSSING
    return stream.crossings <= min(allowed, len(stream.readers) + len(stream.writers) - 1)


def _open_inputs(places: Places, chosen: Mapping[str, Rotated]) -> list[list[Site]]:
    """The layers whose input is not rotated yet, and could be. Those that share one are together."""
    sites = [site for site in places.layers.values() if chosen.get(site.key, Rotated()).input is None]
    return sharing_inputs([s for s in sites if run_time_rotation(s.weight.shape[1]).size >= _LEAST_RUN_TIME_SIZE])


def _at_run_time(sites: list[Site], chosen: Mapping[str, Rotated]) -> dict[str, Rotated]:
    return {site.key: Rotated("run time", chosen.get(site.key, Rotated()).output) for site in sites}


def _weight_errors(site: Site, scheme: Scheme) -> list[float]:
    """The squared quantization error of some of the weight's rows, first as they are and then rotated."""
    rows = loaded(site.weight[:: max(len(site.weight) // _ROWS_SAMPLED, 1)])
    both = rows, run_time_rotation(rows.shape[1]).of_weight(rows)
    return [float((restored(quantize_matrix(each, scheme)) - each).square().sum()) for each in both]
