"""Kernels that write and read one layer of the paged cache: [page, head, block, key or value, vec, 16, dimension].

FP8 is converted by integer arithmetic, since Triton has E4M3 only on some cards.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAM_VALUES = 2048  # of each of the two arrays that a program moves: four 16-byte loads in flight a lane


def rotate_and_store(
    qkv: Tensor,
    gains: tuple[Tensor, Tensor] | None,
    eps: float,
    turns: Tensor,
    positions: Tensor,
    layer: Tensor,
    places: Tensor,
    scales: tuple[Tensor, Tensor] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Stores the keys and values of `qkv`, and returns its queries as [tokens, heads, head_dim], in `dtype` if given.

    Queries and keys are first normalised by their `gains`, if any, and turned by the whole RoPE table `turns`. The rows
    of `qkv` need not be contiguous. `places` is that of `Spans`, and a token at a negative position is padding.
    If `layer` has a first axis of lanes, each lane has its own run of the batch's rows.
    For an FP8 layer, keys and values are divided by their `scales` for each head, if any.
    """
    (rows, width), (tokens,) = qkv.shape, positions.shape
    pages, kv_heads, blocks, _, vecs, _, vec_values = layer.shape[-7:]
    head_dim = vecs * vec_values
    heads = width // head_dim - 2 * kv_heads
    padded = 1 << (head_dim // 2 - 1).bit_length()
    step = _PROGRAM_VALUES // padded
    q_gain, k_gain = gains or (qkv, qkv)  # not read without a norm
    queries = qkv.new_empty((rows, heads, head_dim), dtype=dtype)
    tensors = (qkv, q_gain, k_gain, turns, positions, _codes_or_values(layer), places, queries, *(scales or (qkv, qkv)))
    sizes = (qkv.stride(0), heads, kv_heads, head_dim, blocks, vec_values, padded, step)
    constants = (gains is not None, scales is not None, *sizes)
    _rotate_and_store[(-(-tokens // step), heads + 2 * kv_heads, rows // tokens)](
        *tensors, tokens, pages, float(eps), *constants
    )
    return queries


@triton.jit(do_not_specialize=["tokens", "pages"])
def _rotate_and_store(
    qkv: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    turns: tl.tensor,
    positions: tl.tensor,
    layer: tl.tensor,
    places: tl.tensor,
    queries: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    tokens: tl.tensor,
    pages: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    SCALED: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCKS: tl.constexpr,
    VEC: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    HALF: tl.constexpr = DIM // 2
    head = tl.program_id(1)
    token = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)[:, None]
    position = tl.load(positions + token, token < tokens, other=-1).to(tl.int64)
    dim = tl.arange(0, PADDED)[None, :]
    inside = (position >= 0) & (dim < HALF)
    row = tl.program_id(2) * tokens + token
    source = qkv + row * WIDTH + head * DIM + dim
    low = tl.load(source, inside, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, other=0.0).to(tl.float32)

    if head < HEADS + KV_HEADS:
        if NORM:
            gain = q_gain
            if head >= HEADS:
                gain = k_gain
            scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1)[:, None] / DIM + eps)
            low *= scale * tl.load(gain + dim, dim < HALF, other=0.0).to(tl.float32)
            high *= scale * tl.load(gain + HALF + dim, dim < HALF, other=0.0).to(tl.float32)
            low = low.to(qkv.dtype.element_ty).to(tl.float32)
            high = high.to(qkv.dtype.element_ty).to(tl.float32)
        cos = tl.load(turns + position * DIM + dim, inside, other=0.0)
        sin = tl.load(turns + position * DIM + HALF + dim, inside, other=0.0)
        low, high = low * cos - high * sin, high * cos + low * sin

    if head < HEADS:
        query = queries + (row * HEADS + head) * DIM + dim
        tl.store(query, low, inside)
        tl.store(query + HALF, high, inside)
    else:
        place = tl.load(places + token, token < tokens, other=0)
        page, kv_head = tl.program_id(2) * pages + place // (16 * BLOCKS), (head - HEADS) % KV_HEADS
        cached = layer + _key_offset(page, place, kv_head, KV_HEADS, DIM, BLOCKS, VEC)
        cached += (head - HEADS) // KV_HEADS * (16 * DIM)
        if SCALED:
            divisor = tl.where(head < HEADS + KV_HEADS, tl.load(k_scale + kv_head), tl.load(v_scale + kv_head))
            low, high = low / divisor.to(tl.float32), high / divisor.to(tl.float32)
        if VEC == 16:
            tl.store(cached + _dim_offset(dim, VEC), _to_fp8(low), inside)
            tl.store(cached + _dim_offset(dim + HALF, VEC), _to_fp8(high), inside)
        else:
            tl.store(cached + _dim_offset(dim, VEC), low, inside)
            tl.store(cached + _dim_offset(dim, VEC) + 16 * HALF, high, inside)


def gather(
    layer: Tensor,
    pages: Tensor,
    first: int,
    end: int,
    scales: tuple[Tensor, Tensor] | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The keys and values of the positions from `first` to `end`, each [1, positions, heads, head_dim].

    Those of an FP8 layer are multiplied by their `scales` for each head, if any, and come in `dtype`.
    """
    _, heads, blocks, _, vecs, _, vec_values = layer.shape
    count, head_dim = end - first, vecs * vec_values
    padded = 1 << (head_dim - 1).bit_length()
    step = _PROGRAM_VALUES // padded
    keys, values = (layer.new_empty((1, count, heads, head_dim), dtype=dtype) for _ in range(2))
    tensors = (_codes_or_values(layer), pages, keys, values, *(scales or (keys, keys)))
    constants = (scales is not None, heads, head_dim, blocks, vec_values, padded, step)
    _gather[(-(-count // step), heads)](*tensors, first, count, *constants)
    return keys, values


@triton.jit(do_not_specialize=["first", "count"])
def _gather(
    layer: tl.tensor,
    pages: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    SCALED: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCKS: tl.constexpr,
    VEC: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    row = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)[:, None]
    dim = tl.arange(0, PADDED)[None, :]
    inside = (row < count) & (dim < DIM)
    page = tl.load(pages + (first + row) // (16 * BLOCKS), row < count, other=0)
    source = layer + _key_offset(page, first + row, head, HEADS, DIM, BLOCKS, VEC) + _dim_offset(dim, VEC)
    key, value = tl.load(source, inside), tl.load(source + 16 * DIM, inside)
    if VEC == 16:
        key, value = _from_fp8(key), _from_fp8(value)
    if SCALED:
        key, value = key * tl.load(k_scale + head).to(tl.float32), value * tl.load(v_scale + head).to(tl.float32)
    target = (row * HEADS + head) * DIM + dim
    tl.store(keys + target, key, inside)
    tl.store(values + target, value, inside)


@triton.jit
def _key_offset(
    page: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCKS: tl.constexpr,
    VEC: tl.constexpr,
) -> tl.tensor:
    """Where a key starts in the layer, in 64 bits. The value starts 16 * DIM further on."""
    block = (page.to(tl.int64) * HEADS + head) * BLOCKS + position // 16 % BLOCKS
    return block * (2 * 16 * DIM) + position % 16 * VEC


@triton.jit
def _dim_offset(dim: tl.tensor, VEC: tl.constexpr) -> tl.tensor:
    return dim // VEC * (16 * VEC) + dim % VEC


@triton.jit
def _to_fp8(values: tl.tensor) -> tl.tensor:
    """The nearest E4M3 codes to FP32 values, as bytes. Those beyond 448 in size become that."""
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # that sum's last place is worth as much as theirs
    codes = tl.where(size < 2.0**-6, subnormal, normal) | (values.to(tl.int32, bitcast=True) >> 24 & 0x80)
    return tl.where(values != values, 0x7F, codes).to(tl.uint8)


@triton.jit
def _from_fp8(codes: tl.tensor) -> tl.tensor:
    """FP32. A code that is dropped into the fields of an FP16 reads as a 256th of its value."""
    wide = codes.to(tl.int32)
    bits = tl.where((wide & 0x7F) == 0x7F, 0x7FFF, (wide & 0x80) << 8 | (wide & 0x7F) << 7)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


def _codes_or_values(layer: Tensor) -> Tensor:
    return layer.view(torch.uint8) if layer.dtype.itemsize == 1 else layer
