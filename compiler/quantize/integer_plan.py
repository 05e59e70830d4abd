"""What an integer-only program needs beyond its layers' scales."""

from dataclasses import dataclass, field


@dataclass
class IntegerPlan:
    # The lowest and highest value of each float tensor, by its key.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    extensions: tuple[str, ...] | None = None
    # A key of `spec.devices.DEVICES`. For a device, tensors are stored in 8 bits unless `bits` has their key.
    device: str | None = None
    bits: dict[str, int] = field(default_factory=dict)
    # The largest score in each attention, by the key of its result.
    score_peaks: dict[str, float] = field(default_factory=dict)
    # Outputs with slices too small for int16 to hold beside the rest.
    int32_outputs: tuple[str, ...] = ()
