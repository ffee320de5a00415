"""A model's own, unforced answers to three small editing requests, timed with speculation and without.

python benchmarks/edits.py [MODEL]
"""

import json
import sys
from contextlib import closing
from dataclasses import asdict

from transformers import AutoTokenizer

from monolane import SamplingParams
from monolane.backends import BackendOptions
from monolane.bench.measure import generate
from monolane.bench.replay import contrast
from monolane.llm.events import Stats
from monolane.llm.pipeline import Pipeline

STATISTICS = """import math


def mean(data):
    if not data:
        raise ValueError("data is empty")
    return sum(data) / len(data)


def variance(data):
    centre = mean(data)
    return sum((x - centre) ** 2 for x in data) / len(data)


def deviation(data):
    return math.sqrt(variance(data))


def median(data):
    ordered = sorted(data)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2
"""
ACCOUNT = """class Account:
    def __init__(self, owner, balance=0):
        self.owner = owner
        self.balance = balance
        self.history = []

    def deposit(self, amount):
        if amount <= 0:
            raise ValueError("amount must be positive")
        self.balance += amount
        self.history.append(("deposit", amount))

    def withdraw(self, amount):
        if amount > self.balance:
            raise ValueError("insufficient funds")
        self.balance -= amount
        self.history.append(("withdraw", amount))

    def transfer(self, other, amount):
        self.withdraw(amount)
        other.deposit(amount)
"""
SETTINGS = """import json
import os

DEFAULTS = {"host": "localhost", "port": 8080, "debug": False}


def load_settings(path):
    settings = dict(DEFAULTS)
    if os.path.exists(path):
        with open(path) as file:
            settings.update(json.load(file))
    return settings


def save_settings(path, settings):
    with open(path, "w") as file:
        json.dump(settings, file, indent=2)


def server_url(settings):
    return "http://" + settings["host"] + ":" + str(settings["port"])
"""
EXAMPLE = "def area(w, h):\n    return w * h\n\n\ndef perimeter(w, h):\n    return 2 * (w + h)\n"
# The request, the code, how the answer opens, and what shows that the change was made.
EDITS = {
    "rename": (
        "Rename the parameter `data` to `values`.",
        STATISTICS,
        "`data` renamed to `values`",
        "def mean(values)",
    ),
    "docstrings": ("Add a docstring to each method.", ACCOUNT, "a docstring added to each method", '"""'),
    "constant": ("Change the default port to 9000.", SETTINGS, "the default port changed to 9000", '"port": 9000'),
}
GREEDY = SamplingParams(temperature=0, repetition_penalty=1, max_tokens=330, stop="```")


def conversation(request: str, code: str, change: str) -> list[dict[str, str]]:
    """One worked example first, and the answer's code block opened. Without those a small model falls into loops."""

    def user(request: str, code: str) -> dict[str, str]:
        return {"role": "user", "content": f"```python\n{code}```\n\nRewrite this code with one change. {request}"}

    def assistant(change: str, code: str = "") -> dict[str, str]:
        return {"role": "assistant", "content": f"Here is the code with {change}:\n\n```python\n{code}"}

    solved = EXAMPLE.replace("w,", "width,").replace("w ", "width ") + "```"
    example = [user("Rename the parameter `w` to `width`.", EXAMPLE), assistant("`w` renamed to `width`", solved)]
    return [*example, user(request, code), assistant(change)]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", backend: str = "auto") -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts: list[str] = []

    def answer(prompt: str, speculate: bool) -> Stats:
        output = generate(pipeline, prompt, GREEDY, speculate=speculate)
        texts.append(output.text)
        return output.stats

    options = BackendOptions(backend=backend, max_model_len=1024, kv_cache_gb=0.2)
    with closing(Pipeline.open(model, options)) as pipeline:
        for name, (request, code, change, sign) in EDITS.items():
            *history, opening = conversation(request, code, change)
            prompt = f"{tokenizer.apply_chat_template(history, tokenize=False, add_generation_prompt=True)}"
            prompt += opening["content"]
            generate(
                pipeline, prompt, SamplingParams(max_tokens=1)
            )  # so that every timed answer has the same cached KV
            texts.clear()
            speeds = asdict(contrast(pipeline, [prompt] * 2, answer))
            print(json.dumps({"edit": name, "made": sign in texts[0], "same": len(set(texts)) == 1, **speeds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
