"""From `hf:NAME` to a `Loaded`: the model, its task, its preprocessing and its class names."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from hvexport.options.model import ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.sources.hf import tasks, weights
from hvexport.sources.hf.module import INPUT_NAME, ImageModel
from hvexport.sources.hf.padding_masks import drop_padding_masks
from hvexport.sources.hf.processor import UnsupportedStep, colour_steps, with_geometry
from hvexport.sources.hf.repository import Repository, open_repository
from hvexport.sources.loaded import Loaded
from hvexport.sources.untrained import seed_weights

_NO_PROCESSOR = "the repository has no image processor, so check the preprocessing"


def load_hf(name: str, options: ModelOptions) -> Loaded:
    with open_repository(name, options.args) as repository:
        processor = _processor(repository)
        preprocessing = _preprocessing(repository, processor, options)
        if options.features:
            model, note = _backbone(repository, options)
        else:
            model, note = weights.create(repository, options)
    task = None if options.features else tasks.task_of_class(model)
    choices = tasks.needed_outputs(task) or [("feature_maps",)]
    resized = options.size or options.inputs or options.dynamic_size
    interpolates = resized and "interpolate_pos_encoding" in _inputs(type(model))
    keywords = {"interpolate_pos_encoding": True} if interpolates else {}
    module = ImageModel(model, [] if options.keep_outputs else choices, keywords).eval()
    loaded = Loaded(
        repository.name,
        module,
        note if processor else f"{note}; {_NO_PROCESSOR}",
        trained=not options.untrained,
        preprocessing=preprocessing,
        labels=tasks.class_names(repository.config) if task not in (None, "embedding") else None,
        size_hint="Give a size that it takes with --size, such as a multiple of its stride",
        task=task,
    )

    def prepare(run: Callable[[], Any]) -> None:
        if options.untrained:
            seed_weights(module, run)
        outputs = run()
        if "pixel_mask" in _inputs(type(model)):
            drop_padding_masks(model, run, outputs)
        settings = tasks.task_settings(task, outputs, repository.config, processor)
        loaded.task, loaded.task_settings = (None, {}) if settings is None else (task, settings)

    loaded.prepare = prepare
    return loaded


def needs_dynamic_size(name: str, options: ModelOptions) -> bool:
    """Whether the size of the processor's result follows the image's shape."""
    with open_repository(name, options.args) as repository:
        return _preprocessing(repository, _processor(repository), options).size_varies


def _inputs(model_class: Any) -> Collection[str]:
    return inspect.signature(model_class.forward).parameters


def _processor(repository: Repository) -> Any | None:
    inputs = _inputs(repository.model_class)
    if INPUT_NAME not in inputs or "input_ids" in inputs:
        raise InputError(
            f"{repository.name} is a {repository.model_class.__name__}, which does not take images "
            "alone. Return its vision part from a function of your own, and give FILE.py:FACTORY"
        )
    return repository.processor()


def _preprocessing(repository: Repository, processor: Any, options: ModelOptions) -> Preprocessing:
    config = getattr(repository.config, "backbone_config", None) or repository.config
    channels, side = getattr(config, "num_channels", 3), getattr(config, "image_size", None) or 224
    size = (side, side) if isinstance(side, int) else (side[0], side[1])
    if processor is None or channels not in (1, 3):
        return Preprocessing(size)
    own = Preprocessing(size)
    remedy, is_remedied = "--mean, --std and --crop-mode", bool(options.mean and options.std)
    try:
        own = replace(colour_steps(processor, channels), size=size)
        remedy, is_remedied = "--crop-mode and --size", True
        own = with_geometry(own, processor, _inputs(repository.model_class))
    except UnsupportedStep as step:
        if not (is_remedied and options.crop_mode):
            raise InputError(
                f"the {type(processor).__name__} of {repository.name} {step}, which hvexport "
                f"cannot reproduce. To preprocess images differently, give {remedy}"
            ) from step
    return _as_requested(own, options) if own.size_varies else own


def _as_requested(own: Preprocessing, options: ModelOptions) -> Preprocessing:
    """A given size is fixed, and the image squashed to it, unless the size is to stay dynamic."""
    is_sized = options.size or options.inputs or options.has_examples
    if options.crop_mode not in (None, "shorter") or (
        is_sized and not (options.dynamic_size or options.crop_mode)
    ):
        return Preprocessing(
            own.size, own.mean, own.std, 1.0, "squash", own.interpolation, bgr=own.bgr
        )
    if options.size and own.max_side:
        return replace(own, max_side=max(own.max_side, *options.size))
    return own


def _backbone(repository: Repository, options: ModelOptions) -> tuple[Any, str]:
    """The backbone under a head that has one, or else the model as its backbone class."""
    from transformers import MODEL_FOR_BACKBONE_MAPPING
    from transformers.backbone_utils import BackboneMixin

    config = repository.config
    if type(config) in MODEL_FOR_BACKBONE_MAPPING:
        backbone_class = MODEL_FOR_BACKBONE_MAPPING[type(config)]
        is_chosen = options.args.keys() & {"out_indices", "out_features"}
        if not is_chosen and backbone_class is not repository.model_class:
            config.out_indices = range(1, len(config.stage_names))
        return weights.create(replace(repository, model_class=backbone_class), options)
    if getattr(config, "backbone_config", None) is not None:
        model, note = weights.create(repository, options)
        for part in model.modules():
            if isinstance(part, BackboneMixin):
                return part, note
    raise InputError(
        f"transformers has no backbone class for {repository.name}: leave out --features"
    )
