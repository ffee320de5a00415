"""The stages of Qwen4's n-gram layer, and the constants of its hashes."""

from collections.abc import Iterator
from itertools import accumulate, count, islice
from math import isqrt

from transformers import PreTrainedConfig

from monolane.blocks.connections import STREAMS
from monolane.blocks.ngram import MAX_HASHES, MAX_NGRAM, NgramEmbedding, NgramMixer
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.offloadable import Parts, StoredTable
from monolane.errors import MonolaneError
from monolane.models import settings
from monolane.models.hybrid import with_whole_gains
from monolane.models.model import Stage, Stored

_MAX_TAPS = 8
_MAX_ROWS = 2**31
_LAYER_SEED_STEP = 10_007


def ngram_stages(checkpoint: Checkpoint, module: str, number: int) -> tuple[Stage, Stage]:
    """`number` counts the model's n-gram layers, each of which has hashes of its own."""
    config, hidden = checkpoint.config, checkpoint.config.hidden_size
    size = settings.count(config, "ngram_size", most=MAX_NGRAM)
    heads = settings.count(config, "heads_per_ngram", most=MAX_HASHES // max(1, size - 1))
    hashes = (size - 1) * heads
    width = settings.count(config, "ple_embed_dim", hashes * settings.TILE, hidden)
    multipliers, ends, rows = _hash_constants(checkpoint, f"{module}ple_embedding", number)
    table = stored_table(checkpoint, f"{module}ple_embedding.ngram_embedding", rows, width // hashes)
    end_token = config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id
    embedding = NgramEmbedding(heads, width // hashes, multipliers, ends, rows, end_token, table.coding, table.factor)

    taps = settings.count(config, "ple_conv_kernel_size", most=_MAX_TAPS)
    mixer = NgramMixer(hidden, width, taps, size, settings.norm_eps(config))
    names = {part: f"{module}{part}_proj.weight" for part in ("key", "value")}
    names |= {f"{part}_norm": f"{module}norm_{part}.weight" for part in ("key", "query", "conv")}
    conv = Stored(f"{module}conv1d.weight", (STREAMS * hidden, 1, taps), (range(STREAMS * hidden * taps),))
    layouts = {"table": _in_turn(table.values), "scales": _in_turn(table.scales)}
    return (
        Stage(embedding, {}, layouts=layouts, constants=(table.factor_name,) if table.factor_name else ()),
        with_whole_gains(Stage(mixer, names, layouts={"conv": (conv,)})),
    )


def stored_table(checkpoint: Checkpoint, module: str, rows: int, columns: int) -> StoredTable:
    return checkpoint.offloadable_table(module, rows, columns, getattr(checkpoint.config, "ple_embedding_dtype", None))


def _hash_constants(checkpoint: Checkpoint, module: str, number: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The multipliers, the end of each hash's rows, and the rows of the table with its padding.

    They follow from the config. As in transformers, values that the files store take precedence.
    """
    config = checkpoint.config
    hashes = (config.ngram_size - 1) * config.heads_per_ngram
    least = settings.count(config, "ngram_vocab_size_base", most=_MAX_ROWS // hashes - MAX_HASHES**2)
    sizes = tuple(islice(_primes_from(least), number * hashes, (number + 1) * hashes))
    multiple = settings.count(config, "make_ngram_vocab_size_divisible_by")
    rows = -(-sum(sizes) // multiple) * multiple

    multipliers = checkpoint.integers(f"{module}.layer_multipliers", _multipliers(config, number))
    sizes = checkpoint.integers(f"{module}.ngram_heads_vocab_sizes", sizes)
    *starts, end = accumulate(sizes, initial=0)
    if checkpoint.integers(f"{module}.ngram_heads_offsets", starts) != tuple(starts) or end > rows or min(sizes) < 1:
        raise MonolaneError(f"the sizes and offsets of {module} do not deal out its {rows:,} rows in order")
    if not all(0 < multiplier * config.vocab_size < 2**63 for multiplier in multipliers):
        raise MonolaneError(f"tensor {module}.layer_multipliers holds a multiplier that overflows, or is not positive")
    return multipliers, (*starts[1:], end), rows


def _multipliers(config: PreTrainedConfig, number: int) -> tuple[int, ...]:
    """Odd, and so small that no product with a token's id overflows."""
    choices = max(1, (2**63 - 1) // config.vocab_size // 2)
    draws = islice(_splitmix64(config.seed + _LAYER_SEED_STEP * number), 1, 1 + config.ngram_size)
    return tuple(2 * (draw % choices) + 1 for draw in draws)


def _splitmix64(state: int) -> Iterator[int]:
    while True:
        state = value = (state + 0x9E37_79B9_7F4A_7C15) % 2**64
        for shift, multiplier in ((30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB)):
            value = (value ^ value >> shift) * multiplier % 2**64
        yield value ^ value >> 31


def _primes_from(least: int) -> Iterator[int]:
    return (n for n in count(max(least, 2)) if all(n % divisor for divisor in range(2, isqrt(n) + 1)))


def _in_turn(parts: Parts) -> tuple[Stored, ...]:
    ends = accumulate(shape[0] for _, shape in parts)
    return tuple(
        Stored(name, shape, (range(end - shape[0], end),)) for (name, shape), end in zip(parts, ends, strict=True)
    )
