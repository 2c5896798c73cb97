"""Camera to answer: the graph takes uint8 NHWC frames, and normalises them itself."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Array, Emitter
from hvexport.graph.shapes import infer_shapes
from hvexport.jobs.trials import Trial, Trials
from hvexport.runtime.errors import InputError
from hvexport.runtime.images import Preprocessing

INPUT_KEY, FRAMES = "hvexport.input", "uint8 NHWC"


def check_takes_frames(preprocessing: Preprocessing | None) -> None:
    if preprocessing is None:
        raise InputError("--uint8-input needs a model whose first input is an RGB or grey image")


def accept_frames(model: ir.Model, preprocessing: Preprocessing) -> None:
    """Changes the first input, in place and under its own name, from float NCHW to uint8 NHWC."""
    graph, channels = model.graph, len(preprocessing.mean)
    image = graph.inputs[0]
    shape = image.shape
    if shape is None or len(shape) != 4 or shape[1] != channels or image.dtype != ir.DataType.FLOAT:
        raise InputError(
            f"--uint8-input needs a first input of float images, N x {channels} x H x W, "
            f"and {image.name} is {image.dtype} {shape}"
        )
    frames = ir.val(image.name, ir.DataType.UINT8, ir.Shape([shape[i] for i in (0, 2, 3, 1)]))
    mean, std = (np.reshape(v, (-1, 1, 1)) for v in (preprocessing.mean, preprocessing.std))
    emit = Emitter(graph[0])
    pixels = emit("Cast", frames, to=int(ir.DataType.FLOAT))  # all that TensorRT allows on uint8
    planes = emit("Transpose", pixels, perm=[0, 3, 1, 2])
    image.replace_all_uses_with(emit("Add", emit("Mul", planes, 1 / (255 * std)), -mean / std))
    graph.inputs[0] = frames
    model.metadata_props[INPUT_KEY] = FRAMES
    infer_shapes(model)


def as_frames(feeds: Mapping[str, Array], preprocessing: Preprocessing) -> dict[str, Array]:
    """`feeds` with the image rounded to a frame of pixels."""
    name, image = next(iter(feeds.items()))
    pixels = (np.moveaxis(image, 1, -1) * preprocessing.std + preprocessing.mean) * 255
    frames = np.ascontiguousarray(pixels.round().clip(0, 255), np.uint8)
    return {**feeds, name: frames}


def frame_trials(trials: Trials, preprocessing: Preprocessing) -> Trials:
    """The same trials, for a model that takes frames."""

    def reference(feeds: dict[str, Array]) -> dict[str, Array]:
        name, frames = next(iter(feeds.items()))
        return trials.reference(feeds | {name: preprocessing.normalise(frames)})

    def converted(trial: Trial) -> Trial:
        frames = as_frames(trial.feeds, preprocessing)
        return replace(trial, feeds=frames, expected=reference(frames))

    return replace(
        trials,
        held=list(map(converted, trials.held)),
        reference=reference,
        streamed=lambda: map(converted, trials.streamed()),
    )
