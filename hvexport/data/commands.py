"""`verify` and `predict` on users' files: they find the samples, and the runtime does the rest."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from hvexport.data.dataset import SampleSource, find_files, open_samples
from hvexport.runtime.bundle.availability import runnable
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.bundle.model import load
from hvexport.runtime.bundle.predict import Predictions, predict_files
from hvexport.runtime.bundle.verify import Verification, verify_bundle
from hvexport.runtime.errors import InputError
from hvexport.runtime.tensor_spec import InputSpec


def verify(
    bundle: str | os.PathLike[str],
    val: "SampleSource | None" = None,
    *,
    targets: Sequence[str] = (),
    threads: int | None = None,
    device: str | None = None,
    provider: str | None = None,
) -> Verification:
    """Checks every file's hash, `model.onnx` against the stored outputs, and each candidate
    against `model.onnx` on `val`. Without `val`, it uses the stored inputs alone."""
    opened, samples = Bundle(bundle), None
    opened.check_files()
    manifest, here = opened.manifest, runnable(opened, targets, device, provider)
    if val is not None:
        feeds = opened.samples()[0][0]
        inputs = [
            InputSpec(spec.name, feeds[spec.name].shape, spec.dtype, spec.batched)
            for spec in manifest.inputs
        ]
        samples = open_samples(val, inputs, manifest.preprocessing, manifest.labels)
    return verify_bundle(opened, here, samples, threads)


def predict(
    bundle: str | os.PathLike[str],
    images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    top: int = 5,
    target: str | None = None,
    threads: int | None = None,
    device: str | None = None,
    candidate: str | None = None,
) -> Predictions:
    """The `top` classes for each of `images`: files, or folders of them. The rest is `load`'s."""
    if top < 1:
        raise InputError(f"top must be 1 or more, not {top}")
    named = map(Path, [images] if isinstance(images, str | os.PathLike) else images)
    files = [file for path in named for file in (find_files(path) if path.is_dir() else [path])]
    if not files:
        raise InputError("found no images: name photos, or a folder that holds some")
    model = load(bundle, target, threads, device=device, candidate=candidate)
    return predict_files(model, files, top)
