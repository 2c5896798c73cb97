"""Creates a reference model from its name."""

from pathlib import Path
from typing import Any

import torch

from hvexport.data.synthetic import synthetic_images
from hvexport.options.model import ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.sources.checkpoints.download import fetch_checkpoint
from hvexport.sources.checkpoints.loading import check_finite, load_checkpoint
from hvexport.sources.checkpoints.reading import Checkpoint, read_checkpoint
from hvexport.sources.loaded import UNTRAINED, Loaded
from hvexport.sources.timm import imagenet_names
from hvexport.sources.untrained import seed_weights, seeded
from hvexport.zoo.base import ReferenceModel
from hvexport.zoo.catalog import NAMESAKES, Entry, find_entry
from hvexport.zoo.hat_net import HATNet
from hvexport.zoo.mixformer import MixFormer
from hvexport.zoo.transcnn import TransCNN

_FAMILIES: dict[str, type[ReferenceModel]] = {
    "MixFormer": MixFormer,
    "TransCNN": TransCNN,
    "HAT-Net": HATNet,
}


def create_model(
    name: str,
    weights: str | Path | None = None,
    *,
    pretrained: bool = False,
    features: bool = False,
    weights_key: str | None = None,
    **args: Any,
) -> ReferenceModel:
    """The reference model `name` in eval mode, with seeded, untrained weights unless given some.

    `args` go to its constructor: `num_classes` (else the checkpoint's), TransCNN's `grids`.
    """
    options = ModelOptions(
        weights=None if weights is None else Path(weights),
        pretrained=pretrained,
        features=features,
        weights_key=weights_key,
        args=args,
    )
    return reference_model(find_entry(name), options)[0]


def reference_model(entry: Entry, options: ModelOptions) -> tuple[ReferenceModel, str | None]:
    """The model, and a note on where its weights came from, or None if it is untrained."""
    family = _FAMILIES[entry.family]
    checkpoint = _checkpoint(entry, options)
    classes = checkpoint.classes(family.classifier_name) if checkpoint else None
    try:
        with seeded():
            model = family(**{**entry.config, "num_classes": classes or 1000, **options.args})
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(f"{entry.name} cannot take --arg {options.args}: {error}") from error
    model.eval()
    note = None
    if checkpoint:
        _refuse_namesake(entry, checkpoint)
        note = load_checkpoint(model, checkpoint, options.weights_key)
        check_finite(model)
    else:
        side = -(-entry.size // model.size_multiple) * model.size_multiple
        if side > 8 * entry.size:
            raise InputError(f"these grids tile no input smaller than {side}x{side}")
        seed_weights(model, lambda: model(torch.from_numpy(synthetic_images((1, 3, side, side)))))
    model.features_only = options.features
    return model, note


def _refuse_namesake(entry: Entry, checkpoint: Checkpoint) -> None:
    namesake = NAMESAKES.get(entry.family)
    if namesake and any(name.endswith(namesake.tensor) for name in checkpoint.tensors):
        raise InputError(f"{checkpoint.path} does not fit {entry.name}: {namesake.explanation}")


def _checkpoint(entry: Entry, options: ModelOptions) -> Checkpoint | None:
    if options.weights:
        return read_checkpoint(options.weights)
    if not options.pretrained:
        return None
    if entry.url is None:
        raise InputError(f"{entry.name} has no published weights: give your own with --weights")
    return fetch_checkpoint(entry.url, entry.sha256)


def load_reference(name: str, options: ModelOptions) -> Loaded:
    if Path(name).suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".pdparams"):
        raise InputError(f"{name} holds weights only: name the model, and give this to --weights")
    entry = find_entry(name)
    module, note = reference_model(entry, options)
    size = options.size or (entry.size, entry.size)
    module.check_size(*size)
    return Loaded(
        name,
        module,
        note or UNTRAINED,
        trained=note is not None,
        preprocessing=Preprocessing(size),
        labels=imagenet_names(1000) if options.pretrained else None,
    )
