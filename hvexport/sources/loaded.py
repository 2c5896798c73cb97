"""A PyTorch module with its weights, and the settings that came with it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.zoo.base import ReferenceModel

UNTRAINED = "untrained, seeded weights"


@dataclass
class Loaded:
    """`prepare` finishes the weights, given a way to run the module on its example input."""

    name: str
    module: nn.Module
    note: str
    trained: bool = True
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    labels: tuple[str, ...] | None = None
    size_hint: str = "Give the size that it takes with --size, or its inputs with --input"
    prepare: Callable[[Callable[[], object]], None] | None = None
    task: str | None = None
    """The task's name, where the source says which it is."""
    task_settings: dict[str, Any] = field(default_factory=dict)
    """Fields of that task that the source knows, such as a segmenter's `ignore_index`."""

    @property
    def is_headless(self) -> bool:
        """Whether it is a classifier made with no classes, which gives its pooled features."""
        return self.is_classifier and getattr(self.module, "num_classes", None) == 0

    @property
    def is_classifier(self) -> bool:
        return isinstance(self.module, ReferenceModel) or hasattr(self.module, "pretrained_cfg")
