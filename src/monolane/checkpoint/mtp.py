"""Where a checkpoint keeps its own draft layers: an MTP head or, in DeepSeek-V4's later release, DSpark."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from transformers import PreTrainedConfig

_HYBRID = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_QWEN4 = ("qwen4_text", "qwen4_exp_text", "qwen4_moe_text")
_AS_A_LAYER = ("deepseek_v3", "glm4_moe_lite")  # the head is stored as one more layer, after the model's last
_DSPARK_LAYERS = 3  # of the published release, whose config does not count them


@dataclass(frozen=True, kw_only=True)
class MtpModules:
    """The names of their modules."""

    hidden_norm: str
    fc: str  # takes what the model has computed
    embedding_norm: str = ""  # DSpark reads no token beside that
    embedding_fc: str = ""  # unless `fc` takes the embedding too
    layers: tuple[str, ...]
    norm: str  # before the head, or the connection that stands in its place
    gain_offset: float = 0.0  # added to the stored values of each norm

    @property
    def layer(self) -> str:
        """An MTP head's only one."""
        (only,) = self.layers
        return only


_QWEN_MTP = MtpModules(
    embedding_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    fc="mtp.fc",
    layers=("mtp.layers.0",),
    norm="mtp.norm",
    gain_offset=1.0,
)


def mtp_modules(config: PreTrainedConfig, names: Collection[str] = ()) -> MtpModules | None:
    """None for a family that has no such layers. `names` are those of the stored tensors, if there are any."""
    if config.model_type in _HYBRID:
        return _QWEN_MTP
    if config.model_type in _QWEN4:
        return replace(
            _QWEN_MTP, fc="mtp.fc_hidden", embedding_fc="mtp.fc_embedding", norm="mtp.hyper_connection_mixer"
        )
    if config.model_type == "deepseek_v4":
        return _dspark(names) if getattr(config, "dspark_block_size", None) else _deepseek_v4_mtp()
    return _as_a_layer(config, names) if config.model_type in _AS_A_LAYER else None


def _as_a_layer(config: PreTrainedConfig, names: Collection[str]) -> MtpModules:
    """The files count before the config, in which a user may have cut the model short."""
    stored = [name.partition(".eh_proj.")[0] for name in names if ".eh_proj." in name]
    layer = min(stored, key=lambda name: (len(name), name), default=f"model.layers.{config.num_hidden_layers}")
    return MtpModules(
        embedding_norm=f"{layer}.enorm",
        hidden_norm=f"{layer}.hnorm",
        fc=f"{layer}.eh_proj",
        layers=(layer,),
        norm=f"{layer}.shared_head.norm",
    )


def _deepseek_v4_mtp() -> MtpModules:
    return MtpModules(
        embedding_norm="mtp.0.enorm",
        hidden_norm="mtp.0.hnorm",
        fc="mtp.0.h_proj",
        embedding_fc="mtp.0.e_proj",
        layers=("mtp.0",),
        norm="mtp.0.norm",
    )


def _dspark(names: Collection[str]) -> MtpModules:
    stored = {found[0] for name in names if (found := re.match(r"mtp\.\d+", name))}
    layers = tuple(f"mtp.{layer}" for layer in range(len(stored) or _DSPARK_LAYERS))
    return MtpModules(hidden_norm="mtp.0.main_norm", fc="mtp.0.main_proj", layers=layers, norm=f"{layers[-1]}.norm")
