"""Finding the wiring with which a model gives its own logits on a fixed-size cache.

Verification compares the programs with the wired model, so only this ties them to the model itself. It is compared
where the cache is empty and where it is full: what a model works out from the cache's size is wrong at the first, and
what it does otherwise at great lengths is wrong at the second.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch

from compiler.errors import InputError, UnsupportedError
from compiler.frontend.checkpoints.caches import cache_arguments
from compiler.frontend.closeness import nearly_equal
from compiler.generation.cache_kinds import Attention, Recurrence
from compiler.generation.cache_layout import CacheLayout, groups_in, layers_of
from compiler.generation.image_embeddings import token_types_keyword
from compiler.generation.own_state import OwnState, first_call
from compiler.generation.programs import present
from compiler.generation.rotary import RotaryRules
from compiler.generation.steps import CacheWiring, DecoderStep, accepts
from compiler.graph.program import Inputs, Outputs
from compiler.spec.generation import PROMPT_LENGTH, VALID_TOKENS

# The most tokens of one trial call.
TRIAL_CHUNK = 8


def first_faithful(model: Any, wirings: Iterable[CacheWiring], agrees: Callable[[CacheWiring], bool]) -> CacheWiring:
    """The first wiring of the cache that agrees with the plain model.

    If none agrees and none even runs, this raises the last one's error.
    """
    failure: Exception | None = None
    has_run = False
    for wiring in dict.fromkeys(wirings):
        try:
            if agrees(wiring):
                return wiring
            has_run = True
        except (IndexError, RuntimeError, ValueError) as error:
            failure = error
    if failure is not None and not has_run:
        raise failure
    raise UnsupportedError(
        f"{type(model).__name__} gives other logits with a fixed-size cache than without one, as a model does that "
        "works out positions or windows from the cache's size, or whose attention is not causal. Give "
        "`sequence_length` without `kv_cache`, for one forward pass."
    )


def layouts(cache: Any, capacity: int, chunk: int | None, own: OwnState | None = None) -> list[CacheLayout]:
    """The smallest first. A model that finds a key's position by its slot cannot have a ring for its window."""
    return [CacheLayout.of(cache, capacity, each, own) for each in (chunk, None)]


def fill_with_noise(cache: Any, length: int) -> None:
    """Lengthens transformers' own cache to `length` tokens, far faster than the model would."""
    generator = torch.Generator().manual_seed(0)
    missing = length - int(cache.get_seq_length()) if layers_of(cache) else 0

    def noise(like: torch.Tensor, count: int = missing) -> torch.Tensor:
        shape = (*like.shape[:-2], count, like.shape[-1])
        return torch.randn(shape, generator=generator) * like.square().mean().sqrt()

    for layer in cache.layers if missing > 0 else ():
        if getattr(layer, "keys", None) is not None:
            layer.update(noise(layer.keys), noise(layer.values))
        for name, keys in getattr(layer, "compressed_states", {}).items():
            layer.compressed_states[name] = torch.cat(
                [keys, noise(keys, groups_in(layer, name, length) - keys.shape[1])], 1
            )
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.add_(missing)


def at_last_position(call: Callable[[], torch.Tensor], capacity: int) -> torch.Tensor:
    try:
        return call()
    except (IndexError, RuntimeError) as error:
        raise InputError(f"kv_cache {capacity} is more than the positions that this model has. Lower it.") from error


class DecoderTrial:
    """Compares a decoder-only model's cached and plain forms on the tokens `ids`.

    `causal_type` is the token type that makes its attention causal.
    """

    def __init__(self, model: Any, ids: torch.Tensor, capacity: int, causal_type: int | None = None) -> None:
        self.model, self.ids, self.capacity = model, ids[:, :capacity], capacity
        self.rotary = RotaryRules(model, capacity)
        # transformers' own cache after one token, which gives each state's shape.
        self.own, self.own_state = first_call(model, ids[:, :1])
        kinds = CacheLayout.of(self.own, capacity, None, self.own_state).kinds
        self.is_recurrent = any(isinstance(kind, Recurrence) for kind in kinds)
        types = {} if causal_type is None else {str(token_types_keyword(model)): torch.full_like(self.ids, causal_type)}
        self.expected = model(input_ids=self.ids, **types, **self._numbered(0, self.ids), use_cache=False).logits
        self.full = copy.deepcopy(self.own)
        fill_with_noise(self.full, capacity - 1)
        arguments = cache_arguments(model, copy.deepcopy(self.full)) | self._numbered(capacity - 1, ids[:, 1:2])
        self.expected_last = at_last_position(lambda: model(input_ids=ids[:, 1:2], **arguments).logits, capacity)

    def _numbered(self, start: int, ids: torch.Tensor) -> dict[str, Any]:
        """The positions that transformers' `generate` gives. A plain call of RoBERTa would number otherwise."""
        if not accepts(self.model, "position_ids"):
            return {}
        positions = torch.arange(start, start + ids.shape[1])[None]
        return {"position_ids": self.model.prepare_inputs_for_generation(ids, position_ids=positions)["position_ids"]}

    def wiring(self, chunk: int, rings: bool) -> CacheWiring:
        wirings = [
            CacheWiring(layout, self.rotary, passes_positions)
            for layout in layouts(self.own, self.capacity, chunk if rings else None, self.own_state)
            for passes_positions in (accepts(self.model, "position_ids"), False)
        ]
        width = min(chunk, TRIAL_CHUNK)
        return first_faithful(self.model, wirings, lambda each: self._starts(each, width) and self._ends(each))

    def _prefill(self, wiring: CacheWiring, positions: torch.Tensor, valid: list[int], past: Inputs) -> Outputs:
        given = {PROMPT_LENGTH: torch.full((len(positions),), self.ids.shape[1])}
        if wiring.layout.needs_valid_count:
            given[VALID_TOKENS] = torch.tensor(valid)
        return DecoderStep(self.model, wiring, list(given))(self.ids[0, positions], positions, *given.values(), *past)

    def _starts(self, wiring: CacheWiring, width: int) -> bool:
        """A call that ends in filler, a whole one, and then one token at a time."""
        past, start, count = wiring.layout.zeros(self.own, 1), 0, self.ids.shape[1]
        for size, valid in [(width, (width + 1) // 2), (width, width), (1, 1), (1, 1)]:
            if start + size <= count:
                outputs = self._prefill(wiring, torch.arange(start, start + size)[None], [valid], past)
                if not nearly_equal(self.expected[:, start : start + valid], outputs["logits"][:, :valid]):
                    return False
                past, start = present(outputs), start + valid
        return True

    def _ends(self, wiring: CacheWiring) -> bool:
        if self.capacity == 1 or not any(isinstance(kind, Attention) for kind in wiring.layout.kinds):
            return True
        last, past = torch.tensor([[self.capacity - 1]]), wiring.layout.taken_from(self.full)
        return nearly_equal(
            self.expected_last, DecoderStep(self.model, wiring)(self.ids[:, 1:2], last, *past)["logits"]
        )

    def takes_any_positions(self, wiring: CacheWiring, chunk: int) -> bool:
        """Whether rows may be at different positions, and, but for a recurrent model, their tokens in any order."""
        return self._takes_two_rows(wiring, chunk, apart=True)

    def require_batches(self, wiring: CacheWiring, chunk: int) -> None:
        if not self._takes_two_rows(wiring, chunk, apart=False):
            name = type(self.model).__name__
            raise UnsupportedError(f"with its cache, {name} mixes the rows of a batch. Use `batch_size: 1`.")

    def _takes_two_rows(self, wiring: CacheWiring, chunk: int, apart: bool) -> bool:
        order = torch.arange(max(1, min(chunk, TRIAL_CHUNK, self.ids.shape[1] // 2)))
        width, empty = len(order), wiring.layout.zeros(self.own, 1)
        begun = present(self._prefill(wiring, order[None], [width], empty))
        rows = torch.stack([order + width * (not apart), order + width]).clamp(max=self.ids.shape[1] - 1)
        rows = rows.flip(1) if apart and not wiring.layout.needs_valid_count else rows
        past = tuple(map(torch.cat, zip(empty if apart else begun, begun, strict=True)))
        try:
            found = self._prefill(wiring, rows, [width] * 2, past)
        except (IndexError, RuntimeError):
            return False
        return all(map(nearly_equal, self.expected[0, rows], found["logits"]))
