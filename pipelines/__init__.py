"""The Luigi tasks: `luigi --module pipelines ConvertAll`. Importing this package does not import torch."""

from pipelines import luigi_defaults
from pipelines.tasks.batches import Convert, ConvertAll, Extract
from pipelines.tasks.checks import Check
from pipelines.tasks.housekeeping import Compare, Prune
from pipelines.tasks.stages import Bundle, Download, Export, Lower, Quantize, Verify

__all__ = [
    "Bundle", "Check", "Compare", "Convert", "ConvertAll", "Download", "Export", "Extract", "Lower", "Prune",
    "Quantize", "Verify",
]  # fmt: skip

luigi_defaults.apply()
