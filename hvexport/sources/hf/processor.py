"""The `Preprocessing` that equals an image processor.

Processors read the same settings in different ways. So the settings only suggest candidates, and
the one that is taken gives the processor's own pixels on images of several shapes.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tensor_spec import Array

# Landscape, portrait, square and long, with sides that make each rounding rule show.
_PROBE_SIZES = ((97, 131), (150, 101), (64, 64), (41, 173), (113, 89))
# A few float32 roundings, and far less than the 1/255 of one grey level.
_TOLERANCE = 1e-5
_USUAL_CROP = 0.875
_YOLOS_MULTIPLE = 16


class UnsupportedStep(Exception):
    """The processor does something that `Preprocessing` cannot. The message says what."""


def colour_steps(processor: Any, channels: int) -> Preprocessing:
    """The processor's mean, std, channel order and interpolation, with the image squashed."""

    def response(*colour: int) -> Array:
        values = _run(processor, np.full((64, 64, channels), colour[:channels], np.uint8))[0]
        return np.asarray(values[:, values.shape[1] // 2, values.shape[2] // 2], np.float64)

    black, white = response(0, 0, 0), response(255, 255, 255)
    if len(black) != channels or (white <= black).any():
        raise UnsupportedStep("changes colours other than by a mean and a standard deviation")
    std = _as_stated(1 / (white - black), getattr(processor, "image_std", None))
    mean = _as_stated(-black / (white - black), getattr(processor, "image_mean", None))
    resample = getattr(processor, "resample", None)
    interpolation = "bilinear" if resample is None else Image.Resampling(resample).name.lower()
    colour = (200, 90, 30)[:channels]
    levels = response(*colour) * std + mean
    for bgr in (False, True):
        if np.allclose(levels, np.divide(colour[:: -1 if bgr else 1], 255), 0, _TOLERANCE):
            return Preprocessing(
                mean=mean,
                std=std,
                crop=1.0,
                crop_mode="squash",
                interpolation=interpolation,
                bgr=bgr,
            )
    raise UnsupportedStep("changes colours other than by a mean and a standard deviation")


def with_geometry(colours: Preprocessing, processor: Any, inputs: Collection[str]) -> Preprocessing:
    """Adds the processor's resizing, cropping and padding. `inputs` are those of the model."""
    random = np.random.default_rng(0)
    images = [random.integers(0, 256, (*s, len(colours.mean)), np.uint8) for s in _PROBE_SIZES]
    expected, masks = zip(*(_run(processor, image) for image in images), strict=True)
    if "pixel_mask" in inputs and any(mask is not None and not mask.all() for mask in masks):
        raise UnsupportedStep("pads images, and marks the padding in a second input, pixel_mask")
    sizes = [values.shape[1:] for values in expected]
    base = replace(colours, rounding="transformers")
    fixed = len(set(sizes)) == 1
    for candidate in _fixed(base, processor, sizes[0]) if fixed else _varying(base, processor):
        if [candidate.geometry(*size).input for size in _PROBE_SIZES] == sizes and all(
            (np.abs(candidate(image) - values).max((1, 2)) * candidate.std).max() < _TOLERANCE
            for image, values in zip(images, expected, strict=True)
        ):
            squashed = candidate.crop_mode == "squash" and candidate.crop == 1
            return replace(colours, size=candidate.size) if squashed else candidate
    steps = [name for name, on in vars(processor).items() if on is True]
    raise UnsupportedStep(f"resizes, crops or pads in a way of its own ({', '.join(steps)})")


def _run(processor: Any, pixels: Array) -> tuple[Array, Array | None]:
    """The (C, H, W) values for one image, and any mask of its padding."""
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    result = processor(images=image, return_tensors="np")
    values = result.get("pixel_values")
    if values is None or values.ndim != 4 or len(values) != 1:
        raise UnsupportedStep("cuts an image into patches or several crops")
    return values[0], result.get("pixel_mask")


def _as_stated(measured: Array, stated: Any) -> tuple[float, ...]:
    """The stated values where they agree, since the measured ones carry rounding errors."""
    if np.size(stated) in (1, len(measured)) and stated is not None:
        values = np.broadcast_to(stated, measured.shape)
        if np.allclose(measured, values, 1e-6, 1e-7):
            return tuple(map(float, values))
    return tuple(float(f"{value:.7g}") + 0.0 for value in measured)


def _setting(processor: Any, key: str) -> int | None:
    value: int | None = (getattr(processor, "size", None) or {}).get(key)
    return value


def _paddings(base: Preprocessing) -> Iterator[Preprocessing]:
    """Zeros added after normalising have the mean's colour, and those added before are black."""
    mean = tuple(255 * value for value in base.mean)
    for fill, anchor in product((mean, (0.0,)), ("top-left", "center")):
        if 0 <= min(fill) <= max(fill) <= 255:
            yield replace(base, fill=fill, anchor=anchor)


def _fixed(base: Preprocessing, processor: Any, size: tuple[int, ...]) -> Iterator[Preprocessing]:
    base = replace(base, size=(size[0], size[1]))
    stated = [side for key in ("shortest_edge", "height") if (side := _setting(processor, key))]
    shares = (1, getattr(processor, "crop_pct", None) or _USUAL_CROP)
    resized = dict.fromkeys([size[0], *(int(s / share) for s, share in product(stated, shares))])
    for side, mode in product(resized, ("squash", "center")):
        crop = size[0] / side
        if math.floor(size[0] / crop) < side:  # the division rounded up
            crop = math.nextafter(crop, 0)
        if 0.1 <= crop <= 2:
            yield replace(base, crop=crop, crop_mode=mode)
    yield from _paddings(replace(base, crop_mode="letterbox"))


def _varying(base: Preprocessing, processor: Any) -> Iterator[Preprocessing]:
    if (side := _setting(processor, "shortest_edge")) is None:
        return
    longest = _setting(processor, "longest_edge")
    base = replace(base, size=(side, side), crop_mode="shorter", max_side=longest)
    yield base
    multiple = getattr(processor, "size_divisor", None) or _YOLOS_MULTIPLE
    yield from (replace(base, multiple=multiple, to_multiple=way) for way in ("down", "up"))
    yield from _paddings(replace(base, multiple=multiple, to_multiple="pad"))
