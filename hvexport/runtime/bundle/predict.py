"""Running a bundle on images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hvexport.runtime.bundle.model import Model
from hvexport.runtime.errors import CheckFailed
from hvexport.runtime.progress import track
from hvexport.runtime.tasks.base import ClassScore
from hvexport.runtime.text import aligned, one_line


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


def predict_files(model: Model, files: Sequence[Path], top: int) -> Predictions:
    manifest, predictions = model.manifest, []
    task, step = manifest.task, model.fixed_batch or 1
    for start in track(range(0, len(files), step), "predicting"):
        batch = files[start : start + step]
        outputs = model.run({manifest.inputs[0].name: model.preprocess(*batch)})
        shapes = {
            name: list(value.shape[1:] if value.shape[:1] == (len(batch),) else value.shape)
            for name, value in outputs.items()
        }
        for row, file in enumerate(batch):
            try:
                classes = task.decode(outputs, row, model.labels, top)
            except ValueError as error:
                raise CheckFailed(f"{model.candidate.key} gives {error} for {file}") from error
            predictions.append(Prediction(str(file), classes, shapes))
    notes = [] if manifest.source.trained else ["untrained weights: predictions are meaningless"]
    return Predictions(manifest.title, model.candidate.key, predictions, notes)
