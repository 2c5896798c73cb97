"""The metadata that hvexport writes into an ONNX file."""

import json

import onnx_ir as ir

import hvexport
from hvexport.runtime.formats import ONNX_METADATA_VERSION
from hvexport.runtime.tasks.base import Task
from hvexport.sources import onnx_file as keys
from hvexport.sources.source import Source

PRODUCER = "hvexport"


def describe(model: ir.Model, source: Source) -> None:
    model.producer_name, model.producer_version = PRODUCER, hvexport.__version__
    model.metadata_props.update(
        {
            "hvexport.format_version": str(ONNX_METADATA_VERSION),
            keys.SOURCE: source.name,
            keys.WEIGHTS_HASH: source.weights_hash,
            keys.WEIGHTS: "trained" if source.trained else "untrained",
        }
    )
    if source.preprocessing is not None:
        model.metadata_props[keys.PREPROCESSING] = json.dumps(source.preprocessing.to_json())
    # A guess, or the default for outputs that showed no task, is made again for the file.
    is_default = type(source.task) is Task and not source.options.task
    if source.task.doubt is None and not is_default:
        stated = {"name": source.task.name, "settings": source.task.setting_values}
        model.metadata_props[keys.TASK] = json.dumps(stated)
    if source.labels is not None:
        model.metadata_props[keys.LABELS] = json.dumps(source.labels)
