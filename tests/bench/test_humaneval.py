import json
import subprocess

import pytest

humaneval = pytest.importorskip("benchmarks.humaneval")
PROBLEM = humaneval.read_problems()["HumanEval/2"]
RIGHT = f"Here it is:\n```python\n{PROBLEM['prompt']}{PROBLEM['canonical_solution']}```\nAnd some more words."
SEES_ONLY_LOOPBACK = "assert [line.split(':')[0].strip() for line in open('/proc/net/dev')][2:] == ['lo']\n"


@pytest.fixture(autouse=True)
def namespaces():
    if subprocess.run("unshare --map-root-user --net true", shell=True, capture_output=True, check=False).returncode:
        pytest.skip("this user may not make namespaces")


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        (RIGHT, True),
        (RIGHT.replace("```python\n", f"```python\n{SEES_ONLY_LOOPBACK}"), True),
        (RIGHT.replace("% 1.0", "% 2.0"), False),
        ("```python\nraise SystemExit(0)\n```", False),
        ("```python\nwhile True: pass\n```", False),
    ],
    ids=["right", "without a network", "wrong", "exits early", "never ends"],
)
def test_only_an_answer_that_passes_the_problems_tests_in_time_counts(text, passes, monkeypatch):
    monkeypatch.setattr(humaneval, "_LIMIT_S", 10 if passes else 1)
    assert humaneval.passes(PROBLEM, text) == passes


@pytest.mark.slow
def test_answers_become_a_record(smollm2, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(humaneval, "_ANSWER_TOKENS", 4)
    monkeypatch.setattr(humaneval, "_CACHE_GB", 0.2)
    humaneval.main(["answer", str(smollm2), "--problems", "3"])
    answered = json.loads(capsys.readouterr().out)
    humaneval.main(["baseline", str(smollm2), "--problems", "3"])
    assert json.loads(capsys.readouterr().out)["answers"] == answered["answers"]
    answered["answers"]["HumanEval/2"] = RIGHT
    (tmp_path / "answers.json").write_text(json.dumps(answered))
    humaneval.main(["score", str(tmp_path / "answers.json")])
    record = json.loads(capsys.readouterr().out)
    assert (record["problems"], record["passed_ids"]) == (3, [2])
    assert 1 < record["perplexity"] < 10
    assert record["decode_tokens_per_s"] > 0
