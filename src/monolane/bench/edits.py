"""Real edits of source files, taken from a project's history by a fixed rule so that nobody picks the easy ones."""

import json
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path

from monolane.errors import MonolaneError

EDITS = 12  # some ten thousand tokens, which a GPU replays in seconds

_LINES = range(70, 151)
_SOURCE_FILE = re.compile(r"\.(c|cc|cpp|cs|cu|go|h|java|jsx?|kt|php|py|rb|rs|swift|tsx?)$")


@dataclass(frozen=True)
class Edit:
    path: str
    before: str
    after: str


def read_edits(source: Path, count: int | None = None) -> list[Edit]:
    """From a git repository, or a file with one JSON object a line. Without `count`: `EDITS`, or all the file."""
    try:
        if source.is_dir():
            edits = list(islice(_history(source), count or EDITS))
            lack = f"no commit that changes a source file of {_LINES[0]} to {_LINES[-1]} lines"
        else:
            edits, lack = list(islice(_records(source), count)), "no edits"
    except OSError as error:
        raise MonolaneError(f"cannot read the edits of {source}: {error}") from error
    if not edits:
        raise MonolaneError(f"{source} has {lack}")
    return edits


def _records(path: Path) -> Iterator[Edit]:
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        texts = [record.get(field.name) if isinstance(record, dict) else None for field in fields(Edit)]
        if not all(isinstance(text, str) and text for text in texts):
            raise MonolaneError(
                f'line {number} of {path} is not a JSON object with the texts "path", "before", "after"'
            )
        yield Edit(*map(str, texts))


def _history(repository: Path) -> Iterator[Edit]:
    """Newest first, merges left out. A commit gives one edit at most and so does a file, so that no sweep dominates."""
    taken: set[str] = set()
    for commit in _git(repository, "rev-list", "--no-merges", "HEAD").decode().split():
        if edit := next((edit for edit in _changes(repository, commit) if edit.path not in taken), None):
            taken.add(edit.path)
            yield edit


def _changes(repository: Path, commit: str) -> Iterator[Edit]:
    """In the order of their paths, the source files that have about a hundred lines before and after the commit."""
    listing = _git(repository, "diff-tree", "-r", "-z", "--no-commit-id", "--diff-filter=M", commit)
    entries = listing.decode(errors="replace").split("\0")
    for entry, path in zip(entries[:-1:2], entries[1::2], strict=True):
        old_mode, new_mode, old_blob, new_blob, _ = entry.removeprefix(":").split()
        regular = old_mode.startswith("100") and new_mode.startswith("100")  # no link, and no submodule named x.js
        if not regular or old_blob == new_blob or not _SOURCE_FILE.search(path):
            continue
        if (before := _text(repository, old_blob)) and (after := _text(repository, new_blob)):
            yield Edit(path, before, after)


def _text(repository: Path, blob: str) -> str | None:
    data = _git(repository, "cat-file", "blob", blob)
    return data.decode(errors="replace") if len(data.splitlines()) in _LINES else None


def _git(repository: Path, *arguments: str) -> bytes:
    done = subprocess.run(["git", "-C", repository, *arguments], capture_output=True, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise MonolaneError(f"git cannot read the history of {repository}: {cause}")
    return done.stdout
