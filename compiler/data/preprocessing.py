"""A checkpoint's tokenizer, image processor and audio feature extractor."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from compiler.data.text_files import read_text

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "*.model", "*.spm")


@dataclass
class Preprocessors:
    tokenizer: Any = None
    images: Any = None
    audio: Any = None

    @classmethod
    def of(cls, processor: Any) -> "Preprocessors":
        """Copies of the parts of a processor, or of a lone tokenizer, image processor or feature extractor."""
        found = cls()
        parts = (getattr(processor, name, None) for name in ("tokenizer", "image_processor", "feature_extractor"))
        for part in (processor, *parts):
            if isinstance(part, transformers.PreTrainedTokenizerBase):
                found.tokenizer = copy.deepcopy(part)
            elif isinstance(part, transformers.BaseImageProcessor):
                found.images = copy.deepcopy(part)
            elif isinstance(part, transformers.SequenceFeatureExtractor):
                found.audio = copy.deepcopy(part)
        return found

    def save(self, folder: Path) -> None:
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            # Each call leaves its padding and truncation behind, and they would be saved as the defaults.
            backend.no_padding()
            backend.no_truncation()
        for part in (self.tokenizer, self.images, self.audio):
            if part is not None:
                part.save_pretrained(folder)


def load_preprocessors(folder: Path, trust_remote_code: bool = False) -> Preprocessors:
    """Those that the folder has files for. Without this check transformers makes up a tokenizer with no vocabulary."""
    source = {"local_files_only": True, "trust_remote_code": trust_remote_code}
    found = Preprocessors()
    if any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        found.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **source)
    single, nested = _settings(folder / "preprocessor_config.json"), _settings(folder / "processor_config.json")
    if "sampling_rate" in single or "feature_extractor" in nested:
        found.audio = transformers.AutoFeatureExtractor.from_pretrained(folder, **source)
    if (single and "sampling_rate" not in single) or "image_processor" in nested:
        found.images = transformers.AutoImageProcessor.from_pretrained(folder, **source)
    return found


def _settings(file: Path) -> Any:
    return json.loads(read_text(file)) if file.is_file() else {}
