"""What an integer-only program needs beyond its layers' scales."""

from dataclasses import dataclass, field


@dataclass
class IntegerPlan:
    # The lowest and highest value of each float tensor, by its key.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    extensions: tuple[str, ...] | None = None
