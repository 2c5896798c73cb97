"""The `verify` and `predict` APIs, which read the user's files and pass them to the runtime."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from hvexport.data.coco import is_coco_json, locate_images, read_coco
from hvexport.data.dataset import SampleSource, find_files, open_samples
from hvexport.runtime.bundle.availability import runnable
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.bundle.model import load
from hvexport.runtime.bundle.predict import CocoIds, Predictions, predict_files
from hvexport.runtime.bundle.verify import Verification, verify_bundle
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.meter import MetricFunction
from hvexport.runtime.tensor_spec import InputSpec


def verify(
    bundle: str | os.PathLike[str],
    val: "SampleSource | None" = None,
    *,
    targets: Sequence[str] = (),
    threads: int | None = None,
    device: str | None = None,
    provider: str | None = None,
    trust: bool = False,
    metric: MetricFunction | None = None,
) -> Verification:
    """Checks a bundle's files, and validates its candidates on this machine.

    Every file is checked against its hash, `model.onnx` against the stored outputs, and each
    candidate against `model.onnx` on `val`. Without `val`, only the stored inputs are used.
    `trust` lets machine code run that someone else built. `metric` is the function that `build`
    was given, since a bundle does not hold it.
    """
    opened, samples = Bundle(bundle, trust), None
    opened.check_files()
    manifest, here = opened.manifest, runnable(opened, targets, device, provider)
    if val is not None:
        feeds = opened.samples()[0][0]
        inputs = [
            InputSpec(spec.name, feeds[spec.name].shape, spec.dtype, spec.batched)
            for spec in manifest.inputs
        ]
        samples = open_samples(val, inputs, manifest.preprocessing, manifest.labels)
    return verify_bundle(opened, here, samples, threads, metric)


def predict(
    bundle: str | os.PathLike[str],
    images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    top: int = 5,
    threshold: float | None = None,
    save: str | os.PathLike[str] | None = None,
    target: str | None = None,
    threads: int | None = None,
    device: str | None = None,
    candidate: str | None = None,
    trust: bool = False,
) -> Predictions:
    """The task's result for each image. `images` are files, folders of them, or a COCO JSON file.

    `top` is the number of classes to list, and `threshold` the lowest score of a box. `save` is a
    folder for masks, drawn boxes, COCO results and arrays. The other keywords are those of `load`.
    """
    if top < 1:
        raise InputError(f"top must be 1 or more, not {top}")
    files, ids = list[Path](), CocoIds()
    for path in map(Path, [images] if isinstance(images, str | os.PathLike) else images):
        if is_coco_json(path):
            coco = read_coco(path)
            files += (listed := locate_images(coco))
            own = {file: image.id for file, image in zip(listed, coco.images, strict=True)}
            ids = CocoIds({**ids.images, **own}, {name: n for n, name in coco.categories.items()})
        else:
            files += find_files(path) if path.is_dir() else [path]
    if not files:
        raise InputError("found no images: give image files, or a folder that holds some")
    model = load(bundle, target, threads, device=device, candidate=candidate, trust=trust)
    return predict_files(model, files, top, threshold, None if save is None else Path(save), ids)
