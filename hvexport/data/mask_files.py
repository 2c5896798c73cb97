"""Mask files, read as the model's class for each pixel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from hvexport.data.annotations import check_size, open_image, upright_size
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.ground_truth import IGNORED
from hvexport.runtime.tensor_spec import Array

_WHITE = (255, 65535)
_JPEG_NOISE = 48


def _read_values(file: Path) -> Array:
    from PIL import ImageOps

    with open_image(file) as image:
        is_lossy, values = image.format == "JPEG", np.asarray(ImageOps.exif_transpose(image))
    if values.ndim == 3:
        colours = values[..., : 3 if values.shape[-1] > 2 else 1]  # without alpha
        if np.ptp(colours, axis=-1).max() > _JPEG_NOISE * is_lossy:
            raise InputError(
                f"{file} is a colour image, and its colours do not say which class is which: save "
                "the class indices as a grey or palette PNG"
            )
        values = values[..., 0]
    if is_lossy:
        greys = (values > _JPEG_NOISE) & (values < 255 - _JPEG_NOISE)
        if 0 < values.max() < 128 or greys.mean() > 0.1:
            raise InputError(f"{file} is a JPEG, which changes class indices: save masks as PNG")
        values = np.where(values < 128, 0, 255)
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise InputError(f"{file} holds fractions: save the class indices as a grey or palette PNG")
    return values.astype(np.int32)


@dataclass
class MaskFiles:
    masks: Mapping[Path, Path] = field(repr=False)
    """By image. What a value means is decided from all of them, so that every slice agrees."""

    def mask_reader(
        self, classes: int | None, names: Sequence[str] | None, ignore_index: int
    ) -> Callable[[Path, tuple[int, int]], Callable[[], Array]]:
        count = classes or len(names or ())
        count = 2 if count == 1 else count  # one logit, for the object against its background

        def loader(image: Path, size: tuple[int, int]) -> Callable[[], Array]:
            mask = self.masks[image]
            check_size(f"the mask {mask}", upright_size(mask), image, size)
            return partial(self._load, mask, count, ignore_index)

        return loader

    def _load(self, file: Path, classes: int, ignore_index: int) -> Array:
        """`classes` is 0 if it is not known."""
        values = _read_values(file)
        if classes <= 2 and values.max() in _WHITE and self._is_black_and_white:
            return (values > 0).astype(np.int32)
        ignored = values == ignore_index
        wrong = ~ignored & ((values < 0) | (values >= (classes or np.inf)))
        if wrong.any():
            raise InputError(
                f"{file} holds the value {values[wrong].max()}, which is neither one of the "
                f"model's {classes} classes nor the ignore index, {ignore_index}: save class "
                "indices from 0, or give --task-arg ignore_index=N or reduce_labels=true"
            )
        return np.where(ignored, IGNORED, values)

    @cached_property
    def _is_black_and_white(self) -> bool:
        return all(np.isin(_read_values(file), (0, *_WHITE)).all() for file in self.masks.values())
