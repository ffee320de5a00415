"""The oracles of draft layers with several streams: transformers' own decoder layers, and the equations around them.

Those follow vLLM and SGLang for Qwen4, and DeepSeek's inference code for V4. A layer runs as a model of its own, with
no cache, on all rows that a draft sees.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, rms_norm

from monolane.check.drafts import Drafted, Round, read_tensor
from monolane.check.reference import adapter_for, empty_model, fill, hook_routers, oracle_mode, stored_name
from monolane.check.routing import RouterHook
from monolane.checkpoint.folder import Checkpoint
from monolane.models.draft_stages import MtpModules
from monolane.models.drafters import require_mtp
from monolane.weights.formats import Format


@dataclass(frozen=True)
class _Weights:
    """The checkpoint's, as the engine holds them, in the type to compute in."""

    checkpoint: Checkpoint
    modules: MtpModules
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def beside(cls, checkpoint: Checkpoint, states: Tensor) -> "_Weights":
        return cls(checkpoint, require_mtp(checkpoint), states.dtype, states.device)

    def of(self, module: str, *shape: int) -> Tensor:
        name = f"{module}.weight"
        format = adapter_for(self.checkpoint).format_of(self.checkpoint, name, shape)
        return read_tensor(self.checkpoint, name, shape, format, self.dtype, self.device)

    def tables(self, head_format: Format | None) -> list[Tensor]:
        """The embedding's and the head's."""
        checkpoint, config = self.checkpoint, self.checkpoint.config
        shape = (config.vocab_size, config.hidden_size)
        return [
            read_tensor(checkpoint, stored_name(checkpoint, name), shape, format, self.dtype, self.device)
            for name, format in zip(checkpoint.tables, (None, head_format), strict=True)
        ]

    def product(self, norm: str, matrix: str, norm_values: int) -> Callable[[Tensor], Tensor]:
        """A norm over each so many values of [row, vector, hidden], and then a square matrix."""
        hidden = self.checkpoint.config.hidden_size
        gains, weights = self.of(norm, norm_values).float() + self.modules.gain_offset, self.of(matrix, hidden, hidden)
        return lambda rows: linear(self.normed(rows.reshape(-1, norm_values), gains).view(rows.shape), weights)

    def normed(self, rows: Tensor, gains: Tensor) -> Tensor:
        return rms_norm(rows.float(), gains.shape, gains.float(), self.checkpoint.config.rms_norm_eps).to(self.dtype)


class _Layer:
    """One draft layer, and then the connection and any norm that stand before the drafter's head."""

    def __init__(self, weights: _Weights, name: str, on_routing: RouterHook | None) -> None:
        checkpoint, config = weights.checkpoint, copy.deepcopy(weights.checkpoint.config)
        config.num_hidden_layers = 1
        attention, ends = adapter_for(checkpoint).configure_draft_layer(config, weights.modules)
        implementations = {"attn_implementation": attention, "experts_implementation": "eager"}
        alone = replace(checkpoint, config=config)
        self._decoder = empty_model(alone, weights.dtype, weights.device, **implementations).model
        for own, stored in {"layers.0": name, **ends}.items():
            for prefix, module in self._decoder.get_submodule(own).named_modules(prefix=stored):
                fill(module, prefix, checkpoint, weights.device)
        if on_routing:
            hook_routers(self._decoder, checkpoint, on_routing)

    def run(self, streams: Tensor, first: int, drafts: int, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """For the last `drafts` rows of [row, stream, hidden]: their new streams, and what the head would get.

        The rows' positions start at `first`. In attention's input, `context` takes the place of all earlier rows.
        """
        (layer,), earlier, outputs = self._decoder.layers, len(streams) - drafts, []

        def with_streams(_: object, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return streams.view(given[0].shape), *given[1:]

        hooks = [
            layer.register_forward_pre_hook(with_streams),
            layer.register_forward_hook(lambda _, given, output: outputs.append(output[0, earlier:])),
            # The experts would take most of the time, and nothing depends on what they give the earlier rows.
            layer.mlp.register_forward_pre_hook(lambda _, given: (given[0][:, earlier:], *given[1:])),
            layer.mlp.register_forward_hook(lambda _, given, output: pad(output, (0, 0, earlier, 0))),
        ]
        if context is not None:
            hooks.append(
                layer.input_layernorm.register_forward_hook(
                    lambda _, given, output: torch.cat((context[None], output[:, earlier:]), dim=1)
                )
            )
        positions = torch.arange(first, first + len(streams), device=streams.device)[None]
        mixed = self._decoder(inputs_embeds=streams[None, :, 0], position_ids=positions, use_cache=False)[0]
        for hook in hooks:
            hook.remove()
        return outputs[0].reshape(streams[earlier:].shape), mixed[0, earlier:]


def streams_mtp_drafts(
    checkpoint: Checkpoint,
    tokens: Sequence[int],
    states: Tensor,
    rounds: Sequence[Round],
    head_format: Format | None = None,
    on_routing: RouterHook | None = None,
) -> Drafted:
    """As `mtp_drafts`, from the streams that the model's last layer leaves."""
    weights, config = _Weights.beside(checkpoint, states), checkpoint.config
    modules, hidden, window = weights.modules, config.hidden_size, getattr(config, "sliding_window", None)
    (embedding, head), layer = weights.tables(head_format), _Layer(weights, modules.layer, on_routing)
    of_token = weights.product(modules.embedding_norm, modules.embedding_fc, hidden)
    norm_values = states.shape[1] if adapter_for(checkpoint).joint_mtp_norm else hidden
    of_streams = weights.product(modules.hidden_norm, modules.fc, norm_values)

    def joined(following: Sequence[int], streams: Tensor) -> Tensor:
        return of_streams(streams) + of_token(embedding[list(following), None])

    outputs = []
    with oracle_mode():
        known = joined(tokens[1 : len(states) + 1], states.view(len(states), -1, hidden))
        for each in rounds:
            rows = known[: each.anchor]
            for draft in each.drafts:
                first = max(0, len(rows) - window) if window else 0
                streams, output = layer.run(rows[first:], first, 1)
                rows = torch.cat((rows, joined([draft], streams)))
                outputs.append(output)
        logits = linear(torch.cat(outputs), head).float()
    return Drafted(logits, logits)


def dspark_drafts(
    checkpoint: Checkpoint,
    tokens: Sequence[int],
    states: Tensor,
    rounds: Sequence[Round],
    head_format: Format | None = None,
    on_routing: RouterHook | None = None,
) -> Drafted:
    """DeepSeek-V4's, from its taps. One layer is held at a time, so the hook gets all rounds of each in turn."""
    weights, config = _Weights.beside(checkpoint, states), checkpoint.config
    modules, hidden, (embedding, head) = weights.modules, config.hidden_size, weights.tables(head_format)
    markov, shape = f"{modules.layers[-1]}.markov_head.markov", (config.vocab_size, config.dspark_markov_rank)
    masked = ([tokens[each.anchor]] + [config.dspark_noise_token_id] * (len(each.drafts) - 1) for each in rounds)
    blocks = [embedding[ids, None].expand(-1, config.hc_mult, -1) for ids in masked]

    def through(layer: _Layer, streams: Tensor, anchor: int) -> tuple[Tensor, Tensor]:
        first = max(0, anchor - config.sliding_window)
        return layer.run(pad(streams, (0, 0, 0, 0, anchor - first, 0)), first, len(streams), context[first:anchor])

    with oracle_mode():
        context = linear(states, weights.of(modules.fc, hidden, states.shape[1]))
        context = weights.normed(context, weights.of(modules.hidden_norm, hidden))
        for name in modules.layers:
            layer = _Layer(weights, name, on_routing)
            results = [through(layer, streams, each.anchor) for streams, each in zip(blocks, rounds, strict=True)]
            blocks = [streams for streams, _ in results]
            del layer
        previous = [token for each in rounds for token in (tokens[each.anchor], *each.drafts[:-1])]
        bigrams = linear(weights.of(f"{markov}_w1", *shape)[previous], weights.of(f"{markov}_w2", *shape))
        logits = linear(torch.cat([output for _, output in results]), head).float() + bigrams.float()
    return Drafted(logits, logits)
