import json

import pytest

from benchmarks import tool_calls

TASK = tool_calls.TASKS[4]


def call(number):
    return f"<tool_call>\n{json.dumps({'name': 'get_issue', 'arguments': {'number': number}})}\n</tool_call>"


@pytest.mark.parametrize(
    ("replies", "verdicts"),
    [
        ([call(318), "It is about a Slow checkout."], (True, True)),
        ([call(318), "I do not know."], (True, False)),
        ([call(319)], (False, False)),
        (["It is about a slow checkout."], (False, False)),
    ],
    ids=["right", "result unused", "wrong call", "no call"],
)
def test_each_api_gets_the_verdicts_that_scripted_replies_deserve(stage, monkeypatch, capsys, replies, verdicts):
    monkeypatch.setattr(tool_calls, "TASKS", [TASK])
    stage.say(*replies * 3)
    tool_calls.main([f"http://127.0.0.1:{stage.client.port}"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["right_call"], row["used_result"]) for row in rows] == [verdicts] * 3
    assert sum("Slow checkout" in prompt for prompt in stage.prompts) == 3 * verdicts[0]
