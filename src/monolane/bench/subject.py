"""A pipeline that is sized for a measurement, so that the rest of the card is left to what it is compared with."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from monolane.backends import BackendOptions
from monolane.bench.shapes import SHAPES, shape_folder
from monolane.bench.vocabulary import write_tokenizer
from monolane.errors import MonolaneError
from monolane.llm.bars import bars
from monolane.llm.pipeline import Pipeline, open_checkpoint
from monolane.models import describe
from monolane.models.sharding import split

_SPARE_PAGES = 4
_SNAPSHOTS = 2  # of a sequence's recurrent state: one that its turns start from, and the one that a turn leaves


def open_pipeline(
    model: str,
    positions: int,
    options: BackendOptions | None = None,
    *,
    sequences: int = 1,
    random_weights: bool = False,
    max_layers: int | None = None,
    tokenizer: str | None = None,
    prefix_cache: bool = False,
) -> Pipeline:
    """Has room for `sequences` of `positions` tokens each. `max_layers` and `tokenizer` apply to random weights."""
    options = options or BackendOptions(speculate="off")
    if options.max_model_len is not None and options.max_model_len < positions:
        raise MonolaneError(f"max_model_len is {options.max_model_len}, but this run needs {positions} tokens")
    if model in SHAPES and not random_weights and not Path(model).exists():
        raise MonolaneError(f"{model} is a shape and has no weights: add --random-weights")
    limit = options.max_model_len or positions
    with shape_folder(model, limit, max_layers) if random_weights else nullcontext(model) as source:
        checkpoint = open_checkpoint(source, options, random_weights=random_weights, progress=bars)
        described = describe(checkpoint)
        if positions > described.max_positions:
            raise MonolaneError(
                f"this run needs {positions} tokens, but the model's context is {described.max_positions}"
            )
        if random_weights and tokenizer is not None and checkpoint.folder is not None:
            write_tokenizer(tokenizer, checkpoint.folder, described.vocab)
        dtype = options.dtype_for(checkpoint.stored_dtype)
        ranks = options.tensor_parallel_size
        cache = split(described, ranks).cache_sizes(dtype, limit, processes=ranks)
        pages = (cache.context_pages + _SPARE_PAGES) * sequences * (2 if prefix_cache else 1)
        slots = sequences * (2 + _SNAPSHOTS if prefix_cache else 2)
        pool_gb = options.kv_cache_gb or cache.budget_bytes(pages, slots) / 1e9
        sized = replace(options, max_model_len=limit, kv_cache_gb=pool_gb)
        return Pipeline.open(source, sized, prefix_cache=prefix_cache, random_weights=random_weights, progress=bars)
