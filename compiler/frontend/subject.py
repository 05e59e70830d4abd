"""What the compiler needs to know of a model, wherever the model came from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from compiler.data.batches import Data
from compiler.data.questions import OwnerAnswer
from compiler.graph.program import Program
from compiler.spec.model_facts import ModelFacts


@dataclass
class Subject:
    programs: list[Program]
    # The static, cache-free program on which quantization is calibrated and judged; often `programs[0]`.
    calibration_program: Program
    data: Callable[[], Data]
    # Writes the tokenizer or processor files and the label names into a folder.
    save_files: Callable[[Path], None] = lambda folder: None
    facts: ModelFacts = field(default_factory=ModelFacts)
    # Where the program may differ from what the model's own library computes.
    warnings: list[str] = field(default_factory=list)
    # What that library answers to one raw input, where the model has raw inputs.
    owner_answer: Callable[[], OwnerAnswer | None] = lambda: None
