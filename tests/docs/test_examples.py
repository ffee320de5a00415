"""Runs the examples of the docs, each page's in order and in one folder. A page speaks to this test as follows.

- Every `sh`, `console` and `python` block is run, unless the line before it is `<!-- not run: REASON -->`. Then its
  Python must still compile, and its `monolane` commands must parse.
- A block after the line `<!-- output -->` is what the example before it prints, as is the rest of a `console` block.
  `...` stands for any text.
- A `yaml` block whose first line is `# NAME.yaml` is saved as that file.

Requests go to the page's latest `monolane serve`, with its key if it has one, or else to a plain server.
stand_ins.py says which models run. `pytest tests/docs -k server.md` tries one page.
"""

import re
import shlex
from itertools import takewhile

import pytest
import typer.main

from monolane.cli import app
from tests.docs.pages import PAGES, examples
from tests.docs.reader import reading
from tests.docs.stand_ins import StandIns

_COMMAND = re.compile(r"(?:^(?:\w+=\S* +)*|\| *|-m )monolane +(?:-- +)?(?=\w)", re.MULTILINE)


def commands_in(code):
    """The words of each `monolane` command, up to the end of its line or a shell's operator."""
    code = code.replace("\\\n", " ")
    for match in _COMMAND.finditer(code):
        lexer = shlex.shlex(re.sub(r"( #.*)?\n", " ; ", code[match.end() :]), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        yield list(takewhile(lambda word: not re.fullmatch("[;&|<>]+", word), lexer))


def parse_examples(page):
    commands = typer.main.get_command(app).commands
    for example in examples(page):
        if example.not_run and example.language == "python":
            compile(example.code, example.place, "exec")
        elif example.not_run:
            for name, *words in commands_in(example.code):
                commands[name].make_context(name, words)


def run_examples(page, folder, stand_ins):
    with reading(folder, stand_ins) as reader:
        for example in examples(page):
            if example.not_run:
                continue
            print(f"Running {example.place}", flush=True)
            printed = reader.run(example)
            print(printed)
            if example.output is not None:
                pattern = ".*".join(map(re.escape, example.output.strip().split("...")))
                assert re.fullmatch(pattern, printed.strip(), re.DOTALL), f"{example.place} prints something else"


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, smollm2):
    return StandIns(tmp_path_factory.mktemp("stand_ins"), smollm2)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_that_are_not_run_parse(page):
    parse_examples(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, stand_ins):
    run_examples(page, tmp_path, stand_ins)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\ncurl http://127.0.0.1:8000/v1/completions -d '{}' | cat\n```", "shell ended with status 22"),
        ("```sh\nmonolane generate Qwen/Qwen3-8B Hello --top-p 7 &\n```", "monolane ended with status 1"),
        ("```console\n$ monolane generate Qwen/Qwen3-8B Hello\nGoodbye.\n```", "prints something else"),
        ("<!-- not run: large -->\n```sh\nmonolane serve a \\\n  --tensor-size 2  # it's wrong\n```", "--tensor-size"),
    ],
    ids=["status", "command", "output", "flag"],
)
def test_a_wrong_example_fails(text, complaint, tmp_path, stand_ins):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(Exception, match=complaint):
        parse_examples(page)
        run_examples(page, tmp_path, stand_ins)
