"""Running a bundle on photos."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hvexport.runtime.dataset import find_files
from hvexport.runtime.errors import CheckFailed, InputError
from hvexport.runtime.model import Model, load
from hvexport.runtime.progress import track
from hvexport.runtime.sessions import Array
from hvexport.runtime.text import aligned, one_line


@dataclass(frozen=True)
class ClassScore:
    index: int
    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    """`classes`, likeliest first, is empty for a model with no class scores."""

    image: str
    classes: list[ClassScore]
    output_shapes: dict[str, list[int]]


@dataclass(frozen=True)
class Predictions:
    model: str
    candidate: str
    predictions: list[Prediction]
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = []
        for item in self.predictions:
            rows = [["", f"{score.probability:.1%}", score.label] for score in item.classes] or [
                ["", name, str(shape)] for name, shape in item.output_shapes.items()
            ]
            lines += [one_line(item.image), aligned(rows, [False, True, False])]
        return "\n".join(lines + self.notes)


def predict(
    bundle: str | os.PathLike[str],
    images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    top: int = 5,
    target: str | None = None,
    threads: int | None = None,
    device: str | None = None,
    candidate: str | None = None,
) -> Predictions:
    """The `top` classes for each of `images`: files, or folders of them. The rest is `load`'s."""
    if top < 1:
        raise InputError(f"top must be 1 or more, not {top}")
    named = map(Path, [images] if isinstance(images, str | os.PathLike) else images)
    files = [file for path in named for file in (find_files(path) if path.is_dir() else [path])]
    if not files:
        raise InputError("found no images: name photos, or a folder that holds some")
    model = load(bundle, target, threads, device=device, candidate=candidate)
    predictions, step = [], model.fixed_batch or 1
    scores = next(iter(model.manifest.scores), None)
    for start in track(range(0, len(files), step), "predicting"):
        batch = files[start : start + step]
        outputs = model.run({model.manifest.inputs[0].name: model.preprocess(*batch)})
        shapes = {
            name: list(value.shape[1:] if value.shape[:1] == (len(batch),) else value.shape)
            for name, value in outputs.items()
        }
        if scores:
            outputs[scores] = np.atleast_2d(outputs[scores])
        for row, file in enumerate(batch):
            if scores and np.isnan(outputs[scores][row]).any():
                raise CheckFailed(f"{model.candidate.key} gives NaN for {file}")
            classes = _top_classes(model, outputs[scores][row], top) if scores else []
            predictions.append(Prediction(str(file), classes, shapes))
    notes = [] if model.manifest.source.trained else ["untrained weights: the classes mean nothing"]
    return Predictions(model.manifest.title, model.candidate.key, predictions, notes)


def _top_classes(model: Model, scores: Array, top: int) -> list[ClassScore]:
    odds = scores.astype(np.float64)
    # A model that ends in its own softmax already gives probabilities.
    if odds.min() < 0 or abs(odds.sum() - 1) > 0.01:
        odds = np.exp(odds - odds.max())
    odds /= odds.sum()
    labels = model.labels if model.labels and len(model.labels) == len(odds) else None
    return [
        ClassScore(index, labels[index] if labels else f"class {index}", float(odds[index]))
        for index in np.argsort(-odds, kind="stable")[:top].tolist()
    ]
