"""`timm:NAME`: the model, its hub weights, its own preprocessing and its class names.

timm is imported on use, since that takes seconds.
"""

from difflib import get_close_matches
from functools import partial
from typing import Any

from torch import nn

from hvexport.options.model import ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.sources.checkpoints.loading import load_checkpoint
from hvexport.sources.checkpoints.reading import read_checkpoint
from hvexport.sources.loaded import UNTRAINED, Loaded
from hvexport.sources.untrained import seed_weights, seeded
from hvexport.sources.user_errors import describe_error


def timm_model(
    name: str, options: ModelOptions
) -> tuple[nn.Module, str | None, tuple[str, ...] | None]:
    """The model, a note on where its weights came from (None if untrained), and class names."""
    config = _config(name)
    args = dict(options.args)
    if options.size and config.get("fixed_input_size"):
        args.setdefault("img_size", options.size)
    from_hub = not (options.untrained or options.weights)
    note = "timm's pretrained weights" if from_hub else None
    if from_hub and args.get("num_classes", 0) not in (0, config.get("num_classes")) and config:
        raise InputError(
            f"the pretrained head of timm:{name} has {config['num_classes']} classes, and a new "
            "one would be random: give --weights or --untrained"
        )
    if options.weights:
        checkpoint = read_checkpoint(options.weights)
        heads = config.get("classifier") or "head"
        classes = checkpoint.classes(heads if isinstance(heads, str) else heads[0])
        args.setdefault("num_classes", classes or 0)
        model = _create(name, False, args)
        note = load_checkpoint(model, checkpoint, options.weights_key)
        if options.features:
            model = _features_of(model, name, args)
    else:
        model = _create(
            name, from_hub, args | ({"features_only": True} if options.features else {})
        )
    if options.features:
        model = _channels_first(model)
    labels = None
    if from_hub and not options.features:
        own: Any = model.pretrained_cfg
        labels = tuple(own.get("label_names") or imagenet_names(own.get("num_classes")) or ())
    return model.eval(), note, labels


def _config(name: str) -> dict[str, Any]:
    import timm

    if ":" in name:  # hf-hub:OWNER/NAME and the like bring their settings with them
        return {}
    if not timm.is_model(name):
        close = get_close_matches(name.partition(".")[0], timm.list_models(), n=3)
        hint = f": did you mean {', '.join(close)}?" if close else ""
        raise InputError(f"timm has no model {name!r}{hint}")
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")) or "none"
        raise InputError(f"timm has no weights {name!r}; it has {tags}") from error
    return dict(config.to_dict()) if config else {}


def _create(name: str, pretrained: bool, args: dict[str, Any]) -> nn.Module:
    import timm

    try:
        with seeded():
            model: nn.Module = timm.create_model(name, pretrained=pretrained, **args)
    except Exception as error:  # The hub client and the constructors raise many kinds.
        hint = ". Without the hub's weights, give --weights or --untrained" * pretrained
        raise InputError(f"cannot make timm:{name}: {describe_error(error)}{hint}") from error
    return model


def _features_of(classifier: nn.Module, name: str, args: dict[str, Any]) -> nn.Module:
    """The backbone with the classifier's weights. timm flattens `stages.0` to `stages_0` in it."""
    backbone = _create(name, False, args | {"features_only": True})
    weights = {key.replace(".", "_"): value for key, value in classifier.state_dict().items()}
    state = {}
    for key in backbone.state_dict():
        flat = key.replace(".", "_")
        state[key] = weights.get(flat, weights.get(flat.removeprefix("model_")))
        if state[key] is None:
            raise InputError(f"timm:{name} as a backbone needs {key}, which the checkpoint lacks")
    backbone.load_state_dict(state)
    return backbone


def _channels_first(backbone: nn.Module) -> nn.Module:
    """Models such as Swin return NHWC feature maps, but `--features` always gives NCHW."""
    if getattr(backbone, "output_fmt", "NCHW") == "NHWC":
        backbone.register_forward_hook(lambda _, __, maps: [m.permute(0, 3, 1, 2) for m in maps])
    return backbone


def timm_preprocessing(model: nn.Module) -> Preprocessing:
    from timm.data import resolve_model_data_config

    config = resolve_model_data_config(model)
    return Preprocessing(
        size=tuple(config["input_size"][1:]),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        crop=config["crop_pct"],
        crop_mode=config["crop_mode"],
        interpolation=config["interpolation"],
    )


def imagenet_names(classes: int | None) -> tuple[str, ...] | None:
    """The usual name of each class of the ImageNet subset that has this many."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if (subset := infer_imagenet_subset({"num_classes": classes})) is None:
        return None
    return tuple(names.partition(",")[0] for names in ImageNetInfo(subset).label_descriptions())


def load_timm(name: str, options: ModelOptions) -> Loaded:
    module, note, labels = timm_model(name.removeprefix("timm:"), options)
    loaded = Loaded(name, module, note or UNTRAINED, trained=note is not None, labels=labels)
    loaded.preprocessing = timm_preprocessing(module)
    loaded.size_hint = "Its own size is {}x{}; others may need a multiple of its stride".format(
        *loaded.preprocessing.size
    )
    if note is None:
        loaded.prepare = partial(seed_weights, module)
    return loaded
