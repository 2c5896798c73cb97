"""The task of a transformers model, from its class and its outputs."""

from typing import Any

from hvexport.runtime.tensor_spec import Feeds
from hvexport.sources.hf.module import CLASS_TOKEN

_EMBEDDINGS = ("image_embeds", "pooler_output", CLASS_TOKEN)
# The auto classes' tables, by the task that their models do.
_TABLES = {
    "classification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    "segmentation": "MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES",
    "detection": "MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES",
}


def task_of_class(model: Any) -> str | None:
    """None for a head that hvexport does not decode."""
    from transformers.models.auto import modeling_auto

    name, config = type(model).__name__, model.config
    for task, table in _TABLES.items():
        listed = getattr(modeling_auto, table).values()
        if any(name in ((entry,) if isinstance(entry, str) else entry) for entry in listed):
            if task != "classification":
                return task
            if config.problem_type == "regression":
                return "tensor"
            # As in transformers' pipeline, a single score is a sigmoid's.
            independent = config.problem_type == "multi_label_classification"
            return "multilabel" if independent or config.num_labels == 1 else task
    return "embedding" if name.endswith(("Model", "ModelWithProjection")) else None


def needed_outputs(task: str | None) -> list[tuple[str, ...]]:
    """The groups of outputs that the task can decode, the best first."""
    if task == "embedding":
        return [(name,) for name in _EMBEDDINGS]
    return (
        [] if task is None else [("logits", "pred_boxes") if task == "detection" else ("logits",)]
    )


def task_settings(
    task: str | None, outputs: Feeds, config: Any, processor: Any
) -> dict[str, Any] | None:
    """None if `outputs` lack what the task needs."""
    group = next((names for names in needed_outputs(task) if set(names) <= set(outputs)), None)
    if group is None:
        return None
    if task == "embedding":
        return {"output": group[0]}
    if task == "detection":
        # Only a softmax head has one more class than there are labels, which means no object.
        has_no_object = outputs["logits"].shape[-1] == config.num_labels + 1
        return {"activation": "softmax" if has_no_object else "sigmoid"}
    if task != "segmentation":
        return {}
    ignored = getattr(
        config, "semantic_loss_ignore_index", getattr(config, "loss_ignore_index", None)
    )
    found = {"ignore_index": ignored, "reduce_labels": getattr(processor, "do_reduce_labels", None)}
    return {name: value for name, value in found.items() if value is not None}


def class_names(config: Any) -> tuple[str, ...] | None:
    """None if the configuration has only transformers' placeholders."""
    names = config.id2label or {}
    if all(name == f"LABEL_{index}" for index, name in names.items()):
        return None
    return tuple(str(names.get(index, index)) for index in range(len(names)))
