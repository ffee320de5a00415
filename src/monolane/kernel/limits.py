"""A smaller card's limits on the machine at hand, so that tests and benchmarks can run that card's kernel."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from monolane.kernel.target import Target


@dataclass(frozen=True, kw_only=True)
class Limits:
    sms: int = sys.maxsize
    shared_bytes: int = sys.maxsize
    bulk_copies: bool = True


PLAIN_LOADS = Limits(bulk_copies=False)
RTX_4090 = Limits(sms=128, shared_bytes=99 << 10, bulk_copies=False)

_imposed: ContextVar[Limits | None] = ContextVar("limits", default=None)


@contextmanager
def imposed(limits: Limits) -> Iterator[None]:
    """On the machines that this thread opens inside the block. Other ranks know nothing of it."""
    token = _imposed.set(limits)
    try:
        yield
    finally:
        _imposed.reset(token)


def limited(target: Target) -> Target:
    limits = _imposed.get() or Limits()
    return replace(
        target,
        sms=min(target.sms, limits.sms),
        shared_bytes=min(target.shared_bytes, limits.shared_bytes),
        bulk_copies=target.bulk_copies and limits.bulk_copies,
    )
