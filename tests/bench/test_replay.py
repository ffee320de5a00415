"""The kernel is a clockwork here, so the true speeds are known."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from monolane import MonolaneError
from monolane.backends import BackendOptions
from monolane.bench.edits import Edit
from monolane.bench.replay import Script, Totals, measure_replay
from monolane.bench.subject import open_pipeline
from monolane.cli import app
from tests.support.checkpoints import write_checkpoint
from tests.support.clockwork import install_clockwork
from tests.support.edits import write_edits

TORCH = BackendOptions(backend="torch", speculate="off")
COPY = Script(prompt=[*range(5000, 5065), 4999], answer=range(5000, 5065))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("tiny"), num_hidden_layers=1))


def test_renumbering_keeps_equal_tokens_equal_and_others_apart():
    new = Script([900, 7, 900], [7, 8]).renumbered(3)
    ids = [*new.prompt, *new.answer]
    assert ([ids.index(token) for token in ids], set(ids)) == ([0, 1, 0, 1, 4], {0, 1, 2})
    with pytest.raises(MonolaneError, match="3 different tokens"):
        new.renumbered(2)


def test_the_total_speed_is_all_tokens_over_all_time():
    answers = [
        SimpleNamespace(generated_tokens=100, decode_tokens_per_s=speed, drafted_tokens=0, accepted_tokens=0)
        for speed in (100, 900)
    ]
    assert Totals.of(answers).decode_tokens_per_s == pytest.approx(180)


def test_a_copy_takes_an_eighth_of_the_passes(tiny, monkeypatch):
    install_clockwork(monkeypatch, lambda jobs: 0.01)
    with closing(open_pipeline(tiny, len(COPY), BackendOptions(backend="torch", speculate="lookup"))) as pipeline:
        result = measure_replay(pipeline, [COPY])
    assert (result.off.tokens_per_pass, result.off.drafted_tokens) == (1, 0)
    assert (result.lookup.tokens_per_pass, result.lookup.drafted_tokens) == (65 / 9, 56)
    assert result.off.decode_tokens_per_s == pytest.approx(100, rel=0.25)
    assert result.speedup == pytest.approx(8, rel=0.25)


def test_a_backend_that_cannot_speculate_is_refused(tiny):
    with (
        closing(open_pipeline(tiny, len(COPY), TORCH)) as pipeline,
        pytest.raises(MonolaneError, match="only the kernel speculates"),
    ):
        measure_replay(pipeline, [COPY])


def test_the_command_labels_a_replay_and_adds_controls_with_nothing_to_copy(tiny, smollm2, tmp_path, monkeypatch):
    runs = install_clockwork(monkeypatch, lambda jobs: 0.002)
    before = "def mean(values):\n    return sum(values) / len(values)  # of {one} number or more, never <|im_end|>\n"
    write_edits([Edit("mean.py", before, before.replace("sum", "fsum"))], path := tmp_path / "edits.jsonl")
    flags = ["--random-weights", "--backend", "torch", "--quantization", "fp8", "--tokenizer", str(smollm2)]
    arguments = ["bench", tiny, "--replay", str(path), *flags]
    rows = [json.loads(line) for line in CliRunner().invoke(app, [*arguments, "--json"]).stdout.splitlines()]
    passes = {(row["replay"], row["speculate"]): row["tokens_per_pass"] for row in rows}
    assert passes.pop(("edits", "lookup")) > 2 > passes.pop(("prose", "lookup"))
    assert list(passes.values()) == [1] * 4
    assert rows[-1]["drafted_tokens"] == 0
    assert all(row["precision"].startswith("fp8-g") for row in rows)
    assert all(len(job.forced) == job.max_tokens for run in runs for job in run.jobs)

    table = CliRunner().invoke(app, arguments).stdout.splitlines()
    assert table[0].startswith("A replay")
    assert table[3].split()[:3] == ["edits", "lookup", str(rows[1]["tokens"])]
