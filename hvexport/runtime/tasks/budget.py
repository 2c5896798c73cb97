"""The accuracy budget: how far a candidate may be from its reference."""

from dataclasses import dataclass, field, fields
from typing import Any

from hvexport.runtime.errors import InputError

PRECISIONS = ("fp32", "fp16", "bf16", "int8")


def _limit(default: float | None, metavar: str, text: str) -> Any:
    return field(default=default, metadata={"metavar": metavar, "help": text})


@dataclass(frozen=True)
class Budget:
    """Each limit is a fraction and applies to the validation set. Its metadata defines its flag."""

    fp32_error: float = _limit(1e-4, "E", "The error allowed in FP32")
    half_error: float = _limit(0.05, "E", "The error allowed in FP16 and bf16")
    int8_error: float = _limit(0.2, "E", "The error allowed in INT8")
    min_agreement: float | None = _limit(
        None, "SHARE", "The agreement required with PyTorch's results. By default, the task's own"
    )
    max_top1_loss: float = _limit(0.01, "SHARE", "The loss of top-1 accuracy that is allowed")
    max_metric_loss: float = _limit(0.01, "SHARE", "The loss of mIoU, mAP or --metric allowed")
    min_iou: float | None = _limit(
        None, "SHARE", "The mean IoU required with PyTorch's results. By default, the task's own"
    )
    min_cosine: float = _limit(0.99, "SHARE", "The mean cosine required with PyTorch's embeddings")

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if value is not None and not 0 <= value <= 1:
                raise InputError(f"{item.name} is a fraction from 0 to 1, not {value}")

    def max_error(self, precision: str) -> float:
        half = self.half_error
        limits = {"fp32": self.fp32_error, "fp16": half, "bf16": half, "int8": self.int8_error}
        return limits[precision]
