"""Monolane: an LLM inference engine that decodes one request inside one persistent GPU kernel."""

from typing import TYPE_CHECKING

from monolane.errors import MonolaneError
from monolane.sampling import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from monolane.llm import LLM

__all__ = ["LLM", "MonolaneError", "SamplingParams", "StructuredOutputsParams"]


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, which `monolane --help` should not pay.
    if name == "LLM":
        from monolane.llm import LLM

        return LLM
    raise AttributeError(f"module 'monolane' has no attribute {name!r}")
