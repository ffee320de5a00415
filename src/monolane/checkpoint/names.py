"""What reading a checkpoint needs to know of the families' names for their tensors."""

from collections.abc import Collection
from dataclasses import dataclass

from monolane.checkpoint.lane_config import LANEFORMER

EXPERT_TABLE = "tid2eid"  # ends the name of the one tensor of whole numbers: the experts of each token id

# Beside a vision tower, how the names of the tensors may start, in transformers and in Kimi; and the head's name.
_NESTED = {"model.language_model.": "lm_head.weight", "language_model.model.": "language_model.lm_head.weight"}


@dataclass(frozen=True)
class OuterNames:
    """Those that lead to the layers and to the two tables."""

    body: str = "model."  # how every name but the head's starts
    layers: str = "layers"  # what follows that, before a layer's number
    embedding: str = "embed_tokens"
    head: str = "lm_head.weight"


def may_be_nested(model_type: str) -> bool:
    """Whether only the stored names can tell what `outer_names` gives."""
    return model_type.endswith("_text") or model_type == "deepseek_v3"


def outer_names(model_type: str, stored: Collection[str]) -> OuterNames:
    """A text part that was saved alone may keep its nested names, and transformers saves Kimi's layers as `blocks`."""
    if model_type == "deepseek_v4":
        return OuterNames(body="", embedding="embed", head="head.weight")
    if model_type == LANEFORMER:
        return OuterNames(embedding="tok_embeddings")
    body = next((body for body in _NESTED if any(name.startswith(body) for name in stored)), OuterNames.body)
    layers = "blocks" if f"{body}blocks.0.input_layernorm.weight" in stored else OuterNames.layers
    return OuterNames(body, layers, head=_NESTED.get(body, OuterNames.head))
