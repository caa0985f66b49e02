"""Finds out whether the device really computed what it was given.

On Metal a command buffer that fails, as it does when memory runs out, leaves its outputs unwritten. `mx.eval` may
still return, and the error is raised once, by a later call on that stream, which may be another request's.
"""

import threading

import mlx.core as mx
from mlx_lm.generate import generation_stream

_failures = 0
_of_thread = threading.local()
"""Has the latest certain `failure`. Each thread has streams of its own."""


class DeviceFailure(RuntimeError):
    """Reports that work which seemed to be done was not."""


def synchronize() -> None:
    """Waits for this thread's work, and raises DeviceFailure if any of it has failed."""
    try:
        mx.synchronize()
        mx.synchronize(generation_stream)  # mlx-lm's own loops compute there.
    except RuntimeError as error:
        failure = DeviceFailure(str(error))
        note_error(failure)
        raise failure from error


def note_error(error: BaseException) -> None:
    """Counts an error that may be the device's. MLX raises those as plain RuntimeErrors."""
    global _failures
    if isinstance(error, RuntimeError):
        _failures += 1
    if is_certain_failure(error):
        _of_thread.failure = DeviceFailure(str(error))


def failure_count() -> int:
    """Returns a number that changes at each such error. A cache that was running across a change is not trusted."""
    return _failures


def latest_certain_failure() -> DeviceFailure | None:
    """Returns a new object after each failure that may have spoiled this thread's earlier results."""
    return getattr(_of_thread, "failure", None)


def is_certain_failure(error: BaseException) -> bool:
    """Returns whether the error says that earlier results were wrong, and not just that this call failed."""
    return isinstance(error, DeviceFailure) or (type(error) is RuntimeError and "command buffer" in str(error).lower())
