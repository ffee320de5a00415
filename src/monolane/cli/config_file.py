"""The YAML file of `serve --config`."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from monolane.errors import MonolaneError, one_line

MAX_CONFIG_BYTES = 1 << 20  # room for a whole chat template
_NULL = "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    """JSON and YAML 1.2 take 1e6 for a number. PyYAML alone would take it for text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def read_config(name: str) -> dict[str, Any]:
    """Each value is the text that the flag would get, a list of such texts, or None."""
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except (OSError, RuntimeError) as error:
        raise MonolaneError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise MonolaneError(f"{name} is larger than the limit of {MAX_CONFIG_BYTES >> 20} MiB")
    # Text that was copied from a web page may have these where YAML needs a space.
    hint = " (it has no-break spaces, which YAML does not take for spaces)" if "\xa0".encode() in data else ""
    try:
        documents = [node for node in yaml.compose_all(data, _Loader) if node.tag != _NULL]
        if not documents:
            return {}
        if len(documents) > 1 or not isinstance(documents[0], yaml.MappingNode):
            raise MonolaneError(f"{name} must be one YAML mapping, with lines such as `max-model-len: 32768`{hint}")
        return _settings(documents[0], name)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MonolaneError(f"{name} is not valid YAML{line}: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise MonolaneError(f"{name} is not valid YAML in UTF-8: {one_line(error)}") from None


def _settings(mapping: yaml.MappingNode, name: str) -> dict[str, Any]:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        flag, line = str(key.value).replace("_", "-"), key.start_mark.line + 1
        if flag in lines:
            raise MonolaneError(f"{name} sets {flag} twice, at lines {lines[flag]} and {line}")
        lines[flag] = line
    _Loader("").flatten_mapping(mapping)
    return {
        str(key.value): list(map(_text, node.value)) if isinstance(node, yaml.SequenceNode) else _text(node)
        for key, node in mapping.value
    }


def _text(node: yaml.Node) -> str | None:
    """A scalar stays as it was written. YAML would make 83 of the key 0123, 3.1 of the name 3.10 and false of off."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL else str(node.value).rstrip("\n")
    text = ""
    for piece in json.JSONEncoder(default=str).iterencode(_Loader("").construct_document(node)):
        if len(text := text + piece) > MAX_CONFIG_BYTES:
            raise ValueError("its aliases expand beyond the limit on its size")
    return text
