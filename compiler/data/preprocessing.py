"""A checkpoint's tokenizer, image processor and audio feature extractor."""

import copy
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from compiler.common.pictures import combined_processor
from compiler.data.text_files import read_text

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "*.model", "*.spm")


@dataclass
class Preprocessors:
    tokenizer: Any = None
    images: Any = None
    audio: Any = None
    combined: Any = None  # the processor of a model that takes text and images together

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
        if isinstance(processor, transformers.ProcessorMixin) and found.tokenizer and found.images:
            found.combined = copy.deepcopy(processor)
        return found

    def completed_by(self, other: "Preprocessors") -> "Preprocessors":
        return replace(other, **{name: part for name, part in vars(self).items() if part is not None})

    def save(self, folder: Path) -> None:
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            # Each call leaves its padding and truncation behind, and they would be saved as the defaults.
            backend.no_padding()
            backend.no_truncation()
        for part in (self.tokenizer, self.images, self.audio):
            if hasattr(part, "data_config"):  # timm's processor saves nothing, and reads the model's config
                settings = {"image_processor_type": type(part).__name__, "architecture": part.architecture}
                (folder / "config.json").write_text(json.dumps({**settings, "pretrained_cfg": part.data_config}))
            elif part is not None:
                part.save_pretrained(folder)


def load_preprocessors(folder: Path, trust_remote_code: bool = False) -> Preprocessors:
    """Loads only the tokenizer and processors that the folder has files for.

    Without this check transformers makes up a tokenizer with no vocabulary.
    """
    source: Any = {"local_files_only": True, "trust_remote_code": trust_remote_code}
    found = Preprocessors()
    if any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        found.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **source)
    single, nested = _settings(folder / "preprocessor_config.json"), _settings(folder / "processor_config.json")
    if "sampling_rate" in single or "feature_extractor" in nested:
        found.audio = transformers.AutoFeatureExtractor.from_pretrained(folder, **source)
    is_timm = "pretrained_cfg" in _settings(folder / "config.json")
    if (single and "sampling_rate" not in single) or "image_processor" in nested or is_timm:
        # Pillow, so that the samples do not depend on whether torchvision is installed.
        found.images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **source)
    files = (single, nested, _settings(folder / "tokenizer_config.json"))
    if found.tokenizer and found.images and any(settings.get("processor_class") for settings in files):
        # It may have parts that need other packages, such as one for video, and few conversions need it.
        with suppress(ImportError, ValueError):
            found.combined = combined_processor(folder, **source)
    return found


def _settings(file: Path) -> Any:
    return json.loads(read_text(file)) if file.is_file() else {}
