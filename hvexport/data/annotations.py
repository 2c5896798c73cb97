"""What every format of annotations gives, and the upright size that its coordinates refer to."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.preprocessing import MAX_PIXELS
from hvexport.runtime.tensor_spec import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_EXIF_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


@dataclass(frozen=True)
class Objects:
    """One image's objects. Each array has a row for each."""

    boxes: Array
    """(x1, y1, x2, y2) in the upright image's pixels."""
    categories: Sequence[int]
    is_crowd: Array

    def of_classes(self, indices: Mapping[int, int]) -> tuple[Array, Array, Array]:
        """The boxes, class indices and crowd flags of the objects that have a class."""
        labels = np.array([indices.get(category, -1) for category in self.categories], np.int64)
        return self.boxes[labels >= 0], labels[labels >= 0], self.is_crowd[labels >= 0]


class ObjectAnnotations(Protocol):
    @property
    def categories(self) -> Mapping[int, str]:
        """Each category's name by its id. It is empty if the files name none."""

    def class_indices(self, classes: int | None, names: Sequence[str] | None) -> Mapping[int, int]:
        """The model's class for each category id that has one."""

    def objects(self, image: Path, size: tuple[int, int]) -> Objects: ...


class MaskAnnotations(Protocol):
    def mask_reader(
        self, classes: int | None, names: Sequence[str] | None, ignore_index: int
    ) -> Callable[[Path, tuple[int, int]], Callable[[], Array]]:
        """A function that checks an image's size against its mask, and returns a loader."""


@contextmanager
def open_image(path: Path) -> Iterator["Image"]:
    """The image with only its header read."""
    from PIL import Image

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"it has over {MAX_PIXELS // 10**6} million pixels")
                yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} ({cause}): replace or remove it") from error


def upright_size(path: Path) -> tuple[int, int]:
    """(height, width) after EXIF rotation."""
    with open_image(path) as image:
        # Pillow already gives a TIFF's upright size.
        turned = image.format != "TIFF" and image.getexif().get(_EXIF_ORIENTATION) in _QUARTER_TURNS
        return (image.width, image.height) if turned else (image.height, image.width)


def check_size(what: object, stated: Sequence[int], image: Path, size: tuple[int, int]) -> None:
    if tuple(stated) != size:
        turned = tuple(stated) == size[::-1]
        raise InputError(
            f"{what} is {stated[1]} wide and {stated[0]} high, but {image} is {size[1]} wide and "
            f"{size[0]} high{' after any EXIF rotation' * turned}: annotate the upright image, at "
            "its own size"
        )
