"""The models that the examples get. SmolLM2 is itself, and any other is tiny, with random weights and a script."""

import re
from pathlib import Path

from tests.support.checkpoints import write_checkpoint
from tests.support.drafters import write_drafter
from tests.support.scripted import write_tokenizer

HUB_NAME = re.compile(r"\b(?:HuggingFaceTB|Qwen|deepseek-ai|meta-llama|mistralai|nvidia|openai|z-lab)/[\w.-]+")

# The answer to a prompt that holds the key; the first that fits. A tool or a schema needs an entry here.
_ANSWERS = {
    "Snow, -3 C": "It is snowing in Oslo, at -3 C.",
    "weather in Oslo": '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
    "setup.py": '<tool_call>\n{"name": "read", "arguments": {"path": "setup.py"}}\n</tool_call>',
    "Is 91 a prime?": '{"prime": false}',
    "a bug or a feature": "bug",
}


def answer_to(prompt):
    return next((answer for words, answer in _ANSWERS.items() if words in prompt), "Fine.")


class StandIns:
    def __init__(self, folder, smollm2):
        self._smollm2, self._model = smollm2, folder / "model"
        self._model.mkdir()
        vocab_size = write_tokenizer(self._model, smollm2)  # with Qwen3's template, and tokens to fill in the middle
        write_checkpoint(self._model, "qwen3", vocab_size=vocab_size, max_position_embeddings=262_144)
        self._drafter = write_drafter(self._model, folder=folder / "drafter")

    def folder_for(self, name):
        if "SmolLM2" in name:
            return self._smollm2
        return self._drafter if name.startswith("z-lab/") else self._model

    def is_random(self, model):
        return Path(model).resolve() == self._model.resolve()
