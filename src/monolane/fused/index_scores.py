"""An indexer's scores. The heads' products never leave the registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_LEAST_HEADS = 16  # of a tensor-core product
_KEY_VALUES = 16_384  # that a program holds while it goes through so many tokens:
_TOKENS = 32


def score(keys: Tensor, queries: Tensor, factors: Tensor, counts: Tensor) -> Tensor:
    """FP32 [token, entry], and minus infinity from each token's count on. A score that is not finite counts as zero.

    `keys` is [entry, dim], `queries` [token, head, dim], and `factors` [token, head].
    """
    (tokens, heads, dim), entries = queries.shape, len(keys)
    scores = keys.new_empty((tokens, entries), dtype=torch.float32)
    sizes = (
        heads,
        max(_LEAST_HEADS, triton.next_power_of_2(heads)),
        dim,
        step := min(128, _KEY_VALUES // dim),
        _TOKENS,
    )
    grid = (-(-entries // step), -(-tokens // _TOKENS))
    _score[grid](keys, queries, factors, counts, scores, tokens, entries, *sizes, num_stages=2)
    return scores


@triton.jit(do_not_specialize=["tokens", "entries"], do_not_specialize_on_alignment=["factors", "counts"])
def _score(
    keys: tl.tensor,
    queries: tl.tensor,
    factors: tl.tensor,
    counts: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    entries: tl.tensor,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    entry, head, dim = tl.program_id(0) * STEP + tl.arange(0, STEP), tl.arange(0, PADDED), tl.arange(0, DIM)[None, :]
    own = tl.load(keys + entry[:, None] * DIM + dim, entry[:, None] < entries, other=0.0)
    first = tl.program_id(1) * TOKENS
    for token in range(first, tl.minimum(first + TOKENS, tokens)):
        q = tl.load(queries + (token * HEADS + head[:, None]) * DIM + dim, head[:, None] < HEADS, other=0.0)
        weights = tl.load(factors + token * HEADS + head, head < HEADS, other=0.0).to(tl.float32)
        sums = tl.sum(tl.maximum(tl.dot(own, tl.trans(q)), 0.0) * weights[None, :], axis=1)
        sums = tl.where(tl.abs(sums) < float("inf"), sums, 0.0)
        tl.store(
            scores + token * entries + entry,
            tl.where(entry < tl.load(counts + token), sums, float("-inf")),
            entry < entries,
        )
