"""Drawing boxes and masks with Pillow, which is imported on use."""

import colorsys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from hvexport.runtime.tasks.preprocessing import ImageSource, decode_image
from hvexport.runtime.tensor_spec import Array
from hvexport.runtime.text import one_line

if TYPE_CHECKING:
    from PIL.Image import Image

_GOLDEN_RATIO = 0.618034  # as a step in hue, it keeps neighbouring classes far apart
_MOST_LABELS = 10  # more would cover the picture


def copy_of(image: ImageSource) -> "Image":
    return decode_image(image).copy()


def with_boxes(image: ImageSource, boxes: Array, class_ids: Array, texts: Sequence[str]) -> "Image":
    from PIL import ImageDraw

    canvas = copy_of(image)
    line, pen = max(1, max(canvas.size) // 300), ImageDraw.Draw(canvas)
    inside = np.clip(boxes, 0, np.tile(canvas.size, 2) - 1).tolist()
    # In reverse, so that the most confident is on top.
    drawn = list(zip(inside, map(_colour, class_ids), texts, strict=True))[::-1]
    for (left, top, right, bottom), colour, _ in drawn:
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=line)
    for (left, top, _, _), colour, text in drawn[-_MOST_LABELS:]:
        _write(canvas, (left, top), text, colour)
    return canvas


def with_mask(image: ImageSource, mask: Array, class_ids: Array, labels: Sequence[str]) -> "Image":
    from PIL import Image

    colours = Image.fromarray(_palette(int(mask.max()) + 1)[mask])
    grey = decode_image(image, "L").convert("RGB")  # so that the colours match the legend
    canvas, top = Image.blend(grey, colours, 0.5), 0.0
    for class_id, label in zip(class_ids[:_MOST_LABELS], labels, strict=False):
        top = _write(canvas, (0, top), label, _colour(class_id))
    return canvas


def mask_image(mask: Array) -> "Image":
    """A palette image of the class indices, or a 16-bit grey one for over 255 classes.

    A pixel with no class gets the highest value.
    """
    from PIL import Image

    if mask.max() >= 255:
        return Image.fromarray(mask.astype(np.uint16))
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette(_palette(255).tobytes())
    return image


def _palette(classes: int) -> Array:
    """A colour for each class, and then black, which index -1 selects."""
    return np.array([*map(_colour, range(classes)), (0, 0, 0)], np.uint8)


def _colour(class_id: int) -> tuple[int, ...]:
    hue = (0.6 + class_id * _GOLDEN_RATIO) % 1
    return tuple(round(255 * v) for v in colorsys.hsv_to_rgb(hue, 0.45 + class_id % 3 / 8, 1))


def _write(canvas: "Image", at: tuple[float, float], text: str, colour: tuple[int, ...]) -> float:
    """Writes `text` on a patch of `colour`, and returns the patch's lower edge."""
    from PIL import ImageDraw, ImageFont

    pen, size = ImageDraw.Draw(canvas), max(10, max(canvas.size) // 36)
    text = f" {one_line(text)} "
    try:
        font = ImageFont.load_default(size)
    except TypeError:  # before Pillow 10.1 there is one small font, which has only Latin-1
        font, size = ImageFont.load_default(), 10
        text = text.encode("latin-1", "replace").decode("latin-1")
    width = pen.textlength(text, font)
    left, bottom = max(0, min(at[0], canvas.width - width)), at[1] + 1.25 * size
    pen.rectangle((left, at[1], left + width, bottom), fill=colour)
    pen.text((left, at[1]), text, fill="black", font=font)
    return bottom
