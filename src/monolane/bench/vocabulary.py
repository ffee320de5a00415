"""A real tokenizer for random weights, at the size of their vocabulary."""

import json
import random
from pathlib import Path
from typing import Any

from monolane.checkpoint.hub import fetch_description
from monolane.errors import MonolaneError
from monolane.text.tokenizer import Tokenizer

_COMMON_TOKENS = 4000  # BPE's first tokens are short, so two of them are as long as a real vocabulary's last


def open_tokenizer(source: str) -> Tokenizer:
    """`source` is a Hub name or a folder."""
    path = Path(source).expanduser()
    tokenizer = Tokenizer.open(path if path.is_dir() else fetch_description(source).folder)
    if tokenizer is None:
        raise MonolaneError(f"{source} has no tokenizer files")
    return tokenizer


def write_tokenizer(source: str, folder: Path, vocab: int) -> None:
    """Saves the tokenizer of `source` with exactly `vocab` tokens.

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
