"""The manifest's "quantization" section."""

from msgspec import UNSET, Struct, UnsetType

from compiler.spec.data_files import DataFile
from compiler.spec.quality import DataSource, Judgement


class QuantizedShare(Struct):
    """How much of the model runs as the recipe says."""

    layers: float
    arithmetic: float


class RaisedLayer(Struct):
    name: str
    precision: str
    reason: str


class LayerReport(Struct):
    name: str
    precision: str
    sqnr_db: float | None = None  # at its output, so with the error of the layers before it
    sensitivity: float | None = None  # its share of the estimated loss
    rotation: str | UnsetType = UNSET  # of its input: "stream", "heads" or "run time"


class QuantizationReport(Judgement, kw_only=True):
    recipe: str
    calibration: DataSource | None = None
    data: tuple[DataFile, ...] = ()
    # For each weight of a layer, with its share of the scales and zero points.
    mean_bits: float | UnsetType = UNSET
    quantized_share: QuantizedShare | UnsetType = UNSET
    # Of an integer-only program: each float output's distance from the model's.
    sqnr_to_model_db: dict[str, float | None] | UnsetType = UNSET
    raised: tuple[RaisedLayer, ...] = ()
    layers: tuple[LayerReport, ...] = ()
