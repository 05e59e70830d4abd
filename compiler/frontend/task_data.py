"""Calibration and evaluation batches for a transformers model, and the metric of its task."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers.modeling_outputs import BaseModelOutput

from compiler.data import conversations, media, metrics, records, tables
from compiler.data import tensors as tensor_data
from compiler.data.batches import Data, Metric
from compiler.data.metrics import IGNORED, RowBatch
from compiler.data.modalities import first_id, setting
from compiler.data.records import Record
from compiler.data.sampling import Given, choose_samples
from compiler.data.tables import parquet
from compiler.errors import InputError
from compiler.frontend.checkpoints.caches import cache_arguments, cache_of
from compiler.frontend.checkpoints.checkpoint import Checkpoint
from compiler.frontend.checkpoints.feed import DECODER_INPUT, GENERATING_TASKS, Feed
from compiler.graph.program import Program
from compiler.spec.quality import DataSource
from compiler.spec.variant import DataFiles, Variant

logger = logging.getLogger("compiler")

MAX_SAMPLE_BYTES = 2 * 2**30
_SYNTHETIC_SAMPLES = 8
_MASKED_SHARE = 0.15
_GROUP = 16  # records preprocessed, and continued by a decoder, at once
_CONTINUED_TOKENS = 32
_CLASSIFIERS = ("text-classification", "image-classification", "audio-classification")


def task_data(
    checkpoint: Checkpoint,
    feed: Feed,
    calibration_program: Program,
    outputs: Mapping[str, torch.Size],
    variant: Variant,
) -> Data:
    maker = _BatchMaker(checkpoint, feed, calibration_program, outputs)
    paths = variant.data.calibration, variant.data.evaluation
    given = [None if path is None else maker.read(path, variant.data) for path in paths]
    limit = max(1, MAX_SAMPLE_BYTES // sum(tensor[0].nbytes for tensor in calibration_program.example))
    calibration, evaluation, files = choose_samples(given[0], given[1], _sample_key, limit)

    real_text = list(feed.sources) == ["text"] and checkpoint.preprocessors.tokenizer is not None
    pairs = checkpoint.task == "question-answering" or (checkpoint.task == "text-classification" and maker.classes == 1)
    built_in = [part if real_text else part[:_SYNTHETIC_SAMPLES] for part in records.built_in_records(pairs)]
    fallback: DataSource = "built-in" if real_text else "synthetic"
    calibration_batches = maker.batches(calibration or built_in[0], strict=False)
    evaluation_batches = maker.batches(evaluation or built_in[1], strict=variant.data.evaluation is not None)
    return Data(
        calibration_batches,
        evaluation_batches,
        maker.metric(),
        calibration_source="user" if calibration else fallback,
        evaluation_source="user" if evaluation else fallback,
        files=files,
    )


def _sample_key(sample: Record | tuple) -> object:
    if isinstance(sample, Record):
        return sample.text, sample.text_pair, sample.file.resolve() if isinstance(sample.file, Path) else sample.file
    return tensor_data.tensor_key(sample)


@dataclass
class _BatchMaker:
    checkpoint: Checkpoint
    feed: Feed
    calibration_program: Program
    outputs: Mapping[str, torch.Size]

    def __post_init__(self) -> None:
        self.task, self.config = self.checkpoint.task, self.checkpoint.model.config
        self.tokenizer = self.checkpoint.preprocessors.tokenizer
        self.tensors = tensor_data.TensorSamples(self.calibration_program)
        self.classes = self.outputs["logits"][-1] if "logits" in self.outputs else None
        self.multi_label = getattr(self.config, "problem_type", None) == "multi_label_classification"
        self.regression = self.classes == 1 or getattr(self.config, "problem_type", None) == "regression"
        self.masks_tokens = self.task == "fill-mask" and getattr(self.tokenizer, "mask_token_id", None) is not None

    def metric(self) -> Metric:
        if "sentence_embedding" in self.outputs:
            return metrics.Cosine(("sentence_embedding",))
        return metrics.Cosine() if "feature" in self.task else metrics.EveryOutput(self._task_metric())

    def _task_metric(self) -> Metric | None:
        if self.task == "question-answering" and {"start_logits", "end_logits"} <= set(self.outputs):
            return metrics.Agreement(("start_logits", "end_logits"), over_positions=True)
        if self.classes is None:
            return None
        if self.task == "text-generation":
            return metrics.Perplexity()
        if self.masks_tokens:
            return metrics.Perplexity("masked perplexity")
        if self.task == "object-detection" or (self.task == "image-segmentation" and len(self.outputs["logits"]) != 4):
            return None
        if self.task == "image-segmentation":
            return metrics.Agreement(class_axis=1, independent=self.outputs["logits"][1] == 1)
        if self.task not in _CLASSIFIERS or self.multi_label:
            return metrics.Agreement(independent=self.multi_label)
        if self.regression:
            return metrics.Correlation() if self.classes == 1 else None
        return metrics.Accuracy()

    def read(self, path: Path, settings: DataFiles) -> Given:
        if path.suffix.lower() == ".npz":
            return self.tensors.read(path)
        kind = self.feed.kind
        if self.feed.sources[kind].preprocessor is None:
            raise InputError(
                f"{path}: the checkpoint has no tokenizer or processor for {kind}. Save one in its folder, "
                f"or give an .npz file with the arrays {', '.join(self.feed.names)}."
            )
        if kind != "text" and not parquet.holds_files(path):
            return Given(*media.media_records(path, kind, settings))
        found, file = tables.read_records(path, settings, kind)
        if any(record.messages for record in found) and not self.tokenizer.chat_template:
            file.warnings.append(f"the model has no chat template, so the turns in {path.name} are used as plain text")
        return Given([conversations.rendered(each, self.tokenizer, bool(self.feed.decoder)) for each in found], file)

    def batches(self, samples: Sequence, strict: bool) -> list[RowBatch]:
        if isinstance(samples[0], Record):
            samples = self._rows(samples, strict)
        batches = self.tensors.batches(samples)
        generator = torch.Generator().manual_seed(0)
        return [self._for_task(batch, generator) for batch in batches]

    def _rows(self, chosen: Sequence[Record], strict: bool) -> list:
        names = self.feed.names
        lengths = [self.calibration_program.example[names.index(name)].shape[1] for name in self.feed.token_names]
        labels = self._labels(chosen, strict)
        rows = []
        for start in range(0, len(chosen), _GROUP):
            group = chosen[start : start + _GROUP]
            # For an encoder-decoder the pair is the text to produce, not a second input.
            sources = [replace(record, text_pair=None) for record in group] if self.feed.decoder else group
            tensors = self.feed.encode(sources, max(lengths, default=0))
            if self.feed.decoder and all(record.text_pair for record in group):
                tensors[DECODER_INPUT] = self.feed.encode(group, lengths[0])[DECODER_INPUT]
            elif self.feed.decoder and self.task in GENERATING_TASKS:
                tensors[DECODER_INPUT] = self._continued({name: tensors[name] for name in names})
            for row in range(len(group)):
                label = None if labels is None else torch.tensor([labels[start + row]])
                rows.append((tuple(tensors[name][row : row + 1] for name in names), label))
        return rows

    def _labels(self, chosen: Sequence[Record], strict: bool) -> Sequence[float] | None:
        if self.task not in _CLASSIFIERS or self.multi_label or self.classes is None:
            return None
        if self.regression:
            return records.scores(chosen, strict) if self.classes == 1 and self.feed.kind == "text" else None
        # Folder and file names often mean something else, so one that is no label is not an error.
        labels = records.class_indices(chosen, self.config.id2label, strict and self.feed.kind == "text")
        if labels is None and strict and any(record.label for record in chosen) and self.feed.kind != "text":
            logger.warning("not every evaluation file is named for one of the model's labels, so none is used")
        return labels

    def _continued(self, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        """The float model's own greedy output, as the text to force on both models."""
        model, pad_id = self.checkpoint.model, self.feed.decoder.pad_id if self.feed.decoder else 0
        tokens = torch.full_like(tensors.pop(DECODER_INPUT), pad_id)
        tokens[:, 0] = self.feed.decoder_start
        end = first_id(setting(self.config, "eos_token_id"))
        ended = torch.zeros(len(tokens), dtype=torch.bool)
        state: dict = {"use_cache": True}
        with torch.no_grad():
            for step in range(1, min(tokens.shape[1], _CONTINUED_TOKENS)):
                result = model(**tensors, **state, decoder_input_ids=tokens[:, step - 1 : step])
                state = {"encoder_outputs": BaseModelOutput(last_hidden_state=result.encoder_last_hidden_state)}
                state |= cache_arguments(model, cache_of(result))
                choice = result.logits[:, -1].argmax(-1)
                ended |= choice == end
                tokens[:, step] = choice.masked_fill(ended, pad_id)
                if ended.all():
                    break
        return tokens

    def _for_task(self, batch: RowBatch, generator: torch.Generator) -> RowBatch:
        """Adds what the task's metric needs: the decoder's mask, or the tokens to predict."""
        inputs = dict(zip(self.feed.names, batch.inputs, strict=True))
        real_row = (torch.arange(len(batch.inputs[0])) < (batch.rows or len(batch.inputs[0])))[:, None]
        if self.feed.decoder:
            real = inputs[DECODER_INPUT] != self.feed.decoder.pad_id
            real[:, 0] = True
            return replace(batch, masks=(*batch.masks, real & real_row))
        if self.task != "text-generation" and not self.masks_tokens:
            labels = batch.labels
            if labels is not None and not self.regression and self.task in _CLASSIFIERS and self.classes:
                _check_classes(labels, self.classes)
            return batch
        ids = inputs["input_ids"]
        real = batch.masks[0] if batch.masks else real_row.expand_as(ids)
        if self.task == "text-generation":
            labels = torch.full_like(ids, IGNORED)
            labels[:, :-1] = ids[:, 1:].masked_fill(~(real[:, 1:] & real[:, :-1]), IGNORED)
            return replace(batch, labels=labels.long())
        hidden = torch.zeros_like(real)
        for row, maskable in enumerate(real & ~torch.isin(ids, torch.tensor(self.tokenizer.all_special_ids))):
            positions = maskable.nonzero()[:, 0]
            if len(positions):
                order = torch.randperm(len(positions), generator=generator)
                hidden[row, positions[order[: max(1, round(_MASKED_SHARE * len(positions)))]]] = True
        inputs["input_ids"] = ids.masked_fill(hidden, self.tokenizer.mask_token_id)
        return replace(batch, inputs=tuple(inputs.values()), labels=ids.masked_fill(~hidden, IGNORED).long())


def _check_classes(labels: torch.Tensor, classes: int) -> None:
    if not torch.isin(labels, torch.arange(classes)).all():
        raise InputError(f"a label is outside the model's classes, 0 to {classes - 1}. Correct the `label` array.")
