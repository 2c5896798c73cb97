"""The options of `onnx`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hvexport.options.declaration import PATH, SWITCH, TEXT, Option
from hvexport.options.model import ModelOptions, PathName
from hvexport.runtime.backends.registry import BACKENDS, find_backend

Images = PathName | Iterable[Any]


@dataclass(frozen=True, kw_only=True)
class GraphOptions(ModelOptions):
    """The options that `onnx` and `build` share."""

    uint8_input: Option[bool, bool] = Option(
        False, SWITCH, "Take uint8 NHWC frames, and normalise them in the graph."
    )
    val: Option[Images | None, Images | None] = Option(
        None,
        PATH,
        "Images to validate on. Without them, `build` holds out some calibration images.",
        "IMAGES",
    )


@dataclass(frozen=True, kw_only=True)
class ExportOptions(GraphOptions):
    target: Option[str | None, str | None] = Option(
        None,
        TEXT,
        f"Lower the graph for one of {', '.join(BACKENDS)}.",
        "T",
        parse=lambda name: find_backend(name).name,
        choices=BACKENDS.keys,
    )
