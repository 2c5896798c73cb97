"""Keeps a dynamic height and width symbolic during a trace, and their expressions small."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from fractions import Fraction
from functools import partial
from itertools import combinations
from typing import Any

import sympy
import torch
import torch.nn.functional as F

from hvexport.capture.torch_internals import (
    free_unbacked_symbols,
    has_free_symbols,
    traced_views,
    unsimplified,
)

Invocation = tuple[Callable[..., Any], Any, dict[str, Any]]
_RESHAPES = (torch.Tensor.view, torch.Tensor.reshape, torch.reshape)
# Probe sizes are multiples of the traced sizes, so that every exact division stays exact.
_PROBES = ((1, 1, 1), (2, 3, 5), (3, 11, 2))


def simplify_call(call: Invocation, inputs: Sequence[Any]) -> Invocation:
    """An equivalent call that keeps sizes symbolic and simple. `inputs` are the dynamic sizes."""
    func, args, kwargs = call
    if func is F.avg_pool2d and _pools_whole_map(args, kwargs):
        return F.adaptive_avg_pool2d, (args[0], 1), {}
    if func is torch.linspace and len(args) == 3 and isinstance(args[2], torch.SymInt):
        return _linspace, args, kwargs
    if func is torch.as_tensor and args and _holds_sizes(args[0]):
        return _tensor_of_sizes, args, kwargs
    if func is torch.Tensor.unflatten and len(args) == 3 and isinstance(args[1], int):
        x, axis = args[0], args[1] % args[0].dim()
        func, args = torch.Tensor.reshape, (x, [*x.shape[:axis], *args[2], *x.shape[axis + 1 :]])
    if any(func is reshape for reshape in _RESHAPES) and len(args) > 1 and not kwargs:
        sizes = args[1] if isinstance(args[1], Sequence) else args[1:]
        given = [size for size in sizes if not (isinstance(size, int) and size == -1)]
        if len(given) < len(sizes) and (rest := _inferred(args[0], given, inputs)) is not None:
            return func, (args[0], [rest if isinstance(n, int) and n < 0 else n for n in sizes]), {}
    return call


def _linspace(start: Any, end: Any, steps: Any, **kwargs: Any) -> torch.Tensor:
    """`torch.linspace` fixes its number of steps."""
    index = torch.arange(steps, dtype=torch.float32)
    first, last = (torch.scalar_tensor(value) for value in (start, end))
    values = first + index * ((last - first) / index[-1].clamp(min=1))
    return values.to(kwargs.get("dtype") or values.dtype)


def _holds_sizes(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_holds_sizes, data))
    return isinstance(data, torch.SymInt)


def _tensor_of_sizes(data: Any, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    """`torch.as_tensor` fixes each size in `data`, and `torch.tensor` does not."""
    return torch.tensor(data, dtype=dtype)


def _pools_whole_map(args: Any, kwargs: dict[str, Any]) -> bool:
    """Matches `avg_pool2d(x, x.shape[2:])`, which fixes the size: kernels cannot be symbolic."""
    if len(args) + len(kwargs) != 2 or not args:
        return False
    kernel = args[1] if len(args) == 2 else kwargs["kernel_size"]
    sides = list(map(str, args[0].shape[-2:]))
    return isinstance(kernel, Sequence) and list(map(str, kernel)) == sides


def _inferred(x: torch.Tensor, given: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """What -1 stands for in a reshape, as a product of existing sizes, if it is one.

    PyTorch makes it a quotient that it cannot reduce. Each window block nests the last one's
    quotients in its own, and soon a single operator takes minutes to trace.
    """
    points = [
        {unsimplified(n): sympy.Integer(n.node.hint * probe[i % 3]) for i, n in enumerate(inputs)}
        for probe in _PROBES
    ]

    def values(sizes: Sequence[Any]) -> list[int]:
        product = sympy.Mul(*(n if isinstance(n, int) else n.node.expr for n in sizes))
        return [int(product.xreplace(point)) for point in points]

    free = [size for size in (*x.shape, *inputs[:1]) if not isinstance(size, int)]
    try:
        wanted = list(map(Fraction, values(x.shape), values(given), strict=True))
        for count in range(len(free) + 1):
            for factors in combinations(free, count):
                first, *others = (a / b for a, b in zip(wanted, values(factors), strict=True))
                if first.denominator == 1 and all(other == first for other in others):
                    return math.prod(factors, start=int(first))
    except TypeError, ZeroDivisionError:  # a size that depends on the data, or is zero
        pass
    return None


def contiguous_views() -> AbstractContextManager[None]:
    """Makes a traced view of contiguous data keep the size expressions that were passed to it.

    PyTorch derives them from the old sizes, as quotients that it cannot reduce. For MixFormer,
    that makes a trace five times as slow.
    """
    return traced_views(lambda stock: partial(_plain_view, stock))


def _plain_view(
    stock: Callable[..., Any], mode: Any, func: Any, x: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    sizes = args[0]
    symbolic = has_free_symbols(x) and not free_unbacked_symbols([x, *sizes])
    if not symbolic or -1 in (n for n in sizes if isinstance(n, int)) or not x.is_contiguous():
        return stock(mode, func, x, *args, **kwargs)
    return x.as_strided(sizes, [math.prod(sizes[n + 1 :]) for n in range(len(sizes))])
