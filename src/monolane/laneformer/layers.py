"""What a lane computes by itself. Activations are [lane, batch, token, value], and nothing here crosses lanes."""

import math

import torch
from torch import Tensor, nn
from transformers import Cache

from monolane.laneformer.config import LaneformerConfig


class Rotary(nn.Module):
    """RoPE on adjacent pairs of values, where transformers' Llama pairs the two halves of a head.

    It keeps no table, which a cast of the model to 16 bits would round.
    """

    def __init__(self, config: LaneformerConfig) -> None:
        super().__init__()
        self.head_size = config.head_dim
        self.rope = config.rope_parameters

    def forward(self, positions: Tensor) -> Tensor:
        """[batch, token] to FP32 [batch, 1, token, pair]: each pair's turn, as a complex number of length one."""
        angles = positions[:, None, :, None] * self._frequencies(positions.device)
        return torch.complex(angles.cos(), angles.sin())

    def _frequencies(self, device: torch.device) -> Tensor:
        rope = self.rope
        exponents = torch.arange(0, self.head_size, 2, dtype=torch.float32, device=device) / self.head_size
        frequencies: Tensor = 1 / rope["rope_theta"] ** exponents
        if rope["rope_type"] == "llama3":
            turns = rope["original_max_position_embeddings"] * frequencies / math.tau
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            unscaled = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies = (1 - unscaled) * frequencies / rope["factor"] + unscaled * frequencies
        return frequencies


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Turns values 2r and 2r + 1 of [batch, head, token, value] as one complex number, in FP32."""
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(heads.dtype)


class LaneLinear(nn.Module):
    """One ordinary matrix for each lane."""

    def __init__(self, lanes: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(lanes, outputs, inputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("lbti,loi->lbto", x, self.weight)


class LaneNorm(nn.Module):
    """RMSNorm of each lane. Shared gains are stored as `weight`, and gains by lane as `scale`."""

    def __init__(self, config: LaneformerConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.shared = config.replicated_rmsn_scale
        if self.shared:
            self.weight = nn.Parameter(torch.empty(config.hidden_size))
        else:
            self.scale = nn.Parameter(torch.empty(config.num_lanes, config.hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        gains = self.weight if self.shared else self.scale[:, None, None]
        return gains * nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype)


class FeedForward(nn.Module):
    def __init__(self, config: LaneformerConfig) -> None:
        super().__init__()
        lanes, width, inner = config.num_lanes, config.hidden_size, config.intermediate_size // config.num_lanes
        self.w1 = LaneLinear(lanes, width, inner)  # gate
        self.w3 = LaneLinear(lanes, width, inner)  # up
        self.w2 = LaneLinear(lanes, inner, width)  # down

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.w2(nn.functional.silu(self.w1(x)) * self.w3(x))
        return output


class Attention(nn.Module):
    """Heads never read one another, so those of all lanes attend in one call and share one cache."""

    def __init__(self, config: LaneformerConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.window = layer, config.window_of(layer)
        self.lanes, self.head_size = config.num_lanes, config.head_dim
        self.group = config.num_attention_heads // config.num_key_value_heads
        width = config.hidden_size
        queries = width // self.lanes
        self.wq = LaneLinear(self.lanes, width, queries)
        self.wk = LaneLinear(self.lanes, width, queries // self.group)
        self.wv = LaneLinear(self.lanes, width, queries // self.group)
        self.wo = LaneLinear(self.lanes, queries, width)

    def forward(self, x: Tensor, turns: Tensor, present: Tensor | None, cache: Cache | None) -> Tensor:
        q = rotate(self._as_heads(self.wq(x)), turns)
        k = rotate(self._as_heads(self.wk(x)), turns)
        v = self._as_heads(self.wv(x))
        if cache is not None:
            k, v = cache.update(k, v, self.layer)
        k, v = k.repeat_interleave(self.group, dim=1), v.repeat_interleave(self.group, dim=1)
        mask = self._visible(q.shape[2], k.shape[2], present, x.device)
        heads = nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)
        output: Tensor = self.wo(self._as_lanes(heads))
        return output

    def _as_heads(self, x: Tensor) -> Tensor:
        """To [batch, head, token, value], with lane 0's heads first."""
        return torch.unflatten(x, -1, (-1, self.head_size)).permute(1, 0, 3, 2, 4).flatten(1, 2)

    def _as_lanes(self, heads: Tensor) -> Tensor:
        return torch.unflatten(heads, 1, (self.lanes, -1)).permute(1, 0, 3, 2, 4).flatten(-2)

    def _visible(self, queries: int, keys: int, present: Tensor | None, device: torch.device) -> Tensor | None:
        """Which keys each query sees, or None for the causal triangle, which SDPA is faster without.

        Both are counted from the newest token, because a window's cache drops its oldest keys.
        """
        if queries == keys and present is None and self.window is None:
            return None
        age = torch.arange(-queries, 0, device=device)[:, None] - torch.arange(-keys, 0, device=device)
        visible = (age >= 0) & (age < (self.window or keys))
        if present is not None:
            # Padding sees itself, or its softmax would be over nothing.
            visible = visible & (present[:, None, None, -keys:].bool() | (age == 0))
        return visible
