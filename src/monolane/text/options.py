"""How the operator wants conversations rendered."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monolane.checkpoint.jsonfile import read_bytes, refuse_lfs_pointer
from monolane.errors import MonolaneError


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    chat_template: str | Path | None = None  # in place of the checkpoint's: a Jinja file, or the template itself
    default_template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # a request's own win over these

    def __post_init__(self) -> None:
        if not isinstance(self.chat_template, str | Path | None):
            raise MonolaneError("the chat template must be a file's path or the template's text")
        if not isinstance(self.default_template_kwargs, Mapping):
            raise MonolaneError("the default chat template kwargs must be a JSON object")

    def template_source(self) -> str | None:
        """The text of `chat_template`. A value with no Jinja tag in it can only be meant as a path."""
        given = self.chat_template
        if given is None or (isinstance(given, str) and ("{{" in given or "{%" in given)):
            return given
        path = Path(given).expanduser()
        data = read_bytes(path)
        refuse_lfs_pointer(path, data)
        try:
            source = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise MonolaneError(f"the chat template {path} is not UTF-8 text, at byte {error.start}") from None
        if "{{" not in source or source.lstrip().startswith(('{"', "{\n", "{\r")):
            raise MonolaneError(f"{path} is not a Jinja chat template")
        return source
