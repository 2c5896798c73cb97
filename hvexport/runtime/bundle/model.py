"""A bundle's selected model as a function."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hvexport.runtime.backends.registry import check_threads
from hvexport.runtime.backends.session import Session
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.bundle.loading import open_best
from hvexport.runtime.bundle.manifest import Candidate, Manifest
from hvexport.runtime.errors import CheckFailed, InputError
from hvexport.runtime.tasks.base import Request, batch_row
from hvexport.runtime.tasks.preprocessing import ImageSource, Preprocessing, read_pixels
from hvexport.runtime.tasks.results import Result
from hvexport.runtime.tensor_spec import Array, TensorSpec, converts_exactly


class Model:
    """Call it with preprocessed arrays. Returns an array, or a tuple for several outputs.

    A model with one input and a fixed batch size takes any number of images, and runs them one
    batch at a time.
    """

    def __init__(self, manifest: Manifest, candidate: Candidate, session: Session) -> None:
        self.manifest, self.candidate, self.session = manifest, candidate, session
        self.labels, self.preprocessing = manifest.labels, manifest.preprocessing
        self.task = manifest.task
        first = manifest.inputs[0]
        self._simple = len(manifest.inputs) == len(manifest.outputs) == 1
        self._dtype = np.dtype(first.dtype)
        self._known_shape: tuple[int, ...] | None = None
        batch = first.shape[:1]
        alone = len(manifest.inputs) == 1 and first.batched
        splits = alone and all(o.shape[:1] == batch for o in manifest.outputs)
        self.fixed_batch = batch[0] if splits and batch and isinstance(batch[0], int) else None

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if self._simple and len(inputs) == 1 and not named:
            x = inputs[0]
            if type(x) is np.ndarray and x.shape == self._known_shape and x.dtype == self._dtype:
                return self.session.infer(inputs)[0]
        names = [spec.name for spec in self.manifest.inputs]
        if len(inputs) + len(named) != len(names):
            raise InputError(f"the model takes {len(names)} input(s): {', '.join(names)}")
        outputs = tuple(self.run(dict(zip(names, inputs, strict=False)) | named).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Outputs by name, for inputs by name."""
        arrays = {spec.name: self._checked(spec, feeds) for spec in self.manifest.inputs}
        name, first = next(iter(arrays.items()))
        if self.fixed_batch is None or len(first) == self.fixed_batch:
            outputs = self.session.run(arrays)
            self._known_shape = first.shape
            return {spec.name: outputs[spec.name] for spec in self.manifest.outputs}
        batches = math.ceil(len(first) / self.fixed_batch)
        padded = first[np.arange(batches * self.fixed_batch) % len(first)]
        parts = [self.session.run({name: part}) for part in np.split(padded, batches)]
        return {
            spec.name: np.concatenate([part[spec.name] for part in parts])[: len(first)]
            for spec in self.manifest.outputs
        }

    def predict(self, image: ImageSource, threshold: float | None = None) -> Any:
        """The task's result for a path, a Pillow image or an RGB array, in the image's own pixels.

        It has `labels` and `scores`, and `boxes`, `mask` or `embedding` as the task gives them.
        `threshold` is the lowest score of a box to return.
        """
        return self.predict_batch([image], threshold)[0]

    def predict_batch(
        self, images: Sequence[ImageSource], threshold: float | None = None
    ) -> list[Result]:
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"the threshold is a score from 0 to 1, not {threshold}")
        first, preprocessing = self.manifest.inputs[0], self._preprocessing()
        size = self.manifest.batch
        if len(images) > size:
            groups = (images[start : start + size] for start in range(0, len(images), size))
            return [result for group in groups for result in self.predict_batch(group, threshold)]
        decoded = [read_pixels(image, len(preprocessing.mean)) for image in images]
        batch = self.preprocess(*decoded)
        padded = batch[np.arange(size) % len(batch)] if len(images) < size else batch
        outputs, results = self.run({first.name: padded}), []
        if any(x.dtype.kind == "f" and np.isnan(x).any() for x in outputs.values()):
            named = (str(image) for image in images if isinstance(image, str | os.PathLike))
            raise CheckFailed(
                f"{self.candidate.key} gives NaN for {', '.join(named) or 'the image'}"
            )
        for row, pixels in enumerate(decoded):
            geometry = preprocessing.geometry(*pixels.shape[:2])
            results.append(
                self.task.decode(outputs, Request(row, geometry, self.labels, threshold))
            )
            results[-1].outputs = batch_row(outputs, row, size)
        return results

    def preprocess(self, *images: ImageSource) -> Array:
        """The model's input for image files, Pillow images or RGB arrays."""
        first, preprocessing = self.manifest.inputs[0], self._preprocessing()
        if len(images) > 1 and (not first.batched or preprocessing.size_varies):
            raise InputError("this model's images cannot share a batch: give one at a time")
        return np.concatenate([preprocessing.sample(image, first) for image in images])

    def _preprocessing(self) -> Preprocessing:
        if self.preprocessing is None or len(self.manifest.inputs) > 1:
            raise InputError("this model's input is not one image: call it with your own arrays")
        return self.preprocessing

    def _checked(self, spec: TensorSpec[int | str], feeds: Mapping[str, Any]) -> Array:
        if spec.name not in feeds:
            raise InputError(f"input {spec.name} is missing; got {', '.join(feeds)}")
        array, dtype = np.asarray(feeds[spec.name]), np.dtype(spec.dtype)
        free = 0 if self.fixed_batch is None else 1
        fits = array.ndim == len(spec.shape) and all(
            isinstance(wanted, str) or wanted == size
            for wanted, size in zip(spec.shape[free:], array.shape[free:], strict=True)
        )
        # Pixels cast to float, or floats to pixels, would run and give nonsense.
        empty = spec.batched and not array.size
        if not fits or empty or not converts_exactly(array, dtype):
            raise InputError(
                f"input {spec.name} must be {spec.dtype} {list(spec.shape)}, not {array.dtype} "
                f"{list(array.shape)}; `preprocess(image)` makes one from an image"
            )
        return array.astype(dtype, copy=False)


def load(
    bundle: str | os.PathLike[str] | Bundle,
    target: str | None = None,
    threads: int | None = None,
    *,
    device: str | None = None,
    candidate: str | None = None,
    trust: bool = False,
) -> Model:
    """The bundle's selected model for `target`, or for the fastest target that runs here.

    `device` is an OpenVINO device, an ONNX Runtime provider or a CUDA device's number.
    `candidate` names another candidate, or a precision. Anywhere but on the machine that
    selected it, the model is first checked against the bundle's stored outputs. If a candidate
    cannot run here, the next one is used, with a warning.

    The native target is machine code. If someone else built it, it runs only with `trust`, or if
    `target` names it. So are plugins, which then run only with `trust`.
    """
    opened = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    opened.trust_if_named([target] if target else [])
    if trust:
        opened.trust()
    manifest = opened.manifest
    if device and not target and len(manifest.targets) > 1:
        raise InputError(f"device {device!r} belongs to one runtime: name the target as well")
    check_threads(threads)
    return Model(manifest, *open_best(opened, target, candidate, threads, device))
