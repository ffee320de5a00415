"""Requests in, tokens out: the queue, who gets memory, and what runs next. Token ids only."""

from monolane.engine.engine import Engine, Ticket
from monolane.engine.request import Budget, Constraint, Request, Update
from monolane.engine.scheduler import EngineStatus

__all__ = ["Budget", "Constraint", "Engine", "EngineStatus", "Request", "Ticket", "Update"]
