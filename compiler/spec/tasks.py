"""The values of the `task` key, each declared once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    # The transformers auto classes that load it: "CausalLM" stands for `AutoModelForCausalLM`, and "" for `AutoModel`.
    heads: tuple[str, ...]
    aliases: tuple[str, ...] = ()  # what transformers and the Hub also call it
    medium: str | None = None  # "image" or "audio", where the task needs that kind of input
    labelled: bool = False  # its outputs are scores of named classes
    generates: bool = False  # it writes text, a token at a time
    precedence: int = 0  # among the tasks that list the same architecture


TASKS = {
    "feature-extraction": Task(
        ("",),
        ("sentence-similarity", "zero-shot-image-classification", "zero-shot-audio-classification"),
        precedence=-1,
    ),
    "fill-mask": Task(("MaskedLM",), ("masked-lm",)),
    "text-generation": Task(("CausalLM",), ("causal-lm",), generates=True),
    "text-classification": Task(
        ("SequenceClassification",),
        ("sequence-classification", "sentiment-analysis", "text-ranking", "zero-shot-classification"),
        labelled=True,
    ),
    "token-classification": Task(("TokenClassification",), ("ner",), labelled=True),
    "question-answering": Task(("QuestionAnswering",)),
    "text2text-generation": Task(("Seq2SeqLM",), ("summarization", "translation"), generates=True, precedence=1),
    "image-classification": Task(("ImageClassification",), medium="image", labelled=True),
    "image-feature-extraction": Task(("",), medium="image", precedence=-1),
    "object-detection": Task(("ObjectDetection",), medium="image", labelled=True),
    "image-segmentation": Task(
        ("SemanticSegmentation", "UniversalSegmentation"), ("semantic-segmentation",), medium="image", labelled=True
    ),
    "depth-estimation": Task(("DepthEstimation",), medium="image"),
    "image-to-text": Task(("ImageTextToText",), ("image-text-to-text",), medium="image", generates=True),
    "audio-classification": Task(("AudioClassification",), medium="audio", labelled=True),
    "automatic-speech-recognition": Task(("SpeechSeq2Seq", "CTC"), medium="audio", generates=True, precedence=2),
    "text-to-speech": Task(("TextToSpectrogram", "TextToWaveform"), ("text-to-audio",)),
}
ALIASES = {alias: name for name, task in TASKS.items() for alias in task.aliases}
# The inputs that raw data becomes, by the names that transformers' models give them.
INPUT_MEDIA = {
    "input_ids": "text",
    "pixel_values": "image",
    "flattened_patches": "image",
    "pixel_values_videos": "image",
    "input_values": "audio",
    "input_features": "audio",
}
