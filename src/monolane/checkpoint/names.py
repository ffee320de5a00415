"""What reading a checkpoint needs to know of the families' names for their tensors."""

from collections.abc import Collection
from dataclasses import dataclass

from monolane.checkpoint.lane_config import LANEFORMER

OFFLOADABLE = ".ngram_embedding."  # in the name of a table that is read as it is stored, whatever its type
EXPERT_TABLE = "tid2eid"  # ends the name of the one tensor of whole numbers: the experts of each token id
STREAM_GATES = ("input_mix_weight_down", "input_mix_weight_up", "block_inject_weight")  # a gated connection's matrices

_NEVER_QUANTISED = (
    # Small, and all of them gates: a coarser router would choose other experts, and a coarser decay would add up.
    *("mlp.gate", "ffn.gate", "mlp.router", "shared_expert_gate", "in_proj_ba", "in_proj_b", "in_proj_a"),
    *("index_qk_proj", *STREAM_GATES),
    "kv_b_proj",  # latent attention multiplies by a part of it transposed, across any groups of columns
    "markov_w1",  # DSpark looks its rows up
)
_PLAIN_ENDINGS = tuple(f".{module}.weight" for module in _NEVER_QUANTISED)
# Beside a vision tower, how the names of the tensors may start, in transformers and in Kimi; and the head's name.
_NESTED = {"model.language_model.": "lm_head.weight", "language_model.model.": "language_model.lm_head.weight"}


def may_be_quantised(name: str, shape: tuple[int, ...]) -> bool:
    """Whether the engine can hold this tensor in fewer than 16 bits."""
    return len(shape) == 2 and name.endswith(".weight") and not name.endswith(_PLAIN_ENDINGS)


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
