"""A Hugging Face repository or folder: its configuration, model class and image processor."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hvexport.runtime.errors import InputError
from hvexport.sources.user_errors import describe_error

PREFIX = "hf:"

_HUB_ARGUMENTS = ("revision", "subfolder", "cache_dir", "local_files_only")
# transformers would otherwise download compiled kernels from the hub and run them, and ask the hub
# to open a pull request on any repository that has no safetensors file.
_ENVIRONMENT = {"USE_HUB_KERNELS": "0", "DISABLE_SAFETENSORS_CONVERSION": "1"}


@dataclass(frozen=True)
class Repository:
    name: str
    location: str
    """A name on the hub, or a folder."""
    hub_arguments: dict[str, Any]
    config: Any
    model_class: Any

    def processor(self) -> Any | None:
        """The image processor with its PIL back end, or None if the repository has none."""
        import transformers

        # Unlike the processor's own loader, this tells a missing file from a failed download.
        if not any(map(self._has_file, ("preprocessor_config.json", "processor_config.json"))):
            return None
        stored, _ = transformers.ImageProcessingMixin.get_image_processor_dict(
            self.location, **self.hub_arguments
        )
        own_code = {"AutoImageProcessor", "AutoFeatureExtractor"} & set(stored.get("auto_map", ()))
        if own_code and not hasattr(transformers, stored.get("image_processor_type") or ""):
            raise _needs_own_code(self.name, "image processor")
        return transformers.AutoImageProcessor.from_pretrained(
            self.location,
            config=self.config,
            backend="pil",
            trust_remote_code=False,
            **self.hub_arguments,
        )

    def _has_file(self, name: str) -> bool:
        from transformers.utils import cached_file

        lenient = {"_raise_exceptions_for_missing_entries": False}
        return cached_file(self.location, name, **lenient, **self.hub_arguments) is not None


@contextmanager
def open_repository(model: str, args: Mapping[str, Any]) -> Iterator[Repository]:
    """Inside, transformers logs nothing and fetches no code, and its errors become `InputError`."""
    location = _location(model, str(args.get("subfolder", "")))
    name = PREFIX + Path(location).resolve().name if Path(location).is_dir() else model
    with patch.dict(os.environ, _ENVIRONMENT), _quiet_transformers():
        try:
            yield _read(name, location, args)
        except InputError, MemoryError:
            raise
        except Exception as error:  # The hub client and the constructors raise many kinds.
            raise InputError(f"cannot load {name}: {describe_error(error)}") from error


def _location(model: str, subfolder: str) -> str:
    location = model.removeprefix(PREFIX)
    folder = Path(location).expanduser()
    if location and folder.is_dir():
        if not (folder / subfolder / "config.json").is_file():
            raise InputError(f"{folder} has no config.json: give a folder from `save_pretrained`")
        return str(folder)
    if not location or location[0] in "./~" or location.count("/") > 1 or folder.exists():
        raise InputError(
            f"{model} names no folder. Give a folder from `save_pretrained`, or a name on the hub "
            "such as hf:facebook/dinov2-small"
        )
    return location


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    try:
        from transformers.utils import logging
    except ImportError as error:
        raise InputError('hf: models need transformers: pip install "hvexport[hf]"') from error
    verbosity = logging.get_verbosity()
    hides_bars = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity_error()
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hides_bars:
            logging.enable_progress_bar()


def _read(name: str, location: str, args: Mapping[str, Any]) -> Repository:
    import transformers

    if "trust_remote_code" in args:
        raise InputError("hvexport never runs a repository's code: leave out trust_remote_code")
    # `--arg revision=2` arrives as a number.
    hub = {k: str(v) if k == "revision" else v for k, v in args.items() if k in _HUB_ARGUMENTS}
    stored, _ = transformers.PreTrainedConfig.get_config_dict(location, **hub)
    kind, classes = stored.get("model_type"), stored.get("architectures") or []
    if "pretrained_cfg" in stored:
        origin = "local-dir" if Path(location).is_dir() else "hf-hub"
        raise InputError(f"{name} is a timm model: give it as timm:{origin}:{location}")
    if kind not in transformers.CONFIG_MAPPING or not all(
        hasattr(transformers, c) for c in classes
    ):
        if "auto_map" in stored:
            raise _needs_own_code(name, "model")
        raise InputError(
            f"transformers {transformers.__version__} does not know the model in the config.json "
            f"of {name} (model_type {kind}, architectures {classes}): check it, or upgrade"
        )
    if stored.get("quantization_config"):
        raise InputError(f"{name} is already quantized: give the float model that it was made from")
    config = _config(name, stored, {k: v for k, v in args.items() if k not in hub})
    model_class = (
        getattr(transformers, classes[0]) if classes else transformers.MODEL_MAPPING[type(config)]
    )
    return Repository(name, location, hub, config, model_class)


def _config(name: str, stored: dict[str, Any], fields: dict[str, Any]) -> Any:
    """`fields` go to the constructor, so that what it derives from them follows."""
    import transformers

    config_class = transformers.CONFIG_MAPPING[stored["model_type"]]
    original = config_class.from_dict(dict(stored))
    if unknown := [key for key in fields if not hasattr(original, key)]:
        raise InputError(
            f"--arg {unknown[0]} is neither a field of the configuration of {name} nor one of "
            + ", ".join(_HUB_ARGUMENTS)
        )
    outdated = set()
    if fields.get("num_labels", original.num_labels) != original.num_labels:
        outdated |= {"id2label", "label2id"}
    if fields.keys() & {"out_indices", "out_features", "depths", "num_hidden_layers"}:
        outdated |= {"out_indices", "out_features", "stage_names"}
    merged = {key: value for key, value in stored.items() if key not in outdated}
    for key, value in fields.items():
        nested = isinstance(value, dict) and key in config_class.sub_configs
        merged[key] = (merged.get(key) or {}) | value if nested else value
    # Every model has the eager form, and a stored choice may name a kernel on the hub.
    return config_class.from_dict(merged, attn_implementation="eager", output_attentions=False)


def _needs_own_code(name: str, part: str) -> InputError:
    return InputError(
        f"the {part} of {name} needs code from its repository, which hvexport never runs. If you "
        "trust that code, load the model in a function of your own, and give FILE.py:FACTORY"
    )
