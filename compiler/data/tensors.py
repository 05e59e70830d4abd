"""Calibration and evaluation samples that are already tensors, and the rules that all samples share."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from compiler.data.metrics import RowBatch
from compiler.data.sampling import Given
from compiler.errors import InputError
from compiler.graph.program import Inputs, Program
from compiler.spec.data_files import DataFile

MAX_NPZ_BYTES = 8 * 2**30
_LABEL_KEYS = ("label", "labels")


def filled(rows: torch.Tensor, size: int) -> torch.Tensor:
    """`rows`, repeated or cut to `size` of them. Repeats, unlike zeros, do not distort a range."""
    return rows[torch.arange(size) % len(rows)]


def make_batch(names: Sequence[str], inputs: Inputs, rows: int | None, labels: torch.Tensor | None = None) -> RowBatch:
    """A batch with the masks that its inputs imply."""
    masks = []
    for name, tensor in zip(names, inputs, strict=True):
        if name.endswith("attention_mask") and tensor.ndim == 2:
            mask = tensor != 0
            mask[len(mask) if rows is None else rows :] = False
            masks.append(mask)
    return RowBatch(inputs, tuple(masks), labels, rows)


class TensorSamples:
    """Brings the user's tensors into the shapes of the calibration graph, whatever batch size they came in."""

    def __init__(self, calibration_program: Program) -> None:
        self.names, self.example = calibration_program.input_names, calibration_program.example
        leading = {tensor.shape[0] if tensor.ndim else 0 for tensor in self.example}
        # None when the inputs do not share a first axis, so that a sample is a whole call.
        self.batch_size = leading.pop() if len(leading) == 1 and 0 not in leading else None
        if all(tensor.ndim < 2 for tensor in self.example):
            self.batch_size = None

    def from_call(self, call: Inputs, source: str) -> list[tuple[Inputs, torch.Tensor | None]]:
        """The samples in one call: the call itself if it has the calibration graph's shapes, else its rows."""
        call = tuple(self._converted(*entry, source) for entry in zip(self.names, call, self.example, strict=True))
        for name, tensor, example in zip(self.names, call, self.example, strict=True):
            fits_by_rows = self.batch_size and tensor.ndim and tensor.shape == (len(call[0]), *example.shape[1:])
            if tensor.shape != example.shape and not fits_by_rows:
                raise InputError(
                    f"{source}: {name} has shape {list(tensor.shape)}, but the model's input is "
                    f"{list(example.shape)}. Only the batch size may differ."
                )
        if self.batch_size is None or len(call[0]) == self.batch_size:
            return [(call, None)]
        return [(tuple(tensor[row : row + 1] for tensor in call), None) for row in range(len(call[0]))]

    def read(self, path: Path) -> Given:
        samples = self.from_npz(path)
        return Given(samples, DataFile(file=path.name, rows=len(samples)))

    def from_npz(self, path: Path) -> list[tuple[Inputs, torch.Tensor | None]]:
        arrays = _read_npz(path)
        label_key = next((key for key in _LABEL_KEYS if key in arrays and key not in self.names), None)
        labels = arrays.pop(label_key) if label_key else None
        if set(arrays) != set(self.names):
            raise InputError(
                f"{path} holds {', '.join(arrays) or 'nothing'}, but the model's inputs are {', '.join(self.names)}. "
                "Save one array under each input's name."
            )
        counts = {len(array) if array.ndim else 0 for array in (*arrays.values(), labels) if array is not None}
        if len(counts) != 1 or 0 in counts:
            raise InputError(
                f"{path}: every array needs the same number of samples, at least one, along its first axis"
            )
        samples: list[tuple[Inputs, torch.Tensor | None]] = []
        for index in range(counts.pop()):
            call = tuple(
                arrays[name][index : index + 1] if arrays[name].ndim == example.ndim else arrays[name][index]
                for name, example in zip(self.names, self.example, strict=True)
            )
            parts = [inputs for inputs, _ in self.from_call(call, str(path))]
            if labels is None:
                samples += [(inputs, None) for inputs in parts]
            elif labels[index].numel() == (len(call[0]) if self.batch_size else 1):
                samples += zip(parts, labels[index].reshape(len(parts), -1), strict=True)
            else:
                raise InputError(f"{path}: {label_key} must hold one number for each row of the inputs")
        return samples

    def batches(self, samples: Sequence[tuple[Inputs, torch.Tensor | None]]) -> list[RowBatch]:
        size = self.batch_size
        if size is None:
            return [make_batch(self.names, inputs, None, labels) for inputs, labels in samples]
        batches = [make_batch(self.names, inputs, size, labels) for inputs, labels in samples if len(inputs[0]) == size]
        rows = [sample for sample in samples if len(sample[0][0]) != size]
        for start in range(0, len(rows), size):
            chunk = rows[start : start + size]
            inputs = tuple(filled(torch.cat(parts), size) for parts in zip(*(row for row, _ in chunk), strict=True))
            known = [label for _, label in chunk if label is not None]
            batches.append(make_batch(self.names, inputs, len(chunk), torch.cat(known) if known else None))
        return batches

    @staticmethod
    def _converted(name: str, tensor: torch.Tensor, example: torch.Tensor, source: str) -> torch.Tensor:
        converted = tensor.to(example.dtype)
        if not example.is_floating_point() and not torch.equal(converted.to(tensor.dtype), tensor):
            raise InputError(f"{source}: {name} holds values that the model's {example.dtype} input cannot take")
        if example.is_floating_point() and bool(example.isfinite().all()) and not bool(converted.isfinite().all()):
            raise InputError(f"{source}: {name} holds NaN or infinity. Remove those samples.")
        return converted


def tensor_key(sample: tuple[Inputs, object]) -> object:
    return hash(tuple(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in sample[0]))


def _read_npz(path: Path) -> dict[str, torch.Tensor]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size <= MAX_NPZ_BYTES:
            with np.load(path, allow_pickle=False) as arrays:
                return {
                    name: torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
                    for name, array in arrays.items()
                }
    except (OSError, ValueError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path}: {error}. Save numeric arrays with numpy.savez.") from error
    raise InputError(
        f"{path} unpacks to {size / 2**30:.1f} GiB; the limit is {MAX_NPZ_BYTES >> 30}. Use fewer samples."
    )
