"""`--uint8-input`: the graph takes camera frames, uint8 NHWC, and normalises them itself."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from hvexport.export.trials import Trial, Trials
from hvexport.graph.edit import Emitter
from hvexport.graph.shapes import infer_shapes
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tensor_spec import Feeds
from hvexport.sources.source import Source

INPUT_KEY, FRAMES = "hvexport.input", "uint8 NHWC"


@dataclass(frozen=True)
class InputFormat:
    """Converts graphs, inputs and trials to the input format of the written files.

    If `frames` is None, the files take floats as the source model does, and nothing is converted.
    """

    frames: Preprocessing | None = None

    @classmethod
    def of(cls, source: Source, uint8_input: bool) -> InputFormat:
        if uint8_input and source.preprocessing is None:
            raise InputError(
                "--uint8-input needs a model whose first input is an RGB or grey image"
            )
        return cls(source.preprocessing if uint8_input else None)

    def model(self, model: ir.Model) -> ir.Model:
        if self.frames is not None:
            model = model.clone()
            _accept_frames(model, self.frames)
        return model

    def feeds(self, feeds: Feeds) -> Feeds:
        if self.frames is None:
            return feeds
        name, image = next(iter(feeds.items()))
        pixels = (np.moveaxis(image, 1, -1) * self.frames.std + self.frames.mean) * 255
        return feeds | {name: np.ascontiguousarray(pixels.round().clip(0, 255), np.uint8)}

    def trials(self, trials: Trials) -> Trials:
        """The reference gets the uint8 frames normalised, so that both see the same pixels."""
        if (preprocessing := self.frames) is None:
            return trials

        def reference(feeds: Feeds) -> Feeds:
            name, frames = next(iter(feeds.items()))
            return trials.reference(feeds | {name: preprocessing.normalise(frames)})

        def converted(trial: Trial) -> Trial:
            feeds = self.feeds(trial.feeds)
            return replace(trial, feeds=feeds, expected=reference(feeds))

        return replace(
            trials,
            held=list(map(converted, trials.held)),
            reference=reference,
            streamed=lambda: map(converted, trials.streamed()),
        )


def _accept_frames(model: ir.Model, preprocessing: Preprocessing) -> None:
    """Changes the first input in place from float NCHW to uint8 NHWC. It keeps its name."""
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
    pixels = emit("Cast", frames, to=int(ir.DataType.FLOAT))  # TensorRT can only Cast a uint8
    planes = emit("Transpose", pixels, perm=[0, 3, 1, 2])
    image.replace_all_uses_with(emit("Add", emit("Mul", planes, 1 / (255 * std)), -mean / std))
    graph.inputs[0] = frames
    model.metadata_props[INPUT_KEY] = FRAMES
    infer_shapes(model)
