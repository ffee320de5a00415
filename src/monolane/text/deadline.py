"""A limit on the time of code that has no way to be interrupted, as a Jinja template has none."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_CALLS_PER_CHECK = 1024  # reading a thread's clock is a system call


@contextmanager
def cpu_limit(limit_s: float) -> Iterator[None]:
    """Raises `TimeoutError` at a function call once this thread has worked so long. It makes calls slower."""
    end_s = time.thread_time() + limit_s
    calls = 0

    def on_call(*_: object) -> None:
        nonlocal calls
        calls += 1
        if calls % _CALLS_PER_CHECK == 0 and time.thread_time() > end_s:
            raise TimeoutError(f"it takes longer than the limit of {limit_s:g} s")

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
