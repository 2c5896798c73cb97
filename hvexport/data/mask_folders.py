"""Telling mask files from images, and finding each image's mask."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from hvexport.data.annotations import open_image
from hvexport.data.image_lists import IMAGE_SUFFIXES
from hvexport.data.layouts import Layout, Pair, by_folder, entries
from hvexport.runtime.errors import InputError

_MASK = r"mask|label|seg|segmentation|gt|ann|anno|annotation"
_IMAGE = r"image|img|rgb|sat"
_AFFIX = re.compile(
    rf"^({_MASK}|{_IMAGE})[_-]?(?=.)"
    rf"|[_. -]({_MASK}|{_IMAGE}|l|leftimg8bit|gtfine_labeltrainids|jpe?g|png)$"
)
_MASK_SUFFIX = re.compile(rf"[_. -]({_MASK})$", re.IGNORECASE)
_INSTANCES = re.compile("object|instance", re.IGNORECASE)
_FILES_TO_INSPECT = 4


def _key(file: Path) -> str:
    """What `img_01.jpg`, `mask_01.png` and `img_01_mask.png` have in common."""
    return _AFFIX.sub("", file.stem.lower())


def _looks_like_mask(file: Path) -> bool:
    """Whether the file is made of flat regions, as a photograph is not."""
    try:
        with open_image(file) as image:
            pixels = np.atleast_3d(np.asarray(image))
            # JPEG adds shades at the edges of a black and white mask.
            if image.format == "JPEG":
                return bool(((pixels < 8) | (pixels > 247)).mean() > 0.95 and _is_grey(pixels))
    except InputError:
        return False
    changes = (pixels[:, 1:] != pixels[:, :-1]).any(-1)
    return bool(changes.sum() <= 0.2 * changes.size)


def _is_grey(pixels: np.ndarray) -> bool:
    return bool((pixels == pixels[..., :1]).all())


def _look_like_pairs(pairs: Sequence[tuple[Path, Path]]) -> bool:
    """Whether these are (image, mask) pairs, and not two photographs with similar names."""
    some = pairs[:_FILES_TO_INSPECT]
    are_masks = all(_looks_like_mask(mask) for _, mask in some)
    return are_masks and not all(_looks_like_mask(image) for image, _ in some)


def _images_in(folder: Path) -> list[Path]:
    return [file for file in entries(folder) if file.suffix.lower() in IMAGE_SUFFIXES]


class _MaskFolder:
    def __init__(self, pair: Pair) -> None:
        self.pair, self.files = pair, _images_in(pair.labels)
        self._by_stem: dict[str, list[Path]] = {}
        self._by_key: dict[str, list[Path]] = {}
        for file in self.files:
            self._by_stem.setdefault(file.stem, []).append(file)
            self._by_key.setdefault(_key(file), []).append(file)

    def masks_of(self, image: Path) -> list[Path]:
        return self._by_stem.get(image.stem) or self._by_key.get(_key(image), [])

    @cached_property
    def holds_masks(self) -> bool:
        images = _images_in(self.pair.images) if self.files else []
        pairs = [(image, mask) for image in images for mask in self.masks_of(image)]
        if self.pair.is_conventional and images:
            return bool(pairs) or all(map(_looks_like_mask, self.files[:_FILES_TO_INSPECT]))
        return _look_like_pairs(pairs)


def _masks_among(files: Sequence[Path]) -> dict[Path, Path]:
    """By image, the masks that share its folder: `a_mask.png` or `a.png` beside `a.jpg`."""
    by_stem: dict[str, Path] = {}
    for file in sorted(files, key=lambda file: file.suffix.lower() == ".png"):
        by_stem.setdefault(file.stem, file)
    owners = ((by_stem.get(_MASK_SUFFIX.sub("", file.stem), file), file) for file in files)
    pairs = [(image, mask) for image, mask in owners if image != mask]
    return dict(pairs) if _look_like_pairs(pairs) else {}


def without_masks(files: Sequence[Path]) -> list[Path]:
    """These image files, less those that are the masks of other images."""
    layout, masks = Layout(), set()
    for folder, group in by_folder(files).items():
        if any(_MaskFolder(pair).holds_masks for pair in layout.image_folders(folder)):
            masks.update(group)
        else:
            masks.update(_masks_among(group).values())
    return [file for file in files if file not in masks]


def find_masks(images: Sequence[Path]) -> dict[Path, Path] | None:
    """Each image's mask file, or None if the dataset has no masks."""
    layout, masks, has_masks = Layout(), {}, False
    for folder, group in by_folder(images).items():
        pairs = [p for p in layout.label_folders(folder) if not _INSTANCES.search(p.labels.name)]
        found = [one for one in map(_MaskFolder, pairs) if one.holds_masks]
        found = [one for one in found if one.pair.is_conventional] or found
        beside = {} if found else _masks_among(_images_in(folder))
        has_masks = has_masks or bool(found or beside)
        for image in group:
            files = [file for one in found for file in one.masks_of(image)]
            if len(files) > 1:
                raise InputError(
                    f"{files[0]} or {files[1]} could be the mask of {image}: remove one, or give a "
                    "list with `IMAGE MASK` on each line"
                )
            if mask := files[0] if files else beside.get(folder / image.name):
                masks[image] = mask
    missing = [image for image in images if image not in masks]
    if has_masks and missing:
        raise InputError(
            f"{len(missing)} of {len(images)} images have no mask, such as {missing[0]}: add "
            f"{missing[0].stem}.png to the masks, or give a list of the images that have one"
        )
    return masks or None
