"""Real coding agents edit a file through the real server. The model's tokens are scripted."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.agents.session import AFTER, AGENTS, CLOSING, GUIDE, OLD_LINE, THOUGHT
from tests.support.scripted import HARMONY, XML_THINKING, write_scripted

pytestmark = pytest.mark.skipif(not os.environ.get("MONOLANE_TEST_AGENTS"), reason="set MONOLANE_TEST_AGENTS=1 to run")

# With a process namespace too, nothing that an agent starts outlives its session.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]


@pytest.fixture(scope="module", params=[XML_THINKING, HARMONY])
def checkpoint(request, tmp_path_factory, smollm2):
    return write_scripted(tmp_path_factory.mktemp("scripted"), smollm2, request.param, max_positions=131_072)


@pytest.mark.parametrize("title", AGENTS)
def test_an_agent_set_up_as_the_guide_says_edits_a_file(title, checkpoint, tmp_path):
    agent = AGENTS[title]
    if missing := [program for program in (agent.program, "unshare", "ip", "git") if not shutil.which(program)]:
        pytest.skip(f"needs {missing[0]} on PATH")
    session = [sys.executable, "-m", "tests.agents.session", title, checkpoint, tmp_path]
    with_loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    subprocess.run([*ISOLATED, *with_loopback, *session], cwd=GUIDE.parents[1], check=True, timeout=300)

    report = json.loads((tmp_path / "report.json").read_text())
    print(report["output"])
    assert (report["status"], report["errors"]) == (0, 0)
    assert (tmp_path / "project" / "greet.py").read_text() == AFTER
    assert CLOSING in report["output"]
    first, *later = report["prompts"]
    assert len(later) == len(agent.answers) - 1
    if later:
        assert OLD_LINE in later[0].removeprefix(first), "the model sees what it read"
        assert later[-1].count(THOUGHT) == len(later), "and its earlier reasoning"
        assert report["cached_tokens"] > 0.55 * report["prompt_tokens"], "two of three prompts come from the cache"
