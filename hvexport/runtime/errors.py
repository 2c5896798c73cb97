"""The failures that users are told about, each with its exit status."""


class HvexportError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_status = 1


class CheckFailed(HvexportError):
    """A parity or regression check failed."""


class InputError(HvexportError):
    """Bad input or usage."""

    exit_status = 2
