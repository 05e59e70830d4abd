"""The values of the `task` key. This module does not import torch, so that a model list is checked quickly."""

TASKS = (
    "feature-extraction",
    "fill-mask",
    "text-generation",
    "text-classification",
    "token-classification",
    "question-answering",
    "text2text-generation",
    "image-classification",
    "image-feature-extraction",
    "object-detection",
    "image-segmentation",
    "depth-estimation",
    "image-to-text",
    "audio-classification",
    "automatic-speech-recognition",
)

# Other names that transformers and the Hub use for the same tasks.
ALIASES = {
    "sentence-similarity": "feature-extraction",
    "masked-lm": "fill-mask",
    "causal-lm": "text-generation",
    "sequence-classification": "text-classification",
    "sentiment-analysis": "text-classification",
    "text-ranking": "text-classification",
    "zero-shot-classification": "text-classification",
    "ner": "token-classification",
    "summarization": "text2text-generation",
    "translation": "text2text-generation",
    "semantic-segmentation": "image-segmentation",
}
