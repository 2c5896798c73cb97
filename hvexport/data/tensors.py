"""Samples that arrive as tensors: .npy and .npz files, and iterables. All are read from disk."""

import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tensor_spec import Feeds, InputSpec, converts_exactly

TENSOR_SUFFIXES = (".npy", ".npz")
MAX_SPOOL_BYTES = 16 << 30
_LABELS = "labels"


class _Scratch:
    """A temporary folder that is removed once no row refers to it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="hvexport-samples-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@dataclass(frozen=True)
class Row:
    """One sample: the entry at `index` in each input's .npy file."""

    name: str
    label: str | None
    files: Mapping[InputSpec, Path]
    index: int
    scratch: _Scratch | None

    def load(self) -> Feeds:
        feeds = {}
        for spec, file in self.files.items():
            # Mapped on each read: the pages of a long-lived memory map would accumulate in RAM.
            stack = _as_batch(spec, np.load(file, mmap_mode="r"), self.name)
            feeds[spec.name] = np.array(stack[self.index : self.index + 1], spec.dtype, order="C")
            if not np.isfinite(feeds[spec.name]).all():
                raise InputError(f"{self.name} holds NaN or infinity: remove it")
            if not spec.batched:
                feeds[spec.name] = feeds[spec.name][0, ...]
        return feeds


def _rows(
    origin: str, files: Mapping[InputSpec, Path], labels: Any, scratch: _Scratch | None
) -> list[Row]:
    counts = {len(_as_batch(s, np.load(file, mmap_mode="r"), origin)) for s, file in files.items()}
    count = counts.pop()
    if counts or not count:
        raise InputError(f"{origin} needs the same number of samples, at least 1, for every input")
    if labels is None or isinstance(labels, str):
        labels = [labels] * count
    elif len(flags := np.atleast_2d(labels)) == count and np.isin(flags, (0, 1)).all():
        labels = [" ".join(map(str, row.ravel().astype(int))) for row in flags]
    else:
        labels = [str(label) for label in np.ravel(labels).tolist()]
    if len(labels) != count:
        raise InputError(f"{origin} has {count} samples but {len(labels)} labels")
    return [Row(f"{origin}[{i}]", label, files, i, scratch) for i, label in enumerate(labels)]


def _by_input(arrays: Mapping[str, Any], inputs: Sequence[InputSpec], origin: str) -> list[Any]:
    if all(spec.name in arrays for spec in inputs):
        return [arrays[spec.name] for spec in inputs]
    if len(inputs) == len(arrays) == 1:
        return list(arrays.values())
    wanted = ", ".join(spec.name for spec in inputs)
    raise InputError(f"{origin} needs arrays named {wanted}, but has {', '.join(arrays) or 'none'}")


def tensor_file_rows(path: Path, inputs: Sequence[InputSpec], label: str | None) -> list[Row]:
    """A .npy file is a stack of samples. A .npz file has one for each input, and maybe `labels`."""
    try:
        if path.suffix.lower() == ".npy":
            if len(inputs) > 1:
                raise InputError(f"{path}: for several inputs, give a .npz with an array for each")
            return _rows(str(path), {inputs[0]: path}, label, None)
        scratch = _Scratch()
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_SPOOL_BYTES:
                raise InputError(f"{path} unpacks to over {MAX_SPOOL_BYTES >> 30} GiB: use .npy")
            arrays = {
                name.removesuffix(".npy"): Path(archive.extract(name, scratch.path))
                for name in archive.namelist()
            }
        labels = np.load(arrays.pop(_LABELS)) if _LABELS in arrays else label
        files = dict(zip(inputs, _by_input(arrays, inputs, str(path)), strict=True))
        return _rows(str(path), files, labels, scratch)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} as NumPy arrays of numbers: {error}") from error


class Spool:
    """Writes an iterable's samples to disk, so that they can be counted and read many times."""

    def __init__(self, inputs: Sequence[InputSpec], preprocessing: Preprocessing | None) -> None:
        self.rows: list[Row] = []
        self._inputs, self._preprocessing = inputs, preprocessing
        self._scratch, self._bytes = _Scratch(), 0

    def add(self, entry: Any) -> None:
        origin = f"the iterable's entry at sample {len(self.rows)}"
        if isinstance(entry, Mapping):
            arrays = {name: value for name, value in entry.items() if name != _LABELS}
            parts = [*_by_input(arrays, self._inputs, origin), entry.get(_LABELS)]
        else:
            parts = list(entry) if isinstance(entry, tuple | list) else [entry]
        count = len(self._inputs)
        if len(parts) not in (count, count + 1):
            raise InputError(f"{origin} has {len(parts)} parts: give {count}, and maybe a label")
        files = {}
        for number, (spec, part) in enumerate(zip(self._inputs, parts, strict=False)):
            array = self._as_array(part, spec, origin)
            if not number and self._preprocessing and self._preprocessing.size_varies:
                spec = replace(spec, shape=(*spec.shape[:-2], *array.shape[-2:]))
            array = _as_batch(spec, array, origin)
            self._bytes += array.nbytes
            if self._bytes > MAX_SPOOL_BYTES:
                raise InputError(f"the iterable gave over {MAX_SPOOL_BYTES >> 30} GiB: shorten it")
            files[spec] = self._scratch.path / f"{len(self.rows)}-{number}.npy"
            np.save(files[spec], array)
        labels = parts[count] if len(parts) > count else None
        self.rows += _rows(origin, files, labels, self._scratch)

    def _as_array(self, part: Any, spec: InputSpec, origin: str) -> np.ndarray:
        if hasattr(part, "shape"):
            return np.asarray(part.detach().cpu() if hasattr(part, "detach") else part)
        if self._preprocessing and (isinstance(part, str | Path) or hasattr(part, "getbands")):
            return self._preprocessing.sample(part, spec)
        raise InputError(f"{origin} is a {type(part).__name__}, which {spec.name} cannot take")


def _as_batch(spec: InputSpec, array: np.ndarray, origin: str) -> np.ndarray:
    """`array`, a sample or a stack of them, with a first axis of samples."""
    sample = spec.shape[spec.batched :]
    if sample not in (array.shape, array.shape[1:]):
        wanted = "x".join(map(str, ("N", *sample)))
        raise InputError(f"{origin} has shape {array.shape}, but {spec.name} takes {wanted}")
    if not converts_exactly(array, np.dtype(spec.dtype)):
        raise InputError(
            f"{origin} is {array.dtype}, but {spec.name} takes {spec.dtype}: "
            "tensors must be preprocessed already"
        )
    return array[None] if array.shape == sample else array
