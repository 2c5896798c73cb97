"""The tasks, by name."""

from collections.abc import Mapping
from typing import Any

from hvexport.runtime.errors import InputError
from hvexport.runtime.records import from_json, to_json
from hvexport.runtime.tasks.base import Column, Metrics, ModelDescription, Task
from hvexport.runtime.tasks.classification import Classification

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Task)}
"""In the order in which they are tried on a model. The last one fits any."""


def recognise_task(model: ModelDescription) -> Task:
    return next(filter(None, (task.recognise(model) for task in TASKS.values())))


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
