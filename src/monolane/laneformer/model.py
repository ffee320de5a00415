"""Delayed Tensor Parallelism: a lane adds its own output at once, and the other lanes' outputs some layers later.

Activations are [lane, batch, token, value]. Within the layers, only `Exchange` crosses lanes.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Cache, DynamicCache, GenerationMixin, PreTrainedModel, initialization
from transformers.modeling_outputs import CausalLMOutputWithPast

from monolane.laneformer.config import LaneformerConfig


def rope_turns(config: LaneformerConfig, positions: Tensor) -> Tensor:
    """[batch, token] to FP32 [batch, 1, token, pair]: each pair's turn, as a complex number of length one.

    No table is kept, since a cast of the model to 16 bits would round it.
    """
    rope = config.rope_parameters
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device=positions.device) / config.head_dim
    frequencies = 1 / rope["rope_theta"] ** exponents
    if rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / math.tau
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        unscaled = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - unscaled) * frequencies / rope["factor"] + unscaled * frequencies
    angles = positions[:, None, :, None] * frequencies
    return torch.complex(angles.cos(), angles.sin())


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Turns values 2r and 2r + 1 of each head together, in FP32. Transformers' Llama pairs the two halves instead."""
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


class Exchange:
    """What passes between the lanes, for one kind of block and one forward pass. The delay is in depth, not in time."""

    def __init__(self, config: LaneformerConfig, enabled: bool) -> None:
        self.delay, self.early, self.enabled = config.broadcast_delay, config.use_early_comm, enabled
        self.outputs: list[Tensor] = []

    def mix(self, output: Tensor) -> Tensor:
        """Takes each layer's raw output in turn, and gives what each lane adds to its residual."""
        layer = len(self.outputs)
        self.outputs.append(output)
        if layer < self.delay and self.early:
            return output.sum(0, keepdim=True)
        if layer < self.delay or not self.enabled:
            return math.sqrt(len(output)) * output  # as large as a sum of independent lanes
        if self.delay == 0:  # the rule below, less the rounding that would let the lanes drift apart
            return output.sum(0, keepdim=True)
        sent = self.outputs[layer - self.delay]
        return output + (sent.sum(0, keepdim=True) - sent)


class Layer(nn.Module):
    """Only names its parts: the decoder runs them, since what a lane adds depends on earlier layers."""

    def __init__(self, config: LaneformerConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = LaneNorm(config)
        self.attention = Attention(config, layer)
        self.ffn_norm = LaneNorm(config)
        self.feed_forward = FeedForward(config)


class Decoder(nn.Module):
    def __init__(self, config: LaneformerConfig) -> None:
        super().__init__()
        self.config = config
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers: Any = nn.ModuleList(Layer(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = LaneNorm(config)

    def forward(self, ids: Tensor, positions: Tensor, present: Tensor | None, cache: Cache | None) -> Tensor:
        """The normalised residuals, [lane, batch, token, value]. What the last layers send never arrives."""
        config = self.config
        turns = rope_turns(config, positions)
        attention, mlp = Exchange(config, config.use_attention_comm), Exchange(config, config.use_mlp_comm)
        x = self.tok_embeddings(ids).expand(config.num_lanes, -1, -1, -1)
        for layer in self.layers:
            x = x + attention.mix(layer.attention(layer.attention_norm(x), turns, present, cache))
            x = x + mlp.mix(layer.feed_forward(layer.ffn_norm(x)))
        normalised: Tensor = self.norm(x.sum(0, keepdim=True) if config.sums_lanes_before_norm else x)
        return normalised


class Head(nn.Module):
    """Scores the mean of the lanes, or has each lane score its own share of the vocabulary."""

    def __init__(self, config: LaneformerConfig) -> None:
        super().__init__()
        self.by_lane = config.lm_head_type == "vocab_parallel"
        split = self.by_lane and not config.tie_word_embeddings  # a tied table keeps the embedding's shape
        rows = (config.num_lanes, config.vocab_size // config.num_lanes) if split else (config.vocab_size,)
        self.weight = nn.Parameter(torch.empty(*rows, config.hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        if self.by_lane:
            shares = self.weight.view(len(x), -1, x.shape[-1])
            return torch.einsum("lbti,lvi->btlv", x, shares).flatten(-2)
        return nn.functional.linear(x.mean(0), self.weight)


class LaneformerForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config: LaneformerConfig
    base_model_prefix = "model"
    _supports_sdpa = True
    _tied_weights_keys = {"lm_head.weight": "model.tok_embeddings.weight"}  # noqa: RUF012
    _input_embed_layer = "tok_embeddings"

    def __init__(self, config: LaneformerConfig) -> None:
        super().__init__(config)
        self.model = Decoder(config)
        self.lm_head = Head(config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        for values in module.parameters(recurse=False):
            if isinstance(module, LaneNorm):
                initialization.ones_(values)
            else:
                initialization.normal_(values, std=self.config.initializer_range)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        cache: Cache | None = None,
        return_dict: bool = True,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """As transformers' causal models, whose newer versions say `cache` for `past_key_values`.

        `attention_mask` is [batch, cached and new tokens], with 0 for padding.
        """
        cache = past_key_values if cache is None else cache
        if cache is None and (self.config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache(config=self.config)
        if cache is not None and not isinstance(cache, DynamicCache):
            raise ValueError(f"Laneformer takes a DynamicCache, not a {type(cache).__name__}")
        if position_ids is None:
            first = 0 if cache is None else cache.get_seq_length()
            position_ids = first + torch.arange(input_ids.shape[1], device=input_ids.device)[None]

        lanes = self.model(input_ids, position_ids, attention_mask, cache)
        logits = self.lm_head(lanes[:, :, -logits_to_keep:])
        loss: Any = None
        if labels is not None:
            loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        output = CausalLMOutputWithPast(loss, logits, cache)  # by position, for the cache's two names
        return output if return_dict else output.to_tuple()


AutoModelForCausalLM.register(LaneformerConfig, LaneformerForCausalLM, exist_ok=True)
