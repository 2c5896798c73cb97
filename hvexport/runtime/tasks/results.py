"""What a model found in one image, in the image's own pixels. Only drawing it needs Pillow."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hvexport.runtime.tasks import drawing
from hvexport.runtime.tasks.preprocessing import ImageSource
from hvexport.runtime.tensor_spec import Array, Feeds

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class ClassScore:
    index: int
    label: str
    probability: float


@dataclass(frozen=True)
class Detected:
    index: int
    label: str
    score: float
    box: list[float]


@dataclass(eq=False)
class Result:
    """The result of the `tensor` task, and the base class of the others."""

    outputs: Feeds = field(default_factory=dict, repr=False, kw_only=True)
    """The model's raw outputs for this image."""

    def summary(self, top: int) -> dict[str, Any]:
        """The fields of this result in the JSON of `predict`."""
        return {}

    def rows(self, top: int) -> list[tuple[str, str]]:
        """The lines that `predict` prints, each in two columns."""
        return [(name, str(list(value.shape))) for name, value in self.outputs.items()]

    def draw(self, image: ImageSource) -> "Image":
        """The image, with this result drawn on it if it has a place there."""
        return drawing.copy_of(image)

    def save(self, stem: Path, image: ImageSource) -> list[Path]:
        """Writes the files whose names start with `stem`, and returns their paths."""
        arrays: dict[str, Any] = self.outputs
        np.savez(path := _named(stem, "outputs.npz"), **arrays)
        return [path]

    def coco_results(self) -> list[tuple[Detected, list[float]]] | None:
        """Each detected object with its COCO box (x, y, width, height), if this is a detection."""
        return None


@dataclass(eq=False)
class Scores(Result):
    """Every class, the likeliest first."""

    class_ids: Array
    labels: list[str]
    scores: Array

    def summary(self, top: int) -> dict[str, Any]:
        return {"classes": self._shown(top)}

    def rows(self, top: int) -> list[tuple[str, str]]:
        return [(f"{item.probability:.1%}", item.label) for item in self._shown(top)]

    def save(self, stem: Path, image: ImageSource) -> list[Path]:
        np.save(path := _named(stem, "scores.npy"), self.scores[np.argsort(self.class_ids)])
        return [path]

    def _shown(self, top: int) -> list[ClassScore]:
        """The `top` classes, and any others that the model decides for."""
        count = max(top, int((self.scores >= 0.5).sum()))
        ids, scores = self.class_ids[:count].tolist(), self.scores[:count].tolist()
        return list(map(ClassScore, ids, self.labels, scores))


@dataclass(eq=False)
class Boxes(Result):
    """The detected objects, the most confident first. A box is (x1, y1, x2, y2)."""

    class_ids: Array
    labels: list[str]
    scores: Array
    boxes: Array

    def summary(self, top: int) -> dict[str, Any]:
        return {"detections": self._detected()}

    def rows(self, top: int) -> list[tuple[str, str]]:
        return [
            (
                f"{item.score:.1%}",
                f"{item.label} at {', '.join(f'{max(v, 0):.0f}' for v in item.box)}",
            )
            for item in self._detected()
        ] or [("", "nothing detected")]

    def draw(self, image: ImageSource) -> "Image":
        texts = [f"{item.label} {item.score:.0%}" for item in self._detected()]
        return drawing.with_boxes(image, self.boxes, self.class_ids, texts)

    def save(self, stem: Path, image: ImageSource) -> list[Path]:
        self.draw(image).save(path := _named(stem, "boxes.jpg"), quality=90)
        return [path]

    def coco_results(self) -> list[tuple[Detected, list[float]]]:
        return list(zip(self._detected(), corner_and_size(self.boxes).tolist(), strict=True))

    def _detected(self) -> list[Detected]:
        ids, scores, boxes = (own.tolist() for own in (self.class_ids, self.scores, self.boxes))
        return list(map(Detected, ids, self.labels, scores, boxes))


@dataclass(eq=False)
class Mask(Result):
    """The classes in the mask, the largest first. A score is a share of the image's pixels."""

    class_ids: Array
    labels: list[str]
    scores: Array
    mask: Array = field(repr=False)
    """The class of each pixel, or -1 where a crop hid it from the model."""

    def summary(self, top: int) -> dict[str, Any]:
        return {"areas": dict(zip(self.labels, self.scores.tolist(), strict=True))}

    def rows(self, top: int) -> list[tuple[str, str]]:
        shown = zip(self.scores[:top], self.labels, strict=False)
        return [(f"{share:.1%}", f"of the pixels are {label}") for share, label in shown]

    def draw(self, image: ImageSource) -> "Image":
        return drawing.with_mask(image, self.mask, self.class_ids, self.labels)

    def save(self, stem: Path, image: ImageSource) -> list[Path]:
        drawing.mask_image(self.mask).save(mask := _named(stem, "mask.png"))
        self.draw(image).save(overlay := _named(stem, "overlay.jpg"), quality=90)
        return [mask, overlay]


@dataclass(eq=False)
class Vector(Result):
    embedding: Array

    def summary(self, top: int) -> dict[str, Any]:
        return {"embedding": self.embedding.tolist()}

    def rows(self, top: int) -> list[tuple[str, str]]:
        first = " ".join(f"{value:.3g}" for value in self.embedding[:top])
        return [(f"{self.embedding.size} values", first + " ..." * (self.embedding.size > top))]

    def save(self, stem: Path, image: ImageSource) -> list[Path]:
        np.save(path := _named(stem, "embedding.npy"), self.embedding)
        return [path]


def corner_and_size(boxes: Array) -> Array:
    """(x1, y1, x2, y2) as COCO's (x, y, width, height)."""
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)


def _named(stem: Path, ending: str) -> Path:
    return stem.with_name(f"{stem.name}.{ending}")
