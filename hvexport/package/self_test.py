"""The images, tensors and outputs against which a C++ project tests itself."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from hvexport.data.synthetic import synthetic_images
from hvexport.package.base import Writer
from hvexport.runtime.bundle.model import Model
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tensor_spec import Array

# Height and width as multiples of the input's: a wide image that shrinks, and a tall one that
# grows in width.
_IMAGE_SIZES = ((1.37, 1.83), (1.21, 0.77))


@dataclass(frozen=True)
class SelfTest:
    images: int
    batch: list[int]
    """The images that the model runs on. If there are none, its inputs are stored as tensors."""
    tolerance: float
    is_ordered: bool
    """False if the model sorts its results, so that another CPU may give them in another order."""

    @property
    def takes_images(self) -> bool:
        return bool(self.batch)


def write_test_data(writer: Writer, model: Model) -> SelfTest:
    """The expected outputs are the candidate's own, from this machine."""
    manifest, first, tensors = model.manifest, model.manifest.inputs[0], []
    if preprocessing := manifest.preprocessing:
        for number, image in enumerate(_images(preprocessing)):
            Image.fromarray(image).save(writer.path(f"test/image{number}.ppm"))
            tensors.append(preprocessing.sample(image, first))
            _save(writer, f"tensor{number}", tensors[-1])
    if preprocessing and len(manifest.inputs) == 1:
        is_free = first.batched and isinstance(first.shape[0], str)
        size = len(tensors) if is_free and not preprocessing.size_varies else manifest.batch
        batch = [0] * size if preprocessing.size_varies else [n % len(tensors) for n in range(size)]
        feeds = {first.name: np.concatenate([tensors[number] for number in batch])}
    else:
        batch, feeds = [], writer.bundle.samples()[0][0]
        for number, array in enumerate(feeds.values()):
            _save(writer, f"input{number}", array)
    outputs = model.run(feeds)
    for number, array in enumerate(outputs.values()):
        _save(writer, f"output{number}", array)
    if empty := [name for name, array in outputs.items() if not array.size]:
        writer.notes.append(
            f"{empty[0]} is empty for the generated input, so the self-test cannot check its "
            "values: compare it with `hvexport predict` on one of your images."
        )
    # Two CPUs may each be as far from PyTorch as the build measured, in opposite directions.
    accuracy = model.candidate.accuracy
    errors = manifest.budget.fp32_error, model.candidate.stored_error, accuracy and accuracy.error
    tolerance = 2 * max(error or 0.0 for error in errors)
    return SelfTest(len(tensors), batch, tolerance, not model.task.align(outputs, outputs).total)


def _images(preprocessing: Preprocessing) -> list[Array]:
    images = []
    for seed, factors in enumerate(_IMAGE_SIZES):
        height, width = np.ceil(np.multiply(factors, preprocessing.size)).astype(int)
        planes = synthetic_images((1, 3, height, width), seed)[0]
        images.append((np.moveaxis(planes, 0, -1) * 58 + 115).clip(0, 255).astype(np.uint8))
    return images


def _save(writer: Writer, name: str, array: Array) -> None:
    np.save(writer.path(f"test/{name}.npy"), np.asarray(array, order="C"))
