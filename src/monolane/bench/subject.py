"""The pipeline under measurement. It is sized for the run, so that the rest of the card is left to its rivals."""

import gc
import json
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from monolane.backends import BackendOptions, with_drafter
from monolane.bench.shapes import DRAFTER_SHAPES, SHAPES, drafter_folder, shape_folder
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.hub import fetch_description
from monolane.errors import MonolaneError
from monolane.llm.bars import bars
from monolane.llm.pipeline import Pipeline, open_checkpoints
from monolane.models import Model, describe
from monolane.models.model import WHOLE, Portion
from monolane.models.sharding import split
from monolane.text.tokenizer import Tokenizer

_SPARE_PAGES = 4
_SNAPSHOTS = 2  # of a sequence's recurrent state: one that its turns start from, and the one that a turn leaves
_COMMON_TOKENS = 4000  # BPE's first tokens are short, so two of them are as long as a real vocabulary's last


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
    portion: Portion = WHOLE,
) -> Pipeline:
    """Has room for `sequences` of `positions` tokens each.

    `max_layers`, `tokenizer` and `portion` apply to random weights.
    """
    options = options or BackendOptions(speculate="off")
    with _described(model, positions, options, random_weights, max_layers, portion) as found:
        source, options, checkpoint, described = found
        if random_weights and tokenizer is not None and checkpoint.folder is not None:
            write_tokenizer(tokenizer, checkpoint.folder, described.vocab)
        dtype = options.dtype_for(checkpoint.stored_dtype)
        ranks = options.tensor_parallel_size
        cache = split(described, ranks).cache_sizes(dtype, options.max_model_len, processes=ranks)
        cache = cache.for_batches(options.max_batch)
        pages = (cache.context_pages + _SPARE_PAGES) * sequences * (2 if prefix_cache else 1)
        slots = sequences * (2 + _SNAPSHOTS if prefix_cache else 2)
        sized = replace(options, kv_cache_gb=options.kv_cache_gb or cache.budget_bytes(pages, slots) / 1e9)
        return Pipeline.open(
            source, sized, prefix_cache=prefix_cache, random_weights=random_weights, portion=portion, progress=bars
        )


def most_drafts(
    model: str,
    positions: int,
    options: BackendOptions,
    *,
    random_weights: bool,
    max_layers: int | None = None,
    portion: Portion = WHOLE,
) -> int:
    """That a learned drafter makes in a pass, or 0 if these options give none. Nothing is loaded to tell."""
    with _described(model, positions, options, random_weights, max_layers, portion) as (*_, described):
        drafter = described.drafter
    return min(options.max_drafts, drafter.most_drafts or options.max_drafts) if drafter else 0


def free_memory() -> None:
    """Gives back what a closed pipeline held, once nothing refers to it, so that the next is measured alone."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


@contextmanager
def _described(
    model: str, positions: int, options: BackendOptions, random_weights: bool, max_layers: int | None, portion: Portion
) -> Iterator[tuple[str | Path, BackendOptions, Checkpoint, Model]]:
    """What to open and with which options, now that shapes are folders, and the model with its drafter."""
    if options.max_model_len is not None and options.max_model_len < positions:
        raise MonolaneError(f"max_model_len is {options.max_model_len}, but this run needs {positions} tokens")
    for name, shapes in ((model, SHAPES), (str(options.draft_model), DRAFTER_SHAPES)):
        if name in shapes and not random_weights and not Path(name).exists():
            raise MonolaneError(f"{name} is a shape and has no weights: add --random-weights")
    limit = options.max_model_len or positions
    with ExitStack() as folders:
        source = folders.enter_context(shape_folder(model, limit, max_layers)) if random_weights else model
        drafter = options.draft_model
        if random_weights and drafter is not None:
            drafter = folders.enter_context(drafter_folder(str(drafter), max_layers))
        options = replace(options, max_model_len=limit, draft_model=drafter)
        checkpoint, draft = open_checkpoints(source, options, random_weights=random_weights, progress=bars)
        described = replace(describe(checkpoint), portion=portion)
        if positions > described.max_positions:
            raise MonolaneError(
                f"this run needs {positions} tokens, but the model's context is {described.max_positions}"
            )
        yield source, options, checkpoint, with_drafter(checkpoint, described, options, draft)


def open_tokenizer(source: str) -> Tokenizer:
    """`source` is a Hub name or a folder."""
    path = Path(source).expanduser()
    tokenizer = Tokenizer.open(path if path.is_dir() else fetch_description(source).folder)
    if tokenizer is None:
        raise MonolaneError(f"{source} has no tokenizer files")
    return tokenizer


def write_tokenizer(source: str, folder: Path, vocab: int) -> None:
    """Gives random weights a real tokenizer: that of `source`, with exactly `vocab` tokens.

    Padding is ordinary text, so that a grammar's masks and detokenising cost what they would with a real vocabulary.
    """
    tokenizer = open_tokenizer(source)
    tokenizer.pretrained.save_pretrained(folder)
    description = json.loads(tokenizer.backend.to_str())
    if description["model"]["type"] != "BPE":
        raise MonolaneError(f"the tokenizer of {source} is not BPE, the only kind that can be padded")
    if any(token["id"] >= vocab for token in description["added_tokens"]):
        raise MonolaneError(f"the tokenizer of {source} has control tokens beyond the model's {vocab} tokens")
    _resize(description["model"], {token["content"]: token["id"] for token in description["added_tokens"]}, vocab)
    (folder / "tokenizer.json").write_text(json.dumps(description))


def _resize(bpe: dict[str, Any], added: dict[str, int], vocab: int) -> None:
    """New tokens get no merges, so a text still has the ids that it had."""
    ids = {spelling: token_id for spelling, token_id in (bpe["vocab"] | added).items() if token_id < vocab}
    bpe["merges"] = [pair for pair in bpe["merges"] if all(piece in ids for piece in (*pair, "".join(pair)))]
    pieces = [left + right for left, right in bpe["merges"][:_COMMON_TOKENS]]
    if len(pieces) ** 2 < 2 * (vocab - len(ids)):
        raise MonolaneError(f"the tokenizer has too few tokens to be padded to {vocab}")
    chance = random.Random(0)
    for token_id in sorted(set(range(vocab)) - set(ids.values())):
        while (spelling := "".join(chance.choices(pieces, k=2))) in ids:
            pass
        ids[spelling] = token_id
    bpe["vocab"] = ids
