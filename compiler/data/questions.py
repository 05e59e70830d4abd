"""One raw input, and what the library that owns a model answers to it. Export asks, and verification compares."""

from typing import Any

import numpy as np
from msgspec import Struct

from compiler.data.media import synthetic_audio, synthetic_image

_SEED = 7


class Question(Struct, frozen=True):
    texts: tuple[str, ...] = ()  # one, or a pair
    picture: tuple[int, int] | None = None  # the height and width of a made-up one
    clip: tuple[int, int] | None = None  # the number of samples and the rate of a made-up one
    is_chat: bool = False

    def raw(self) -> Any:
        """As a user would give it to `predict` or `generate`."""
        picture = self.picture and synthetic_image(_SEED, self.picture)
        if self.is_chat:
            parts = [{"type": "image", "image": picture}, {"type": "text", "text": self.texts[0]}]
            return [{"role": "user", "content": parts if picture else self.texts[0]}]
        if self.clip:
            return synthetic_audio(_SEED, *self.clip)
        return picture or (self.texts if len(self.texts) == 2 else self.texts[0])

    def __str__(self) -> str:
        parts = [" / ".join(text[:80] for text in self.texts)] if self.texts else []
        parts += [f"a made-up picture of {self.picture[0]} x {self.picture[1]}"] if self.picture else []
        parts += [f"a made-up clip of {self.clip[0] / self.clip[1]:g} s"] if self.clip else []
        return ("a chat: " if self.is_chat else "") + ", with ".join(parts)


class OwnerAnswer(Struct, frozen=True):
    library: str  # with its version
    question: Question | None
    # Why there is no answer, if there is none.
    failure: str | None = None
    # Of a model that does not generate: its outputs in the safetensors format, and the names of its classes.
    outputs: bytes = b""
    labels: tuple[str, ...] = ()
    # Of one that does: the prompt's tokens, and at each step the likeliest token, followed by any that nearly tie.
    prompt: tuple[int, ...] = ()
    steps: tuple[tuple[int, ...], ...] = ()


def near_best(scores: np.ndarray) -> tuple[int, ...]:
    """The index of the highest score, then those within a thousandth of the scores' range of it."""
    finite = scores[np.isfinite(scores) & (np.abs(scores) < 1e30)]
    close = np.flatnonzero(scores >= scores.max() - 1e-3 * np.ptp(finite)).tolist() if finite.size else []
    return tuple(dict.fromkeys([int(scores.argmax()), *close]))
