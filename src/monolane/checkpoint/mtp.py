"""Where a checkpoint keeps its MTP head. Two layouts are published, of the same equations."""

from collections.abc import Collection
from dataclasses import dataclass

from transformers import PreTrainedConfig

HYBRID = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")  # their norms are stored as their gains less one
_AS_A_LAYER = ("deepseek_v3", "glm4_moe_lite")  # the head is stored as one more layer, after the model's last


@dataclass(frozen=True, kw_only=True)
class MtpModules:
    """The names of the head's modules."""

    embedding_norm: str
    hidden_norm: str
    fc: str
    layer: str
    norm: str
    gain_offset: float = 0.0  # added to the stored values of each norm


def mtp_modules(config: PreTrainedConfig, names: Collection[str] = ()) -> MtpModules | None:
    """None for a family that has no such head. `names` are those of the stored tensors, if there are any."""
    if config.model_type in HYBRID:
        return MtpModules(
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            fc="mtp.fc",
            layer="mtp.layers.0",
            norm="mtp.norm",
            gain_offset=1.0,
        )
    if config.model_type not in _AS_A_LAYER:
        return None
    # The files count before the config, in which a user may have cut the model short.
    stored = [name.partition(".eh_proj.")[0] for name in names if ".eh_proj." in name]
    layer = min(stored, key=lambda name: (len(name), name), default=f"model.layers.{config.num_hidden_layers}")
    return MtpModules(
        embedding_norm=f"{layer}.enorm",
        hidden_norm=f"{layer}.hnorm",
        fc=f"{layer}.eh_proj",
        layer=layer,
        norm=f"{layer}.shared_head.norm",
    )
