"""Seeded inputs for a model: noise to trace and calibrate on, and flat regions to verify on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hvexport.data.synthetic import synthetic_images
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tensor_spec import Array, Feeds, InputSpec

Size = tuple[int, int]
_LETTERBOX_GREY = 114


@dataclass(frozen=True)
class Sampler:
    inputs: tuple[InputSpec, ...]
    examples: Feeds | None = None
    bounds: tuple[Array, Array] | None = None
    """The first input's range, for a model that refuses values outside it."""

    @property
    def size(self) -> Size | None:
        """The height and width of the first image."""
        image = next((spec for spec in self.inputs if spec.is_image), None)
        return None if image is None else (image.shape[-2], image.shape[-1])

    def follows_size(self, spec: InputSpec) -> bool:
        """Whether the input is an image or a mask that grows with the first image."""
        return len(spec.shape) > 2 and spec.shape[-2:] == self.size

    def noise(self, seed: int, batch: int | None = None, size: Size | None = None) -> Feeds:
        feeds = {}
        for index, spec in enumerate(self.inputs):
            shape = list(spec.shape)
            if batch and spec.batched:
                shape[0] = batch
            if size and self.follows_size(spec):
                shape[-2:] = size
            values = self._values(spec, shape, (seed + 1_000_003 * index) % 2**32)
            feeds[spec.name] = np.asarray(values, spec.dtype)
        return self._bounded(feeds)

    def flat(
        self, seed: int, batch: int | None, preprocessing: Preprocessing | None
    ) -> list[Feeds]:
        """Inputs with what noise lacks: equal neighbours, exact zeros and fully masked windows.

        The first sample is letterboxed, with a black and a white patch. The second is padded with
        zeros at the bottom and right. A mask has one value in its last half and the other value
        elsewhere, and two more samples fill it with each value.
        """
        has_masks = any(self._mask_values(spec) is not None for spec in self.inputs)
        samples = []
        for variant in range(4 if has_masks else 2):
            feeds = self.noise(seed + variant, batch)
            for spec in self.inputs:
                array, own = feeds[spec.name], preprocessing if spec is self.inputs[0] else None
                if (values := self._mask_values(spec)) is not None:
                    array[...] = values[variant % 2]
                    if variant < 2 and array.ndim > spec.batched:
                        array[..., _far_end(array.shape[-1])] = values[1 - variant % 2]
                elif spec.is_image or own:
                    flatten_image(array, own, letterbox=variant % 2 == 0)
                elif not self._has_example(spec) and array.ndim > spec.batched:
                    array[..., _far_end(array.shape[-1])] = 0
            samples.append(self._bounded(feeds))
        return samples

    def _values(self, spec: InputSpec, shape: Sequence[int], seed: int) -> Array:
        random = np.random.RandomState(seed)
        if spec.dtype == "uint8" and self._mask_values(spec) is None:
            return random.randint(0, 256, shape)
        if np.dtype(spec.dtype).kind != "f" or self._has_example(spec):
            if (values := self._mask_values(spec)) is not None:
                return np.asarray(values[random.randint(0, 2, shape)])
            if not spec.is_image and not self.follows_size(spec):
                return self._like_example(spec, shape, random)
        if not spec.is_image and not self._has_example(spec):
            return random.standard_normal(shape)
        images = synthetic_images([1, 1, *shape][-4:] if len(shape) < 5 else shape[-4:], seed)
        images = np.broadcast_to(images[(0,) * (4 - len(shape))], shape)
        if self._has_example(spec) and (example := self._example(spec)).min() >= 0:
            return np.asarray((images / 5 + 0.5).clip(0, 1) * example.max())
        return images.copy()

    def _like_example(
        self, spec: InputSpec, shape: Sequence[int], random: np.random.RandomState
    ) -> Array:
        """Boxes, indices and sizes must stay valid, so they move only a little from the example."""
        values = np.resize(self._example(spec), shape)
        if values.dtype.kind != "f":
            return values
        columns = tuple(range(values.ndim - 1))
        whole = (values == values.round()).all(columns)  # such as the batch index of a region
        return np.where(whole, values, values * random.uniform(0.9, 1))

    def _mask_values(self, spec: InputSpec) -> Array | None:
        """The two values of a mask, or None for any other input."""
        kind = np.dtype(spec.dtype).kind
        if self._has_example(spec):
            values = np.unique(self._example(spec))
            if len(values) == 2 and 0 in values and (values.sum() == 1 or values[0] < -99):
                return values
            if kind != "b":
                return None
        # 0 and 1 are valid as indices, masks and flags alike.
        if kind in "bi":
            return np.array([0, 1], spec.dtype)
        plane = spec.shape[spec.batched : -2] in ((), (1,)) and self.follows_size(spec)
        return np.array([0, 1], spec.dtype) if plane and spec is not self.inputs[0] else None

    def _has_example(self, spec: InputSpec) -> bool:
        """An example of all zeros or all ones does not count: it is a placeholder for a shape."""
        if self.examples is None:
            return False
        example = self._example(spec)
        return not ((example == 0).all() or (example == 1).all()) or not example.size

    def _example(self, spec: InputSpec) -> Array:
        assert self.examples is not None
        return self.examples[spec.name]

    def _bounded(self, feeds: Feeds) -> Feeds:
        name = self.inputs[0].name
        return feeds if self.bounds is None else feeds | {name: feeds[name].clip(*self.bounds)}


def flatten_image(image: Array, preprocessing: Preprocessing | None, letterbox: bool) -> None:
    """Paints flat regions into an image, in place."""
    planes = np.moveaxis(image, -1, -3) if image.dtype == np.uint8 and preprocessing else image
    height, width = planes.shape[-2:]
    if not letterbox:
        planes[..., _far_end(height), :] = planes[..., _far_end(width)] = 0
        return
    black, white = (0, 255) if image.dtype == np.uint8 else (-1.0, 1.0)
    if preprocessing and image.dtype != np.uint8:
        black, white = preprocessing.bounds  # type: ignore[assignment]
    border = height // 4
    planes[..., : width // 4], planes[..., width - width // 8 :] = black, white
    grey = black + (white - black) * _LETTERBOX_GREY / 255
    planes[..., :border, :] = planes[..., height - border :, :] = grey


def _far_end(length: int) -> slice:
    return slice(length - length // 2, None)
