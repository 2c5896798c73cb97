"""Image preprocessing, which matches timm's evaluation transform."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.geometry import Geometry
from hvexport.runtime.tensor_spec import TensorSpec

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "str | Path | Image"

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "lanczos", "box", "hamming")
CROP_MODES = ("center", "squash", "border")
MAX_PIXELS = 120_000_000

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `size / crop`, cut out the centre, scale to 0..1 and normalise.

    `crop_mode` says what is resized to fit: the short side (`center`), both sides (`squash`) or
    the long side (`border`). A mean of three values means RGB, and of one value grey.
    """

    size: tuple[int, int] = (224, 224)
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    crop: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bicubic"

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
        for name, choices in (("crop_mode", CROP_MODES), ("interpolation", INTERPOLATIONS)):
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")

    def __str__(self) -> str:
        mean, std = (" ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        return (
            f"{'RGB' if len(self.mean) == 3 else 'grey'} {self.size[0]}x{self.size[1]}, "
            f"{self.interpolation}, {self.crop_mode} crop {self.crop:g}, mean {mean}, std {std}"
        )

    def to_json(self) -> dict[str, Any]:
        fields = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        return {"version": _FORMAT_VERSION, **fields}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Preprocessing":
        fields: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in data.items()
        }
        if (version := fields.pop("version", None)) != _FORMAT_VERSION:
            raise InputError(f"preprocessing format {version} is not known here: upgrade hvexport")
        try:
            return cls(**fields)
        except TypeError as error:
            raise InputError(f"the stored preprocessing is damaged: {error}") from error

    def __call__(self, image: ImageSource) -> np.ndarray:
        """The float32 (C, H, W) input for a file or a Pillow image."""
        return self.normalise(self.frame(image))

    def sample(self, image: ImageSource, spec: TensorSpec[int | str]) -> np.ndarray:
        """One sample for this input: a camera frame (HWC) if it is uint8, and otherwise CHW."""
        array = self.frame(image) if spec.dtype == "uint8" else self(image)
        return array[None] if spec.batched else array

    def frame(self, image: ImageSource) -> np.ndarray:
        """The uint8 (H, W, C) image after resizing and cropping."""
        from PIL import Image

        decoded = decode_image(image, "RGB" if len(self.mean) == 3 else "L")
        geometry = self.geometry(decoded.height, decoded.width)
        height, width = geometry.resized
        if height * width > MAX_PIXELS:
            raise InputError(f"{image} is too narrow to resize ({decoded.width}x{decoded.height})")
        resized = decoded.resize((width, height), Image.Resampling[self.interpolation.upper()])
        fill = tuple(round(255 * v) if self.crop_mode == "border" else 0 for v in self.mean)
        canvas = Image.new(resized.mode, self.size[::-1], fill)
        canvas.paste(resized, geometry.offset[::-1])
        return np.array(canvas).reshape(*self.size, -1)

    def geometry(self, height: int, width: int) -> Geometry:
        """Where an upright image of this size lies in the input."""
        resized = self._resized(height, width)
        top, left = map(_offset, resized, self.size)
        return Geometry((height, width), resized, (top, left), self.size)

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

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        """Each case rounds as timm and torchvision do, since one pixel shifts the whole crop."""
        to_height, to_width = (max(1, math.floor(side / self.crop)) for side in self.size)
        if self.crop_mode == "squash":
            return to_height, to_width
        if self.crop_mode == "center" and to_height == to_width:
            short = min(height, width)
            return int(to_height * height / short), int(to_width * width / short)
        pick = max if self.crop_mode == "border" else min
        ratio = pick(height / to_height, width / to_width)
        return max(1, round(height / ratio)), max(1, round(width / ratio))


def _offset(side: int, target: int) -> int:
    return (target - side) // 2 if target > side else -round((side - target) / 2)


def decode_image(image: ImageSource, mode: str = "RGB") -> "Image":
    """The upright image, in one of Pillow's modes."""
    from PIL import Image, ImageOps, UnidentifiedImageError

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
