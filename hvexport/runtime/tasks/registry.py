"""The tasks by name, and choosing the one for a model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_type_hints

from hvexport.runtime.errors import InputError
from hvexport.runtime.records import from_json, to_json
from hvexport.runtime.tasks.base import Column, ModelDescription, Task
from hvexport.runtime.tasks.classification import Classification
from hvexport.runtime.tasks.detection import Detection
from hvexport.runtime.tasks.embedding import Embedding
from hvexport.runtime.tasks.meter import Metrics
from hvexport.runtime.tasks.multilabel import Multilabel
from hvexport.runtime.tasks.segmentation import Segmentation

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (Embedding, Detection, Classification, Multilabel, Segmentation, Task)
}
"""In the order in which they are tried on a model. The last one fits any."""


def find_task(name: str) -> type[Task]:
    if name not in TASKS:
        raise InputError(f"there is no task {name!r}: the tasks are {', '.join(sorted(TASKS))}")
    return TASKS[name]


def choose_task(model: ModelDescription, name: str | None) -> Task:
    """The named task, or else the first that the outputs show, with the model's settings."""
    if name is None:
        task = next(filter(None, (own.recognise(model) for own in TASKS.values())))
    elif (found := find_task(name).recognise(replace(model, is_stated=True))) is None:
        shapes = ", ".join(f"{n} {x.dtype}{list(x.shape)}" for n, x in model.outputs.items())
        raise InputError(
            f"{name} needs {TASKS[name].needs}, and the model gives {shapes}: choose another "
            "--task, or return those outputs from the model"
        )
    else:
        task = found
    hints, settings = get_type_hints(type(task)), {}
    for key, value in model.settings.items():
        if key not in task.settings:
            known = ", ".join(task.settings) or "none"
            raise InputError(f"{task.name} has no setting {key!r}: it has {known}")
        try:
            settings[key] = from_json(hints[key], value, key)
        except InputError as error:
            kind = getattr(hints[key], "__args__", None) or hints[key].__name__
            raise InputError(f"the task's {key} takes {kind}, not {value!r}") from error
    return replace(task, **settings)


def task_record(task: Task) -> dict[str, Any]:
    return {"name": task.name, **to_json(task)}


def task_from_record(record: Mapping[str, Any]) -> Task:
    if record.get("name") not in TASKS:
        raise InputError(f"the task {record.get('name')!r} is not known here: upgrade hvexport")
    return from_json(TASKS[record["name"]], record, "the bundle's task")


def no_metrics() -> Metrics:
    """Every result has the same keys, so that a script need not know the task."""
    return dict.fromkeys(name for task in TASKS.values() for name in task.metric_names)


def metric_columns() -> dict[str, Column]:
    return {name: column for task in TASKS.values() for name, column in task.columns.items()}


class HasMetrics:
    """Lets a record's metrics be read as its attributes, as in `accuracy.agreement`."""

    metrics: Metrics

    def __getattr__(self, name: str) -> Any:
        if name not in no_metrics():
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return self.metrics.get(name)
