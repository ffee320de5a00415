"""The files from which transformers loads a tokenizer and its templates, checked for what it would take amiss."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from monolane.checkpoint.jsonfile import read_bytes, read_object, refuse_lfs_pointer
from monolane.errors import MonolaneError

TEKKEN_FILE, TIKTOKEN_FILE = "tekken.json", "tiktoken.model"
DEEPSEEK_V4_FILE = "encoding/encoding_dsv4.py"  # read as text, for the passages of its prompts
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", TEKKEN_FILE, TIKTOKEN_FILE)
_FOLDER_FILES = (
    *_VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
    DEEPSEEK_V4_FILE,
)
# A checkpoint whose own tokenizer is Python code may ship this folder, for programs that do not run such code.
_COMPATIBLE = "tokenizer-compat"
TOKENIZER_FILES = (*_FOLDER_FILES, *(f"{_COMPATIBLE}/{name}" for name in _FOLDER_FILES))
_ENCODINGS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def has_tokenizer(folder: Path) -> bool:
    return _has_vocabulary(vocabulary_folder(folder))


def vocabulary_folder(folder: Path) -> Path:
    """Where a checkpoint's tokenizer is read from."""
    use_compatible = not (folder / "tokenizer.json").exists() and _has_vocabulary(folder / _COMPATIBLE)
    return folder / _COMPATIBLE if use_compatible else folder


def compatible_template(folder: Path) -> str | None:
    """For a checkpoint that has a tokenizer.json of its own, and a template only in the folder for other programs."""
    with without_marks(folder / _COMPATIBLE) as plain:
        return stored_template(plain)


def stored_template(folder: Path) -> str | None:
    """The chat template of a tokenizer that transformers does not load from its folder."""
    if (path := folder / "chat_template.jinja").exists():
        return read_bytes(path).decode()
    paths = (folder / name for name in ("chat_template.json", "tokenizer_config.json"))
    return next(filter(None, (read_object(path).get("chat_template") for path in paths if path.exists())), None)


@contextmanager
def without_marks(folder: Path) -> Iterator[Path]:
    """The folder, or a copy of these files if one has a byte-order mark.

    Transformers fails on a mark in JSON, and would put that of a template into every prompt.
    """
    contents = {path: read_bytes(path) for path in _present(folder)}
    for path, data in contents.items():
        if path.suffix == ".jinja":  # a pointer is a valid template
            refuse_lfs_pointer(path, data)
    if not any(data.startswith(tuple(_ENCODINGS)) for data in contents.values()):
        yield folder
        return
    with TemporaryDirectory() as scratch:
        for path, data in contents.items():
            copy = scratch / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(_unmarked(path, data))
        yield Path(scratch)


def refuse_damaged(folder: Path) -> None:
    """Names the file at fault once a load has failed. Not before: a clone often lacks a file that is never read."""
    for path in _present(folder):
        if path.suffix == ".json":
            read_object(path)
    for path in _present(folder):
        refuse_lfs_pointer(path, read_bytes(path))


def _has_vocabulary(folder: Path) -> bool:
    return any(path.name in _VOCABULARY_FILES for path in _present(folder))


def _present(folder: Path) -> list[Path]:
    """Broken links too, which `glob` passes over."""
    patterns = [folder / pattern for pattern in (*_FOLDER_FILES, "config.json")]
    return [path for pattern in patterns for path in pattern.parent.glob("*") if path.match(pattern.name)]


def _unmarked(path: Path, data: bytes) -> bytes:
    encoding = next((name for mark, name in _ENCODINGS.items() if data.startswith(mark)), None)
    try:
        return data.decode(encoding).encode() if encoding else data
    except UnicodeDecodeError as error:
        raise MonolaneError(f"{path} is not valid text at byte {error.start}") from None
