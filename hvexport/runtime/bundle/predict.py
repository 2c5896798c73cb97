"""Running a bundle on image files, and saving the results."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hvexport.runtime.bundle.model import Model
from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import track
from hvexport.runtime.records import NOT_STORED, dumps, write_atomically
from hvexport.runtime.tasks.results import ClassScore, Detected, Result
from hvexport.runtime.text import aligned, one_line

COCO_RESULTS = "coco_results.json"


@dataclass(frozen=True)
class Prediction:
    """Only the field of the model's task is filled."""

    image: str
    output_shapes: dict[str, list[int]]
    classes: list[ClassScore] = field(default_factory=list)
    """The likeliest first."""
    detections: list[Detected] | None = None
    areas: dict[str, float] | None = None
    """Each class's share of the mask."""
    embedding: list[float] | None = None
    saved: list[Path] = field(default_factory=list)
    rows: list[tuple[str, str]] = field(default_factory=list, metadata=NOT_STORED, repr=False)


@dataclass(frozen=True)
class Predictions:
    model: str
    candidate: str
    task: str
    predictions: list[Prediction]
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = []
        for item in self.predictions:
            rows = [["", *row] for row in item.rows]
            lines += [one_line(item.image), aligned(rows, [False, True, False])]
        return "\n".join(lines + list(map(one_line, self.notes)))


@dataclass(frozen=True)
class CocoIds:
    """The ids that a COCO annotations file gives to image files and to class names."""

    images: Mapping[Path, Any] = field(default_factory=dict)
    categories: Mapping[str, int] = field(default_factory=dict)

    def entries(self, file: Path, result: Result) -> list[dict[str, Any]]:
        """Without ids, an image is known by its file's stem and a class by its index."""
        image = self.images.get(file, int(file.stem) if file.stem.isdecimal() else file.stem)
        return [
            {
                "image_id": image,
                "category_id": self.categories.get(item.label, item.index),
                "bbox": [round(value, 2) for value in box],
                "score": round(item.score, 5),
            }
            for item, box in result.coco_results() or ()
        ]


def predict_files(
    model: Model,
    files: Sequence[Path],
    top: int,
    threshold: float | None,
    folder: Path | None,
    ids: CocoIds,
) -> Predictions:
    """With a `folder`, each image's result is saved there."""
    manifest, predictions, coco = model.manifest, [], list[dict[str, Any]]()
    stems, step = _stems(files, folder) if folder else {}, model.fixed_batch or 1
    for start in track(range(0, len(files), step), "predicting"):
        batch = files[start : start + step]
        for file, result in zip(batch, model.predict_batch(batch, threshold), strict=True):
            shapes = {
                name: list(value.shape[1:] if value.shape[:1] == (1,) else value.shape)
                for name, value in result.outputs.items()
            }
            item = Prediction(str(file), shapes, rows=result.rows(top), **result.summary(top))
            if folder:
                stems[file].parent.mkdir(parents=True, exist_ok=True)
                item = replace(item, saved=result.save(stems[file], file))
                coco += ids.entries(file, result)
            predictions.append(item)
    notes = [] if manifest.source.trained else ["untrained weights: predictions are meaningless"]
    notes += [f"task: {model.task}"] * bool(model.task.doubt)
    if folder:
        if predictions[0].detections is not None:
            write_atomically(folder / COCO_RESULTS, dumps(coco).encode())
        notes.append(f"saved in {folder}")
    return Predictions(manifest.title, model.candidate.key, model.task.name, predictions, notes)


def _stems(files: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Where each file's results go. Subfolders, and suffixes if need be, keep them apart."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and --save names a folder")
    whole = {file: Path(os.path.abspath(file)) for file in files}  # noqa: PTH100  (keeps links)
    root = os.path.commonpath([path.parent for path in whole.values()])
    paths = {file: folder / path.relative_to(root) for file, path in whole.items()}
    stems = Counter(str(path.with_suffix("")).lower() for path in paths.values())
    return {
        file: path if stems[str(path.with_suffix("")).lower()] > 1 else path.with_suffix("")
        for file, path in paths.items()
    }
