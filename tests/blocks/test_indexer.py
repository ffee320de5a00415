"""The indexer and its compressor, in a block that only reports its choices, against the scores worked out by hand."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from monolane.blocks.block import Phase, Replicated
from monolane.blocks.compressor import Compressor
from monolane.blocks.indexer import NONE, Indexer
from monolane.blocks.rope import Rope
from monolane.weights.parameters import Parameter
from tests.support.assembled import EPS, HIDDEN, Assembled, Twin, attention
from tests.support.kernel import MACHINES, decode, forced, prefilled, random_tokens

DIM, STRIDE, CHOSEN, OUT = 32, 4, 8, 16
ROPE = Rope(tuple(100 ** (-pair / 8) for pair in range(8)))
KEYS = Compressor("keys", DIM, STRIDE, EPS, ROPE, gated=True, overlaps=True)
INDEXER = Indexer(KEYS, heads=12, chosen=CHOSEN, max_positions=1024, weighted=True, normed=True)
WIDTHS = (INDEXER.heads * DIM, INDEXER.heads, 4 * DIM)
NEAR_TIE = 0.03  # of the scores' deviation: a few times what rounding to BF16 moves one


@dataclass(frozen=True)
class Chooser(Replicated):
    header = Path(__file__).with_name("chooser.cuh")

    def parameters(self):
        return INDEXER.parameters() | {
            "norm": Parameter({"norm": HIDDEN}),
            "in": Parameter({"in": sum(WIDTHS)}, HIDDEN),
            "out": Parameter({"out": HIDDEN}, OUT, tiling="residual"),
        }

    def side_memories(self):
        return KEYS.memories()

    def ropes(self):
        return (ROPE,)

    def choices(self):
        return CHOSEN

    def phases(self, position):
        return [Phase(("in",)), Phase(("out",))]

    def spec(self, layout):
        return {"in": layout.projection("in", EPS), "out": layout.projection("out"), "indexer": INDEXER.spec(layout)}

    def forward(self, weights, residual, batch, memory):
        rows = weights.matrices["in"].multiply(residual.normalized(weights.vectors["norm"], EPS))
        queries, head_weights, inputs = rows.split(WIDTHS, dim=1)
        KEYS.remember(weights, inputs, batch)
        INDEXER.choose(weights, queries, head_weights, batch)
        return rows.new_zeros((len(rows), HIDDEN))


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(HIDDEN, sum(WIDTHS), bias=False), nn.Linear(OUT, HIDDEN, bias=False)
        self.bias = nn.Parameter(torch.empty(STRIDE * 2 * DIM))
        self.key_norm, self.query_norm = nn.RMSNorm(DIM, EPS), nn.RMSNorm(DIM, EPS)

    def forward(self, x):
        """[position, entry], whether or not the position sees it."""
        queries, head_weights, inputs = self.first(x).split(WIDTHS, dim=1)
        queries = [turn(self.query_norm(row.view(-1, DIM)), position) for position, row in enumerate(queries)]
        keys = torch.cat([self.key(inputs.view(-1, 2, 2, DIM), first) for first in range(0, len(x) - 3, STRIDE)])
        return (head_weights[:, :, None] * (torch.stack(queries) @ keys.T).relu()).sum(dim=1)

    def key(self, inputs, first):
        terms = [(position, int(position >= first)) for position in range(max(0, first - STRIDE), first + STRIDE)]
        values, gates = torch.stack([inputs[position, :, half] for position, half in terms]).unbind(1)
        biases = torch.stack([self.bias.view(STRIDE, 2, DIM)[position % STRIDE, half] for position, half in terms])
        return turn(self.key_norm(((gates + biases).softmax(dim=0) * values).sum(dim=0))[None], first)


def turn(rows, position):
    pairs = torch.view_as_complex(rows[:, 16:].unflatten(1, (-1, 2)).contiguous())
    pairs = pairs * torch.polar(torch.ones(8), position * torch.tensor(ROPE.frequencies))
    return torch.cat((rows[:, :16], torch.view_as_real(pairs).flatten(1)), dim=1)


def assembled():
    parts = {"in": "first.weight", "out": "second.weight", "keys_gate_bias": "bias"}
    parts |= {"keys_norm": "key_norm.weight", "index_query_norm": "query_norm.weight"}
    return Assembled([Twin(Chooser(), Scores(), parts), attention(4, 2, 16, 1e4)])


def choices_of(backend, tokens, count, **options):
    with backend.network.recording_routes() as routes:
        forced(backend, tokens, prefilled(backend, tokens[:-count], count), count, **options)
        return routes.of_block(1)[: len(tokens) - 1].long().cpu()


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_prefill_and_the_kernel_choose_the_highest_scores(machine):
    """The kernel starts from nothing, then from just below the budget, and then with two levels to its selection."""
    oracle = assembled()
    backend = oracle.open_kernel(machine)
    for length, count in ((45, 44), (45, 14), (1000, 10)):
        tokens = random_tokens(backend, length)
        scores = oracle.float().twins[0](oracle.embedding(torch.tensor(tokens)))
        for position, chosen in enumerate(choices_of(backend, tokens, count)):
            seen = scores[position, : (position + 1) // STRIDE]
            if len(seen) <= CHOSEN:
                assert (chosen == NONE).all()
                continue
            assert (chosen.diff() > 0).all() and chosen[0] >= 0
            assert seen[chosen].min() >= seen.topk(CHOSEN).values[-1] - NEAR_TIE * scores.std(), position


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_drafts_change_no_choice(machine):
    backend = assembled().open_kernel(machine)
    tokens = random_tokens(backend, 100) * 3
    pages = prefilled(backend, tokens[:-30], 30)
    made, _ = decode(backend, tokens[:-30], pages, 30, forced=tokens[-30:], speculate=True)
    assert sum(token.accepted for token in made) > 20
    assert torch.equal(choices_of(backend, tokens, 30, speculate=True), choices_of(backend, tokens, 30))


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_a_tie_goes_to_the_earlier_entry(machine):
    oracle = assembled()
    oracle.twins[0].inner.key_norm.weight.zero_()
    backend = oracle.open_kernel(machine)
    assert (choices_of(backend, random_tokens(backend, 400), 3)[40:] == torch.arange(CHOSEN)).all()
