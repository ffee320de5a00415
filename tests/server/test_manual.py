"""The examples in docs/server.md, run as they stand. The model's tokens are scripted or random."""

import json
import re
from pathlib import Path

MANUAL = (Path(__file__).parents[2] / "docs" / "server.md").read_text()
ADDRESS = "http://127.0.0.1:8000"


def test_each_curl_example_is_answered(stage):
    stage.say(None)
    examples = re.findall(rf"^curl {ADDRESS}(\S+) -d '(.*?)'$", MANUAL, re.MULTILINE | re.DOTALL)
    assert len(examples) == MANUAL.count("\ncurl ") > 0
    for route, body in examples:
        answer = stage.client.ask(route, json.loads(body) | {"max_tokens": 4})
        assert answer.status == 200, answer.text


def test_the_python_examples_call_a_tool_and_stream(stage, capsys):
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    stage.say(call, "It snows.", "A haiku.")
    for example in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        namespace = {}
        exec(example.replace(ADDRESS, f"http://127.0.0.1:{stage.client.port}"), namespace)
        namespace["client"].close()
    assert capsys.readouterr().out == 'get_weather {"city": "Oslo"}\nIt snows.\nA haiku.'
    assert "Snow, -3 C" in stage.prompts[1]
