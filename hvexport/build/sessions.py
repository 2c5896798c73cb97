"""Opens several sessions at once, since a runtime compiles a model mostly on one core."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from hvexport.export.portable import Portable
from hvexport.runtime.backends.session import Session, SessionError
from hvexport.runtime.machine import usable_cores

_SPARE_BYTES = 1 << 30
_ACTIVATIONS_PER_INPUT = 50  # about how many times its input a session keeps in activations
_MOST_SESSIONS = 6


def sessions_at_once(portable: Portable) -> int:
    """How many more sessions fit in the spare memory. It is 1 for a large model or input."""
    stored = (value.const_value for value in portable.model.graph.initializers.values())
    weights = sum(tensor.nbytes for tensor in stored if tensor is not None)
    inputs = sum(array.nbytes for array in portable.trials.held[0].feeds.values())
    fitting = _SPARE_BYTES // (2 * weights + _ACTIVATIONS_PER_INPUT * inputs + 1)
    return min(max(fitting, 1), _MOST_SESSIONS)


def open_together[Item](
    open_one: Callable[[Item], Session], items: Iterable[Item], most: int
) -> list[tuple[Item, Session | SessionError]]:
    """Opens up to `most` at a time, while this thread takes the next item from `items`."""

    def attempt(item: Item) -> tuple[Item, Session | SessionError]:
        try:
            return item, open_one(item)
        except SessionError as error:
            return item, error

    if most == 1:
        return list(map(attempt, items))
    pool = ThreadPoolExecutor(min(most, usable_cores()))
    try:
        return list(pool.map(attempt, items))
    finally:
        pool.shutdown(cancel_futures=True)
