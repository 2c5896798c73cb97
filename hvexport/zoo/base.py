"""What the three families have in common."""

from torch import Tensor, nn

from hvexport.runtime.errors import InputError


class ReferenceModel(nn.Module):
    """A classifier. With `features_only`, it returns the NCHW feature maps of its four stages."""

    classifier_name: str
    size_multiple: int
    features_only = False

    def check_size(self, height: int, width: int) -> None:
        step = self.size_multiple
        if height % step == 0 and width % step == 0:
            return
        below = (max(step, side // step * step) for side in (height, width))
        above = (-(-side // step) * step for side in (height, width))
        nearest = dict.fromkeys("x".join(map(str, size)) for size in (below, above))
        raise InputError(
            f"{type(self).__name__} cannot take {height}x{width}: each side must be a multiple "
            f"of {step}, such as {' or '.join(nearest)}"
        )


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Scaled dot-product attention on (..., tokens, head size), spelled out as the originals do."""
    scores: Tensor = (query * query.shape[-1] ** -0.5) @ key.transpose(-2, -1)
    if bias is not None:
        scores = scores + bias
    return scores.softmax(-1) @ value
