"""Models that no family describes, put together from blocks. Each has a twin of plain modules, which is the oracle."""

import copy

import torch
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding

from monolane.backends import BackendOptions
from monolane.backends.kernel import KernelBackend
from monolane.blocks import Attention, Embedding, Head, Mlp
from monolane.check.compare import Reference
from monolane.models.model import Model, Stage
from monolane.models.rope import rope_of
from tests.support.kernel import open_machine, poison

VOCAB, HIDDEN, EPS = 320, 64, 1e-6


class Twin(nn.Module):
    """One block: `inner` after a norm. `parts` maps the block's name for each tensor to its name in `inner`."""

    def __init__(self, block, inner, parts):
        super().__init__()
        self.block, self.inner, self.parts, self.norm = block, inner, parts, LlamaRMSNorm(HIDDEN, EPS)

    def forward(self, x):
        return self.inner(self.norm(x))


class _Attention(LlamaAttention):
    def __init__(self, config, window):
        super().__init__(config, 0)
        self.rotary, self.window = [LlamaRotaryEmbedding(config)], window  # in a list, so that it stays FP32

    def forward(self, x):
        positions = torch.arange(x.shape[1])
        age = positions[:, None] - positions
        mask = torch.zeros(age.shape, dtype=x.dtype).masked_fill((age < 0) | (age >= self.window), -torch.inf)
        return super().forward(x, self.rotary[0](x, positions[None]), mask[None, None])[0]


def attention(heads, kv_heads, head_dim, theta, window=None):
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    config = LlamaConfig(**sizes, rope_parameters={"rope_type": "default", "rope_theta": theta})
    config._attn_implementation = "eager"
    block = Attention(HIDDEN, heads, kv_heads, head_dim, EPS, rope_of(config, head_dim), window=window)
    parts = {part: f"{part[0]}_proj.weight" for part in ("q", "k", "v", "out")}
    return Twin(block, _Attention(config, window or 1 << 30), parts)


def mlp(width):
    inner = LlamaMLP(LlamaConfig(hidden_size=HIDDEN, intermediate_size=width))
    return Twin(Mlp(HIDDEN, width, EPS), inner, {part: f"{part}_proj.weight" for part in ("gate", "up", "down")})


class Assembled(nn.Module):
    """It is also the source of the engine's tensors."""

    def __init__(self, twins):
        super().__init__()
        self.embedding, self.twins = nn.Embedding(VOCAB, HIDDEN), nn.ModuleList(twins)
        self.head = Twin(Head(VOCAB, HIDDEN, EPS), nn.Linear(HIDDEN, VOCAB, bias=False), {"table": "weight"})
        generator = torch.Generator().manual_seed(0)
        for name, values in self.named_parameters():
            gain = 1.8 if name.endswith(("q_proj.weight", "k_proj.weight")) else 1  # for peaked attention
            mean, deviation = (1, 0.2) if values.ndim == 1 else (0, gain * values.shape[1] ** -0.5)
            values.data.normal_(mean, 1 if name == "embedding.weight" else deviation, generator=generator)
        self.bfloat16().requires_grad_(False)

    def forward(self, tokens):
        x = self.embedding(torch.tensor([tokens]))
        for twin in self.twins:
            x = x + twin(x)
        return self.head(x)[0].float()

    def model(self):
        stages = [Stage(Embedding(VOCAB, HIDDEN), {"table": "embedding.weight"})]
        for name, twin in self.named_modules():
            if isinstance(twin, Twin):
                names = {part: f"{name}.inner.{own}" for part, own in twin.parts.items()}
                stages.append(Stage(twin.block, names | {"norm": f"{name}.norm.weight"}))
        return Model(tuple(stages), VOCAB, max_positions=1024)

    def slabs(self, name, shape, device, band=None):
        values = self.get_parameter(name).data.to(device)
        yield values if band is None else values[band.start : band.stop]

    def open_kernel(self, machine, ranks=1):
        options = BackendOptions(kv_cache_gb=0.02, tensor_parallel_size=ranks)
        backend = KernelBackend(open_machine(machine), self.model(), self, torch.bfloat16, options)
        poison(backend)
        return backend

    def reference(self, tokens, count):
        """For the last `count` tokens."""
        return Reference(*(each(tokens[:-1])[-count:] for each in (copy.deepcopy(self).float(), self)))
