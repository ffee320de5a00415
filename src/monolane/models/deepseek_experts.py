"""The experts of DeepSeek-V3 and V4, and of the families that follow them: GLM and Kimi."""

from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from monolane.blocks.experts import Experts, SharedExpert
from monolane.blocks.router import Router, Scoring
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.names import EXPERT_TABLE
from monolane.checkpoint.source import STACK
from monolane.errors import MonolaneError
from monolane.fused.products import Gate
from monolane.models import settings
from monolane.models.experts import experts_stage, width_apart
from monolane.models.model import Stage
from monolane.weights.codes import weights_of

_V4_SCORINGS: dict[str, Scoring] = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}
_MAX_GROUPS = 32  # the kernel has a bit for each
# Transformers ignores these, so another value would give the logits of some other model.
_SWITCHES: dict[str, tuple[object, ...]] = {"topk_method": ("noaux_tc",), "moe_layer_freq": (1,), "mlp_bias": (False,)}
_V3_SWITCHES = _SWITCHES | {"scoring_func": ("sigmoid",), "swiglu_limit": ()}
_V4_SWITCHES = _SWITCHES | {"norm_topk_prob": (True,), "n_shared_experts": (1,), "n_group": (1,)}


def deepseek_experts(checkpoint: Checkpoint, layer: str, *, hashed: bool = False, published: bool = False) -> Stage:
    """The experts of the layer whose tensors' names start with `layer`, such as `model.layers.3.`.

    With `hashed`, a table gives each token its experts, as in V4's first layers. The names are transformers', or with
    `published` those of V4's own files.
    """
    config, names = checkpoint.config, _names(layer, published)
    is_v4 = config.model_type == "deepseek_v4"
    settings.refuse_switches(config, _V4_SWITCHES if is_v4 else _V3_SWITCHES)
    hidden, width = (settings.count(config, key, settings.TILE) for key in ("hidden_size", "moe_intermediate_size"))
    shared = None
    if config.n_shared_experts not in (None, 0):  # several are stored as one wider one
        shared_width = settings.count(config, "n_shared_experts") * width
        shared = SharedExpert(apart_width=width_apart(checkpoint, names, hidden, width, shared_width))
    scale = settings.positive(config.routed_scaling_factor, "routed_scaling_factor")
    router = Router(*settings.experts(config, shared=int(bool(shared))), "sigmoid", scale=scale, selection_bias=True)
    router = _v4_router(config, router) if is_v4 else _v3_router(config, router)
    if hashed:
        router = replace(router, selection_bias=False, table_tokens=settings.count(config, "vocab_size"))
        _check_table(checkpoint, names["expert_table"], router)
    gate = Gate(settings.positive(config.swiglu_limit, "swiglu_limit")) if is_v4 else Gate()
    return experts_stage(Experts(hidden, width, router, settings.norm_eps(config), gate=gate, shared=shared), names)


def _names(layer: str, published: bool) -> dict[str, str]:
    if published:
        module, norm, bias = f"{layer}ffn", "ffn_norm", "bias"
        matrices = {"gate": "w1", "up": "w3", "down": "w2"}
    else:
        module, norm, bias = f"{layer}mlp", "post_attention_layernorm", "e_score_correction_bias"
        matrices = {part: f"{part}_proj" for part in ("gate", "up", "down")}
    return {
        "norm": f"{layer}{norm}.weight",
        "router": f"{module}.gate.weight",
        "selection_bias": f"{module}.gate.{bias}",
        "expert_table": f"{module}.gate.{EXPERT_TABLE}",
        **{part: f"{module}{STACK}{name}.weight" for part, name in matrices.items()},
        **{f"shared_{part}": f"{module}.shared_experts.{name}.weight" for part, name in matrices.items()},
    }


def _v3_router(config: PreTrainedConfig, router: Router) -> Router:
    router = replace(router, normalised=bool(config.norm_topk_prob))
    groups = settings.count(config, "n_group", most=_MAX_GROUPS)
    chosen_groups = settings.count(config, "topk_group", most=groups)
    if chosen_groups == groups:
        return router
    size, left = divmod(router.count, groups)
    if left or size < 2:
        raise MonolaneError(f"n_group ({groups}) must divide the {router.count} experts into groups of two or more")
    if chosen_groups * size < router.chosen:
        raise MonolaneError(f"topk_group ({chosen_groups}) leaves fewer experts than num_experts_per_tok")
    return replace(router, groups=groups, chosen_groups=chosen_groups)


def _v4_router(config: PreTrainedConfig, router: Router) -> Router:
    if config.scoring_func not in _V4_SCORINGS:
        raise MonolaneError(f"scoring_func={config.scoring_func!r} is not supported: {' and '.join(_V4_SCORINGS)} are")
    return replace(router, scoring=_V4_SCORINGS[config.scoring_func])


def _check_table(checkpoint: Checkpoint, name: str, router: Router) -> None:
    """The kernels use its entries as indices, and check no bounds."""
    if checkpoint.files is None:
        return
    for slab in checkpoint.files.slabs(name, (checkpoint.config.vocab_size, router.chosen), torch.device("cpu")):
        experts = weights_of(slab).sort(dim=1).values
        if experts.min() < 0 or experts.max() >= router.count:
            raise MonolaneError(f"tensor {name} lists an expert that is none of the layer's {router.count}")
        if (experts.diff(dim=1) == 0).any():
            raise MonolaneError(f"tensor {name} gives a token the same expert twice, which is not supported")
