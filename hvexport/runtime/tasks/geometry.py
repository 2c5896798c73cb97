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

    def boxes_in_image(self, boxes: Array) -> Array:
        """Converts (x1, y1, x2, y2) boxes from the input's pixels to the image's."""
        scale = np.divide(self.image, self.resized)
        return np.asarray((boxes - np.tile(self.offset[::-1], 2)) * np.tile(scale[::-1], 2))

    def positions_in_map(self, axis: int, length: int) -> Array:
        """The centre of each image row (axis 0) or column (1), in a map that spans the input.

        The map has `length` cells along that axis, and cell `i` covers `i` to `i + 1`.
        """
        centres = (np.arange(self.image[axis]) + 0.5) * (self.resized[axis] / self.image[axis])
        return (centres + self.offset[axis]) * (length / self.input[axis])
