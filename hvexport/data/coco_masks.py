"""COCO's polygons and run-length encodings, drawn as a map of classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.ground_truth import IGNORED
from hvexport.runtime.tensor_spec import Array


def draw_mask(
    annotations: Sequence[Mapping[str, Any]],
    size: tuple[int, int],
    indices: Mapping[int, int],
    background: int,
    origin: str,
) -> Array:
    """Each pixel's class. Crowds, and the boxes of objects with no outline, are `IGNORED`.

    Where objects overlap the smaller one wins, since a tie lies on a person and a cup on a table.
    """
    mask = np.full(size, background, np.int32)
    layers = []
    for entry in annotations:
        if entry["category_id"] in indices:
            pixels = np.flatnonzero(_region(entry, size, origin))
            ignored = entry["iscrowd"] or not entry.get("segmentation")
            layers.append((IGNORED if ignored else indices[entry["category_id"]], pixels))
    for label, pixels in sorted(layers, key=lambda layer: (layer[0] != IGNORED, -len(layer[1]))):
        mask.flat[pixels] = label
    return mask


def outline_box(annotation: Mapping[str, Any], size: tuple[int, int], origin: str) -> list[int]:
    """The (x, y, width, height) of an object that has no `bbox`."""
    rows, columns = np.nonzero(_region(annotation, size, origin))
    if not len(rows):
        raise InputError(f"{origin}: an object has no bbox and no segmentation: remove it")
    return list(map(int, (columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1)))


def _region(annotation: Mapping[str, Any], size: tuple[int, int], origin: str) -> Array:
    outline = annotation.get("segmentation")
    if not outline and annotation["bbox"]:
        x, y, width, height = annotation["bbox"]
        outline = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    try:
        if isinstance(outline, dict):
            return _run_lengths(outline, size)
        return _polygons(outline or [], size)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{origin}: a segmentation is not in COCO's format: {error}") from error


def _run_lengths(encoding: Mapping[str, Any], size: tuple[int, int]) -> Array:
    if tuple(encoding["size"]) != size:
        raise ValueError(f"its size is {encoding['size']}, and the image's is {list(size)}")
    counts = encoding["counts"]
    counts = _decompress(counts) if isinstance(counts, str) else counts
    if sum(counts) != size[0] * size[1] or min(counts) < 0:
        raise ValueError("its counts do not add up to the number of pixels")
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(size, order="F")


def _decompress(text: str) -> list[int]:
    """The run lengths, which pycocotools hides: it leaves the pixels after a cut string unset.

    Each is signed, in groups of five bits, and from the fourth on is a difference from two back.
    """
    counts: list[int] = []
    value = shift = 0
    for code in (ord(character) - ord("0") for character in text):
        value, shift = value | (code & 0x1F) << shift, shift + 5
        if not code & 0x20:
            value -= bool(code & 0x10) << shift
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _polygons(outline: Sequence[Any], size: tuple[int, int]) -> Array:
    nested = outline if outline and isinstance(outline[0], list) else [outline]
    # pycocotools would take two points for a box, and allocates by the length of each edge.
    polygons = [np.array(points, np.float64).reshape(-1, 2) for points in nested]
    polygons = [points for points in polygons if len(points) > 2]
    if not polygons:
        return np.zeros(size, np.uint8)
    if not all((np.abs(points) <= 10 * max(size)).all() for points in polygons):
        raise ValueError("a polygon lies far outside the image")
    api = _mask_api()
    merged = api.merge(api.frPyObjects([points.ravel().tolist() for points in polygons], *size))
    return _run_lengths({"size": size, "counts": merged["counts"].decode()}, size)


def _mask_api() -> Any:
    try:
        from pycocotools import mask
    except ImportError as error:
        raise InputError("COCO masks need pycocotools: pip install pycocotools") from error
    return mask
