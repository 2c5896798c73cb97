"""A transformers model as a module that takes `pixel_values` and returns a few named tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from hvexport.sources.module_state import attributes_restored

INPUT_NAME = "pixel_values"
CLASS_TOKEN = "class_token"
_INTERMEDIATE = ("hidden_state", "attentions", "loss")


class ImageModel(nn.Module):
    """Returns the first group of `choices` that the model has, or all outputs if there are none.

    If it has no such group, it returns all outputs but the intermediate ones.
    """

    def __init__(
        self, model: nn.Module, choices: Sequence[Sequence[str]], keywords: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.model, self.choices, self.keywords = model, choices, keywords
        self.has_class_token = hasattr(getattr(model, "embeddings", None), "cls_token")

    def forward(self, pixel_values: Tensor) -> dict[str, Any]:
        # Swin shrinks its windows for a small input, and would keep them so for every later one.
        with attributes_restored(self.model):
            outputs = dict(self.model(pixel_values=pixel_values, return_dict=True, **self.keywords))
        if (
            self.has_class_token
            and "last_hidden_state" in outputs
            and "pooler_output" not in outputs
        ):
            outputs[CLASS_TOKEN] = outputs["last_hidden_state"][:, 0]
        if not self.choices:
            return outputs
        final = [name for name in outputs if not any(word in name for word in _INTERMEDIATE)]
        found = (group for group in self.choices if all(name in outputs for name in group))
        return {name: outputs[name] for name in next(found, final or list(outputs)[:1])}
