"""Prefill's latent attention, which has two forms with the same result.

Absorbed   A head's query is taken into the latent space, attends to the entries as they are, and its result is taken
           back. The past costs nothing to prepare, so this suits short chunks.
Expanded   The keys and values of the whole past are made first, and attention is then the usual. In the published
           models a pair of a query and a key takes half the arithmetic, so this suits long chunks.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from monolane import fused
from monolane.fused import latent_attention, paged_attention
from monolane.memory.kinds import BLOCK_TOKENS, VEC_VALUES, Span, Spans

_EXPANDED_BYTES = 512 << 20  # the most scratch for keys and values. The heads take turns at it
_EXPANSION_COST = 2  # making a key and a value takes so many times as long as its arithmetic, since they are copied
_MASKED_QUERIES = 1024  # an explicit mask has queries x keys entries, so the queries go in pieces


def reads_in_place(like: Tensor, rank: int, rope_dim: int) -> bool:
    """Whether a CUDA kernel does the absorbed form, which a graph can then hold."""
    return latent_attention.suits(rank, rope_dim) and fused.takes_in_place(like)


def attend(queries: Tensor, keys: Tensor, values: Tensor, layer: Tensor, spans: Spans, scale: float) -> Tensor:
    """[token, head, value_dim], from the entries in one `layer` of the pool.

    `queries` is [token, head, plain_dim + rope_dim], `keys` [head, rank, plain_dim], `values` [head, value_dim, rank].
    """
    out = queries.new_empty((*queries.shape[:2], values.shape[1]))
    form = expanded if _expanding_pays(queries, keys, values, spans) else absorbed
    form(queries, keys, values, layer, spans, scale, out)
    return out


def _expanding_pays(queries: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> bool:
    """By one head's multiplications. The batch of a CUDA graph has no spans, and is absorbed."""
    (_, rank, plain_dim), value_dim, query_dim = keys.shape, values.shape[1], queries.shape[2]
    pairs = sum((span.end**2 - span.start**2) // 2 for span in spans.each)
    projected = sum(_EXPANSION_COST * span.end - (span.end - span.start) for span in spans.each)
    saved = pairs * (2 * rank + query_dim - plain_dim - 2 * max(query_dim, value_dim))
    return saved > projected * rank * (plain_dim + value_dim)


def absorbed(
    queries: Tensor, keys: Tensor, values: Tensor, layer: Tensor, spans: Spans, scale: float, out: Tensor
) -> None:
    _, rank, plain_dim = keys.shape
    plain, rotated = queries.tensor_split([plain_dim], dim=2)
    latent = torch.bmm(plain.transpose(0, 1), keys.mT)
    if reads_in_place(queries, rank, rotated.shape[2]):
        attended = latent_attention.attend(latent, rotated, layer, spans.table, spans.pages, scale)
    else:
        whole = torch.cat((latent.transpose(0, 1), rotated), dim=2).split(spans.counts)
        pieces = [
            _attend_to_entries(own, _entries(layer, span), span, scale)
            for span, own in zip(spans.each, whole, strict=True)
        ]
        attended = torch.cat(pieces)[:, :, :rank].transpose(0, 1)
    torch.bmm(attended, values.mT, out=out.transpose(0, 1))


def _attend_to_entries(queries: Tensor, entries: Tensor, span: Span, scale: float) -> Tensor:
    """To PyTorch, a token's heads are so many queries of a single head."""
    rows, entries = queries.flatten(0, 1)[None], entries[None]
    return _attend_masked(rows, entries, entries, span, scale).view(queries.shape)


def _attend_masked(q: Tensor, k: Tensor, v: Tensor, span: Span, scale: float) -> Tensor:
    """All are [head, row, dimension], and each of the span's tokens has as many rows of `q`.

    The mask is explicit, since without one ROCm's flash kernel may line the queries up with the first keys.
    """
    token_rows, pieces, start = q.shape[1] // (span.end - span.start), [], span.start
    for piece in q.split(max(1, _MASKED_QUERIES // token_rows) * token_rows, dim=1):
        positions = torch.arange(end := start + piece.shape[1] // token_rows, device=q.device)
        visible, start = positions <= positions[start:].repeat_interleave(token_rows)[:, None], end
        seen = k[None, :, :end], v[None, :, :end]
        pieces.append(scaled_dot_product_attention(piece[None], *seen, visible, scale=scale)[0])
    return torch.cat(pieces, dim=1)


def expanded(
    queries: Tensor, keys: Tensor, values: Tensor, layer: Tensor, spans: Spans, scale: float, out: Tensor
) -> None:
    """Keys and values are padded with zeros to one size, which is what the fast kernels take."""
    (heads, rank, _), value_dim = keys.shape, values.shape[1]
    dim = max(queries.shape[2], value_dim)
    sizes = [size for size in paged_attention.BLOCKINGS if size >= dim and fused.takes_in_place(queries)]
    dim = min(sizes, default=dim)
    pieces = zip(spans.each, spans.table, queries.split(spans.counts), out.split(spans.counts), strict=True)
    for span, chunk, own, rows in pieces:
        plain, rotated = _entries(layer, span).tensor_split([rank], dim=1)
        turns = min(heads, -(-heads * len(plain) * 4 * dim * plain.itemsize // _EXPANDED_BYTES))
        for some in (slice(heads * turn // turns, heads * (turn + 1) // turns) for turn in range(turns)):
            q = own[:, some].transpose(0, 1)
            q = pad(q, (0, dim - q.shape[2])) if dim > q.shape[2] else q
            each = (len(q), -1, -1)
            k = torch.bmm(plain.expand(each), keys[some]), rotated.expand(each)
            v = torch.bmm(plain.expand(each), values[some].mT)
            attended = _attend_paged(q, k, v, chunk, scale) if sizes else _attend_plainly(q, k, v, span, scale)
            rows[:, some] = attended[:, :, :value_dim].transpose(0, 1)


def _attend_paged(q: Tensor, k: tuple[Tensor, Tensor], v: Tensor, chunk: Tensor, scale: float) -> Tensor:
    """All are [head, position, dimension]. Each head gets pages of its own, as one of Laneformer's lanes has."""
    (heads, _, dim), blocks = q.shape, v.shape[1] // BLOCK_TOKENS
    pages = v.new_empty((heads, blocks, 1, 1, 2, dim // VEC_VALUES, BLOCK_TOKENS, VEC_VALUES))
    for part, pieces in zip(_as_vecs(pages.flatten(6)).flatten(2, 4).unbind(2), (k, (v,)), strict=True):
        for piece in pieces:
            vecs = _as_vecs(piece).unflatten(1, (blocks, BLOCK_TOKENS)).mT
            target, part = part.tensor_split([vecs.shape[2]], dim=2)
            target.copy_(vecs)
        part.zero_()
    alone = chunk[None].clone()
    alone[:, 0::3] = 0  # its first row, and where its pages start
    table = torch.arange(blocks, dtype=torch.int32, device=q.device)
    rows = paged_attention.attend(
        q.contiguous().view(-1, 1, dim), pages, alone, table, None, None, None, score_scale=scale
    )
    return rows.view(q.shape)


def _attend_plainly(q: Tensor, k: tuple[Tensor, Tensor], v: Tensor, span: Span, scale: float) -> Tensor:
    keys, values = (pad(x, (0, q.shape[2] - x.shape[2])) for x in (torch.cat(k, dim=2), v))
    return _attend_masked(q, keys, values, span, scale)


def _entries(layer: Tensor, span: Span) -> Tensor:
    """[position, value], up to the end of the span's last page. Rows past the span may be anything."""
    pages = layer.view(torch.int64).index_select(0, span.pages)
    return pages.transpose(4, 5).contiguous().view(layer.dtype).flatten(5).flatten(0, 4)


def _as_vecs(x: Tensor) -> Tensor:
    """16-bit values as 16-byte elements, each of which moves in one load and one store."""
    return x.view(torch.complex128)
