"""Where an image lies in the model's input, so that results map back to the image's own pixels."""

from dataclasses import dataclass

import numpy as np

from hvexport.runtime.tensor_spec import Array


@dataclass(frozen=True)
class Geometry:
    """Each pair is (height, width) or (top, left), in pixels."""

    image: tuple[int, int]
    """After any EXIF rotation."""
    resized: tuple[int, int]
    offset: tuple[int, int]
    """Of the resized image in the input: positive for padding, and negative for a crop."""
    input: tuple[int, int]

    def place(self, pixels: Array, fill: tuple[float, ...]) -> Array:
        """The float32 (H, W, C) input, which holds the resized image and `fill` around it."""
        canvas = np.full((*self.input, pixels.shape[2]), fill, np.float32)
        top, left = self.offset
        kept = pixels[max(-top, 0) : self.input[0] - top, max(-left, 0) : self.input[1] - left]
        canvas[max(top, 0) :, max(left, 0) :][: kept.shape[0], : kept.shape[1]] = kept
        return canvas

    def boxes_in_image(self, boxes: Array) -> Array:
        """Converts (x1, y1, x2, y2) boxes from the input's pixels to the image's."""
        scale = np.divide(self.image, self.resized)
        return np.asarray((boxes - np.tile(self.offset[::-1], 2)) * np.tile(scale[::-1], 2))

    def positions_in_map(self, axis: int, length: int) -> Array:
        """The centre of each image row (axis 0) or column (1), in a map that spans the input.

        The map has `length` cells along that axis, and cell `i` covers `i` to `i + 1`.
        """
        centres = (np.arange(self.image[axis]) + 0.5) * (self.resized[axis] / self.image[axis])
        return np.asarray((centres + self.offset[axis]) * (length / self.input[axis]))


def centred_offset(side: int, target: int) -> int:
    """Rounded as torchvision's centre crop rounds it."""
    return (target - side) // 2 if target > side else -round((side - target) / 2)


def shorter_side_size(
    height: int, width: int, shorter: int, max_side: int | None = None
) -> tuple[int, int]:
    """The size with that shorter side, or a smaller one if the longer would exceed `max_side`.

    It rounds as torchvision does, and with `max_side` as transformers' processor for DETR does.
    """
    short, long = sorted((height, width))
    too_long = max_side is not None and long / short * shorter > max_side
    exact = max_side * short / long if max_side and too_long else shorter
    if round(exact) == short:
        return height, width
    sides = max(1, round(exact)), int(exact * long / short)
    return sides if height <= width else sides[::-1]
