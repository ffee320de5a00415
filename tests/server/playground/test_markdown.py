"""What the playground's Markdown becomes, and the limits of the route that draws it."""

import json
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from monolane.server import markdown
from monolane.server.page import MAX_MARKDOWN_BYTES, MAX_MARKDOWN_REQUESTS
from tests.support.serving import running, wait_until

ROUTE = "/playground/markdown"


def outline(nodes):
    """The tree as `tag(children)`, without the spans that colour code."""
    return "".join(
        node if isinstance(node, str) else outline(node[2:]) if node[0] == "span" else f"{node[0]}({outline(node[2:])})"
        for node in nodes
    )


def drawn(text):
    return outline(markdown.render(text)["blocks"])


@pytest.mark.parametrize(
    "text",
    [
        "2**3 and 3**2",
        "2**-1 or x**(n+1) or (a+b)**2 or y[0]**2",
        "f(*args, **kwargs) or g(**opts)",
        "a*b*c and 2 * 3 * 4",
        "*.py and src/**/*.js",
        "__init__.py, __name__ and snake_case_name",
        "<b>x</b> &amp; &#60; <!-- y -->",
        "[x](javascript:alert(1)) [y](data:text/html,z) [z](//example.com)",
        "[1]: https://example.com",
    ],
)
def test_code_in_prose_keeps_every_character(text):
    assert drawn(text) == f"p({text})"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("**a**, *b*, ***c***, ~~d~~ and (**e**)", "p(strong(a), em(b), em(strong(c)), s(d) and (strong(e)))"),
        ("这是**重点**内容", "p(这是strong(重点)内容)"),
        ("**/v1/models** and **.gitignore**", "p(strong(/v1/models) and strong(.gitignore))"),
        ("![a cat](https://example.com/cat.png)", "p(!a(a cat))"),
        ("one\r\ntwo", "p(one\ntwo)"),
        ("|a|b|\n|-|-|\n|`int | None`|c|", "table(thead(tr(th(a)th(b)))tbody(tr(td(code(int | None))td(c))))"),
        ("> |a|b|\n> |-|-|\n> |1|2|3\\|4|", "blockquote(table(thead(tr(th(a)th(b)))tbody(tr(td(1)td(2|3|4)))))"),
        ("|a|\n|-|\n|1|2|", "table(thead(tr(th(a)))tbody(tr(td(1|2))))"),
    ],
)
def test_markup_is_drawn_and_no_text_is_dropped(text, expected):
    assert drawn(text) == expected


@pytest.mark.parametrize("language", ["python", "console", "pycon", "raw", "robotframework", "no-such-language"])
def test_no_lexer_changes_the_code(language):
    code = "\n\ufeff$ ls\n\t>>> é  \n\nunfinished"
    assert drawn(f"```{language}\n{code}") == f"figure(figcaption({language})pre(code({code})))"


def test_drawing_only_what_is_not_settled_gives_the_drawing_of_the_whole():
    pieces = ["\n", "\n", "\n\n", "\r\n", "```", "~~~", "- ", "1. ", "2", "    ", "> ", "# ", "|a|b|", "|-|-|", "---"]
    pieces += ["===", "word", "**", "`", "[a](https://b.c)", "\\", "\t"]
    chooser, settled_in_all = random.Random(0), 0
    for _ in range(150):
        text = "".join(chooser.choices(pieces, k=30))
        settled, start = [], 0
        for end in [*range(1, len(text), chooser.randint(2, 9)), len(text)]:
            reply = markdown.render(text[start:end])
            blocks = settled + reply["blocks"]
            settled += reply["blocks"][: reply["settled_blocks"]]
            start += len("".join(text[start:end].splitlines(keepends=True)[: reply["settled_lines"]]))
        assert blocks == markdown.render(text)["blocks"], text
        settled_in_all += len(settled)
    assert settled_in_all > 150


def test_a_system_without_a_cpu_timer_still_gets_its_markdown_drawn(monkeypatch):
    monkeypatch.delattr(signal, "setitimer")
    monkeypatch.delattr(signal, "SIGPROF")
    assert outline(json.loads(markdown._reply("**a**"))["blocks"]) == "p(strong(a))"


def test_the_route_needs_the_key_and_refuses_a_text_past_its_limit(stage):
    with running(stage.pipeline, api_key="right") as client:
        assert client.ask(ROUTE, b"*a*").status == 401
        assert outline(client.ask(ROUTE, b"*a* \xff", {"x-api-key": "right"}).json["blocks"]) == "p(em(a) \ufffd)"
        refusal = client.ask(ROUTE, b"a" * (MAX_MARKDOWN_BYTES + 1), {"x-api-key": "right"})
    assert (refusal.status, "1 MiB" in refusal.text) == (413, True)


def test_requests_cannot_pile_up(stage):
    unfinished = [stage.client.send(ROUTE, b"", {"content-length": "9"}) for _ in range(MAX_MARKDOWN_REQUESTS)]
    wait_until(lambda: stage.client.ask(ROUTE, b"a").status == 429)
    for connection in unfinished:
        connection.close()
    wait_until(lambda: stage.client.ask(ROUTE, b"a").status == 200)


def renderers():
    return {child for child in psutil.Process().children() if markdown.__file__ in child.cmdline()}


def test_a_renderer_that_was_killed_is_replaced(stage):
    others = renderers()
    with running(stage.pipeline) as client:
        assert client.ask(ROUTE, b"a").status == 200
        (renderer,) = renderers() - others
        renderer.kill()
        wait_until(lambda: client.ask(ROUTE, b"a").status == 200)


def test_the_renderer_ends_with_its_server():
    assert subprocess.run([sys.executable, "-P", markdown.__file__], input=b"", timeout=60).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("```java\n" + "a\n" * 100_000, "figure(figcaption(java)pre(code(" + "a\n" * 100_000 + ")))"),
        ("*a " * 3000 + "b* " * 3000, "p(" + "*a " * 3000 + "b* " * 3000 + ")"),
    ],
    ids=["slow to colour", "nested too deeply"],
)
def test_a_text_that_is_too_hard_is_drawn_plainly_at_little_cost_to_the_server(stage, text, expected):
    start_s = time.process_time()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(stage.client.ask, ROUTE, text.encode())
        assert stage.client.ask("/health").status == 200
        blocks = reply.result().json["blocks"]
    assert time.process_time() - start_s < markdown.STEP_LIMIT_S / 2
    assert outline(blocks) == expected
    assert "call" not in str(blocks)
