"""Ordinary blocks on a residual of four streams, against transformers' modules for the connections."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextGatedResidual

from monolane.blocks.connections import STREAMS, GatedConnection, HyperConnection
from monolane.models.model import Stage, Stored
from tests.support.assembled import EPS, HIDDEN, Assembled, attention, mlp
from tests.support.kernel import MACHINES, finish_all, forced, free_pages, new_job, prefilled, random_tokens

RANK, ROUNDS = 32, 20
CONFIG = SimpleNamespace(
    hidden_size=HIDDEN,
    rms_norm_eps=EPS,
    hc_mult=STREAMS,
    hc_count=STREAMS,
    hc_lowrank=RANK,
    hc_sinkhorn_iters=ROUNDS,
    hc_eps=1e-6,
)


class Connected(Assembled):
    def __init__(self, twins):
        super().__init__(twins)
        self.links = nn.ModuleList(self.link(index < len(twins)) for index in range(len(twins) + 1))
        generator = torch.Generator().manual_seed(1)
        for values in self.links.parameters():
            values.data.normal_(0, 0.5 if values.ndim == 1 else 3 * values.shape[1] ** -0.5, generator=generator)
        self.bfloat16().requires_grad_(False)

    def forward(self, tokens):
        streams = self.embedding(torch.tensor([tokens]))[:, :, None].expand(-1, -1, STREAMS, -1).contiguous()
        for link, twin in zip(self.links[:-1], self.twins, strict=True):
            streams = self.around(link, twin, streams)
        return self.head(self.last(streams))[0].float()

    def model(self):
        plain = super().model()
        embedding, *others = plain.stages
        links = [self.stage(f"links.{index}.", index < len(self.twins)) for index in range(len(others))]
        return replace(plain, stages=(embedding, *(each for pair in zip(links, others, strict=True) for each in pair)))


class Hyper(Connected):
    def link(self, writes):
        return (deepseek.DeepseekV4HyperConnection if writes else deepseek.DeepseekV4HyperHead)(CONFIG)

    def around(self, link, twin, streams):
        write, carry, x = link(streams)
        return write.to(x.dtype)[..., None] * twin(x)[:, :, None] + carry.to(x.dtype).mT @ streams

    def last(self, streams):
        return self.links[-1](streams)

    def stage(self, module, writes):
        block, module = HyperConnection(HIDDEN, EPS, writes, ROUNDS, 1e-6), module + ("" if writes else "hc_")
        mixer = Stored(f"{module}fn", (block.outputs, STREAMS * HIDDEN), block.mixer_places())
        return Stage(block, {"base": f"{module}base", "scale": f"{module}scale"}, layouts={"mixer": (mixer,)})


class Gated(Connected):
    def link(self, writes):
        return Qwen4ExpTextGatedResidual(CONFIG, use_combine=writes)

    def around(self, link, twin, streams):
        x, _, write = link(streams.flatten(2))
        return streams + write[..., None] * twin(x)[:, :, None]

    def last(self, streams):
        return self.links[-1](streams.flatten(2))

    def stage(self, module, writes):
        own = {"down": "input_mix_weight_down", "up": "input_mix_weight_up", "write": "block_inject_weight"}
        norm = Stored(f"{module}hc_norm.weight", (STREAMS * HIDDEN,), (range(STREAMS * HIDDEN),), offset=1.0)
        names = {part: f"{module}{name}.weight" for part, name in own.items()}
        return Stage(GatedConnection(HIDDEN, EPS, writes, RANK), names, layouts={"norm": (norm,)})


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("kind", "ranks"), [(Hyper, 2), (Gated, 1)])
def test_both_widths_agree_with_each_other_and_with_transformers(machine, kind, ranks):
    oracle = kind([attention(4, 2, 16, 1e4), mlp(64), mlp(96), attention(4, 2, 16, 1e4), mlp(64)])
    backend = oracle.open_kernel(machine, ranks)
    texts, free = [random_tokens(backend, 40 + seed, seed) for seed in range(3)], free_pages(backend)
    pages = [prefilled(backend, text[:-8], 8, free) for text in texts]
    narrow = [forced(backend, text, own, 8) for text, own in zip(texts, pages, strict=True)]
    comparison = oracle.reference(texts[0], 8).compare(narrow[0])
    assert comparison.passed, comparison

    jobs = [new_job(backend, text[:-8], own, 8, forced=text[-8:]) for text, own in zip(texts, pages, strict=True)]
    finish_all(backend.decode(jobs))
    assert all(torch.equal(job.logits, alone) for job, alone in zip(jobs, narrow, strict=True))
