"""Image preprocessing, which matches timm's evaluation transform or a transformers processor."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.geometry import Geometry, centred_offset, shorter_side_size
from hvexport.runtime.tensor_spec import TensorSpec

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "str | Path | Image | np.ndarray"

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "lanczos", "box", "hamming")
CROP_MODES = ("center", "squash", "border", "letterbox", "shorter")
ANCHORS = ("center", "top-left")
MAX_PIXELS = 120_000_000

_CHOICES = {
    "crop_mode": CROP_MODES,
    "interpolation": INTERPOLATIONS,
    "anchor": ANCHORS,
    "to_multiple": ("down", "up", "pad"),
    "rounding": ("timm", "transformers"),
}
_VERSION_1_FIELDS = ("size", "mean", "std", "crop", "crop_mode", "interpolation")
_LUMA_WEIGHTS = (19595, 38470, 7471)  # Pillow's ITU-R 601 weights, in units of 1/65536


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop or pad, scale to 0..1 and normalise. Three means are RGB, and one is grey.

    Three values of `crop_mode` resize to `size / crop` and cut out the centre. They fit the short
    side (`center`), both sides (`squash`) or the long side (`border`). The other two keep the whole
    image and ignore `crop`: `letterbox` fits the long side and pads to `size`, and `shorter`
    resizes the short side to `min(size)`, so that the input's size follows the image's shape.
    """

    size: tuple[int, int] = (224, 224)
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    crop: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bicubic"
    fill: tuple[float, ...] = (114.0,)
    """The colour of the padding of `letterbox` and `shorter`, from 0 to 255."""
    anchor: str = "center"
    """Where the image lies within that padding."""
    max_side: int | None = None
    """With `shorter`, the image shrinks further if its long side would exceed this."""
    multiple: int = 1
    """With `shorter`, both sides of the input are multiples of this."""
    to_multiple: str = "down"
    """How they get there: by resizing `down` or `up`, or by padding (`pad`)."""
    rounding: str = "timm"
    """The library to follow where a crop's offset or a letterboxed side is not a whole number."""
    bgr: bool = False
    """Whether the input is blue, green, red. If so, `mean`, `std` and `fill` are in that order."""

    def __post_init__(self) -> None:
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean):
            raise InputError("mean and std each need one value per channel: 3 for RGB, 1 for grey")
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std) <= 0:
            raise InputError("mean and std must be finite, and std above 0")
        if max(self.mean) > 2:
            raise InputError(
                f"mean {self.mean} is not for pixels scaled to 0..1: divide mean and std by 255"
            )
        if not 0.1 <= self.crop <= 2:
            raise InputError(
                f"crop is the fraction of each side to keep, such as 0.875, not {self.crop}"
            )
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if len(self.fill) not in (1, len(self.mean)) or not all(0 <= v <= 255 for v in self.fill):
            raise InputError(
                f"fill takes one value from 0 to 255, or one for each channel, not {self.fill}"
            )
        if self.multiple < 1:
            raise InputError(f"multiple must be 1 or more, not {self.multiple}")
        if self.size_varies and self.max_side is not None and self.max_side < min(self.size):
            raise InputError(
                f"max_side {self.max_side} limits the longer side, so it cannot be below the "
                f"shorter side, {min(self.size)}"
            )

    def __str__(self) -> str:
        mean, std, fill = (
            " ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std, self.fill)
        )
        size, steps = f"{self.size[0]}x{self.size[1]}", [self.interpolation]
        if self.size_varies:
            size = f"with the shorter side {min(self.size)}"
            size += f" and the longer at most {self.max_side}" if self.max_side else ""
            if self.multiple > 1:
                how = "padded" if self.pads else f"rounded {self.to_multiple}"
                steps.append(f"{how} to a multiple of {self.multiple}")
        else:
            steps.append("letterbox" if self.pads else f"{self.crop_mode} crop {self.crop:g}")
        steps += [f"anchor {self.anchor}", f"fill {fill}"] if self.pads else []
        colour = "grey" if len(self.mean) == 1 else "BGR" if self.bgr else "RGB"
        return f"{colour} {size}, {', '.join(steps)}, mean {mean}, std {std}"

    @property
    def size_varies(self) -> bool:
        """Whether the input's size follows the image's, which needs a model of dynamic size."""
        return self.crop_mode == "shorter"

    @property
    def pads(self) -> bool:
        """Whether `fill` and `anchor` apply."""
        return self.crop_mode == "letterbox" or (self.size_varies and self.to_multiple == "pad")

    def to_json(self) -> dict[str, Any]:
        """Version 1, which older releases read, unless a newer field or mode is in use."""
        stored = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        newer = (item for item in fields(self) if item.name not in _VERSION_1_FIELDS)
        if self.pads or self.size_varies or any(getattr(self, f.name) != f.default for f in newer):
            return {"version": 2, **stored}
        return {"version": 1, **{name: stored[name] for name in _VERSION_1_FIELDS}}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Preprocessing":
        stored: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in data.items()
        }
        if (version := stored.pop("version", None)) not in (1, 2):
            raise InputError(f"preprocessing format {version} is not known here: upgrade hvexport")
        try:
            return cls(**stored)
        except TypeError as error:
            raise InputError(f"the stored preprocessing is damaged: {error}") from error

    def __call__(self, image: ImageSource) -> np.ndarray:
        """The float32 (C, H, W) input for a file, a Pillow image or a uint8 array."""
        return self.normalise(self._pixels(image))

    def sample(self, image: ImageSource, spec: TensorSpec[int | str]) -> np.ndarray:
        """One sample for this input: a camera frame (HWC) if it is uint8, and otherwise CHW."""
        array = self.frame(image) if spec.dtype == "uint8" else self(image)
        return array[None] if spec.batched else array

    def frame(self, image: ImageSource) -> np.ndarray:
        """The uint8 (H, W, C) image after resizing, and cropping or padding."""
        return self._pixels(image).round().astype(np.uint8)

    def geometry(self, height: int, width: int) -> Geometry:
        """Where an upright image of this size lies in the input."""
        resized, size = self._resized(height, width), self.size
        if self.size_varies:
            size = (
                resized[0] + -resized[0] % self.multiple,
                resized[1] + -resized[1] % self.multiple,
            )
        if self.pads and self.anchor == "top-left":
            return Geometry((height, width), resized, (0, 0), size)
        if self.rounding == "transformers" and not self.pads:
            top, left = (-((side - to) // 2) for side, to in zip(resized, size, strict=True))
        else:
            top, left = map(centred_offset, resized, size)
        return Geometry((height, width), resized, (top, left), size)

    def normalise(self, frames: np.ndarray) -> np.ndarray:
        """uint8 (..., H, W, C) to float32 (..., C, H, W)."""
        mean, std = (np.array(v, np.float32).reshape(-1, 1, 1) for v in (self.mean, self.std))
        pixels = np.moveaxis(frames, -1, -3).astype(np.float32, order="C")
        return np.asarray((pixels / np.float32(255) - mean) / std)

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The normalised values of black and white, each shaped (C, 1, 1)."""
        frames = np.array([0, 255], np.uint8).reshape(2, 1, 1, 1).repeat(len(self.mean), -1)
        black, white = self.normalise(frames)
        return black, white

    def check_tensor(self, tensor: np.ndarray, origin: str) -> None:
        """Refuses a float (..., C, H, W) tensor that this preprocessing could not have produced."""
        black, white = self.bounds
        overshoot = (white - black) / 10  # bicubic resizing in float rings past both ends
        outside = ((tensor < black - overshoot) | (tensor > white + overshoot)).mean()
        low, high, levels = float(tensor.min()), float(tensor.max()), tensor * 255
        unnormalised = bool(
            black.max() < -0.5 <= 0 <= low
            and low + 0.25 < high <= 1
            and np.allclose(levels, levels.round(), atol=1e-3)
            and len(np.unique(levels)) > 8
        )
        if outside > 0.05 + 2 / tensor.size**0.5 or unnormalised:
            raise InputError(
                f"{origin} holds values from {low:.3g} to {high:.3g}"
                f"{', in steps of 1/255' * unnormalised}, and the stated preprocessing ({self}) "
                f"gives {black.min():.3g} to {white.max():.3g}. Tensors must be preprocessed "
                "already: normalise them, or give the --mean and --std that the model expects"
            )

    def _pixels(self, image: ImageSource) -> np.ndarray:
        """The (H, W, C) input from 0 to 255. It is float32, since `fill` need not be whole."""
        pixels = read_pixels(image, len(self.mean))
        geometry = self.geometry(*pixels.shape[:2])
        if math.prod(geometry.resized) > MAX_PIXELS:
            height, width = geometry.image
            raise InputError(f"{_name(image)} is too narrow to resize ({width}x{height})")
        if geometry.resized != geometry.image:
            pixels = _resize(pixels, geometry.resized, self.interpolation)
        border = tuple(round(255 * v) if self.crop_mode == "border" else 0 for v in self.mean)
        return geometry.place(
            pixels[..., ::-1] if self.bgr else pixels, self.fill if self.pads else border
        )

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        """Each case rounds as the libraries do, since one pixel shifts the whole crop."""
        if self.size_varies:
            sides = shorter_side_size(height, width, min(self.size), self.max_side)
            height, width = map(self._rounded_to_multiple, sides)
            return height, width
        if self.pads:
            scale = min(self.size[0] / height, self.size[1] / width)
            whole = round if self.rounding == "timm" else math.floor
            return max(1, whole(height * scale)), max(1, whole(width * scale))
        to_height, to_width = (max(1, math.floor(side / self.crop)) for side in self.size)
        if self.crop_mode == "squash":
            return to_height, to_width
        if self.crop_mode == "center" and to_height == to_width:
            return shorter_side_size(height, width, to_height)
        pick = max if self.crop_mode == "border" else min
        ratio = pick(height / to_height, width / to_width)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def _rounded_to_multiple(self, side: int) -> int:
        if self.to_multiple == "down":
            return max(side - side % self.multiple, self.multiple)
        return side + -side % self.multiple if self.to_multiple == "up" else side


def read_pixels(image: ImageSource, channels: int = 3) -> np.ndarray:
    """The upright image as uint8 (H, W, channels), RGB or grey. An array needs no Pillow."""
    if not isinstance(image, np.ndarray):
        return np.atleast_3d(decode_image(image, "RGB" if channels == 3 else "L"))
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,)):
        raise InputError(
            "an image array must be uint8, and shaped (H, W, 3) for RGB or (H, W) for grey, "
            f"not {image.dtype} {image.shape}"
        )
    if not image.size:
        raise InputError(f"the image array is empty: its shape is {image.shape}")
    pixels = np.atleast_3d(image)
    if pixels.shape[2] > channels:
        grey = (pixels @ np.array(_LUMA_WEIGHTS, np.uint32) + (1 << 15)) >> 16
        return np.asarray(grey[..., None], np.uint8)
    return pixels if pixels.shape[2] == channels else pixels.repeat(channels, 2)


def _resize(pixels: np.ndarray, size: tuple[int, int], interpolation: str) -> np.ndarray:
    _require_pillow(f"resizing an image to {size[0]}x{size[1]}")
    from PIL import Image

    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    # Pillow 9.0 has no `Image.Resampling`, but every version has the filters in the module.
    return np.atleast_3d(image.resize(size[::-1], getattr(Image, interpolation.upper())))


def _require_pillow(purpose: str) -> None:
    try:
        import PIL  # noqa: F401
    except ImportError as error:
        raise InputError(f"{purpose} needs Pillow: pip install pillow") from error


def _name(image: ImageSource) -> str:
    return str(image) if isinstance(image, str | os.PathLike) else "the image"


def decode_image(image: ImageSource, mode: str = "RGB") -> "Image":
    """The upright image, in one of Pillow's modes."""
    _require_pillow("reading an image")
    from PIL import Image, ImageOps, UnidentifiedImageError

    if isinstance(image, np.ndarray):
        return Image.fromarray(read_pixels(image)).convert(mode)
    if not isinstance(image, str | os.PathLike | Image.Image):
        raise InputError(
            f"an image must be a path, a Pillow image or a uint8 array, not {type(image).__name__}"
        )
    too_large = f"{image} has over {MAX_PIXELS // 10**6} million pixels: shrink or remove it"
    try:
        if isinstance(image, Image.Image):
            upright = ImageOps.exif_transpose(image)
        else:
            with Path(image).open("rb") as file, warnings.catch_warnings():
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)
                opened = Image.open(file)
                if opened.width * opened.height > MAX_PIXELS:
                    raise InputError(too_large)
                upright = ImageOps.exif_transpose(opened)
        if upright.mode == "F":
            raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
        if upright.mode.startswith("I"):
            # Pillow would clip 16-bit grey at 255; it already takes the high byte of 16-bit colour.
            upright = Image.fromarray((np.asarray(upright).clip(0, 65535) >> 8).astype(np.uint8))
        elif upright.mode == "P":
            upright = upright.convert("RGBA")
        return upright.convert(mode)
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except UnidentifiedImageError as error:
        raise InputError(f"{image} is damaged or not an image: replace or remove it") from error
    except (OSError, ValueError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the image {image}: {cause}") from error
