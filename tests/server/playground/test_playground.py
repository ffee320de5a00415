"""The playground in Chromium, against the real server. Every answer is scripted."""

import dataclasses
import re
import shutil
import socket
import threading
import time
from unittest.mock import Mock

import pytest

from monolane.engine.request import Update
from monolane.errors import MonolaneError
from monolane.jobs import Token
from tests.support.scripted import dictate, open_scripted, write_scripted
from tests.support.serving import running, wait_until

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
expect = playwright.expect
expect.set_options(timeout=30_000)

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")]

CODE = 'def f(x):\n    """Two\n\n    lines"""\n\tif x < 10:  # <b>small</b>\n        return "a & b"'
MARKDOWN = (
    "# Title\n\nSome **bold**, *slanted* and `in_line` text, snake_case, 2 * 3 * 4, [a link](https://example.com/a)."
    f"\n\n```python\n{CODE}\n```\n\n1. one\n   - inner\n2. two\n\n"
    "| a | b |\n|---|---|\n| 1 | 2 |\n\n> quoted\n\nThe end."
)
HTML = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> [x](javascript:window.ran=1) &amp;'


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory, smollm2):
    folder = write_scripted(tmp_path_factory.mktemp("scripted"), smollm2, max_positions=32_768)
    pipeline = open_scripted(folder, lambda prompt: "Hello.")
    yield pipeline
    pipeline.close()


@pytest.fixture(scope="module")
def port(pipeline):
    with running(pipeline, served_model_names=("scripted",)) as client:
        yield client.port


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens the page. Whatever a test does on it, it must ask no other origin and raise no error."""
    contexts, faults = [], []

    def open_page(port, path="", **device):
        origin = f"http://127.0.0.1:{port}/{path}"
        contexts.append(browser.new_context(permissions=["clipboard-read", "clipboard-write"], **device))
        page = contexts[-1].new_page()
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda note: "Content Security Policy" in note.text and faults.append(note.text))
        page.goto(origin)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(visit, port):
    page = visit(port)
    expect(page.locator("#model")).to_contain_text("scripted · torch on CPU")
    return page


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    answers = page.locator(".assistant").count()
    send(page, text)
    wait_for_answers(page, answers + 1)


def wait_for_answers(page, count):
    expect(page.locator(".assistant[aria-busy=false]")).to_have_count(count)


def set_settings(page, values):
    if page.locator("#settings").is_hidden():
        page.get_by_role("button", name="Settings").click()
    for label, value in values.items():
        page.get_by_label(label).fill(value)


def record_requests(pipeline):
    requests, submit = [], pipeline.engine.submit
    pipeline.engine.submit = lambda request, on_update: requests.append(request) or submit(request, on_update)
    return requests


def hold(pipeline, *texts):
    """An engine that gives the next text each time that the returned function is called, and ends with the last."""
    listeners, left = [], list(texts)

    def release():
        wait_until(lambda: listeners)
        tokens = [Token(token) for token in pipeline.tokenizer.encode_shielded(left.pop(0))]
        listeners[0](Update(tokens=tokens, time_s=time.perf_counter(), finish=None if left else "stop"))

    pipeline.engine.submit = lambda request, on_update: listeners.append(on_update) or Mock()
    return release


def pace(pipeline, text, tokens_per_s, error=None):
    """Stands in for an engine that is faster than a CPU. Returns a list that gets the time of the last token."""
    ids, ended_s = pipeline.tokenizer.encode_shielded(text), []

    def stream(on_update):
        start_s, sent = time.perf_counter(), 0
        while sent < len(ids):
            due = min(len(ids), 1 + int((time.perf_counter() - start_s) * tokens_per_s))
            on_update(Update(tokens=[Token(token) for token in ids[sent:due]], time_s=time.perf_counter()))
            sent = due
            time.sleep(0.001)
        ended_s.append(time.time())
        on_update(Update(time_s=time.perf_counter(), error=error, finish=None if error else "stop"))

    pipeline.engine.submit = lambda request, on_update: (
        threading.Thread(target=stream, args=[on_update]).start() or Mock()
    )
    return ended_s


def test_markdown_is_drawn_and_code_is_coloured_and_copied_exactly(page, pipeline):
    dictate(pipeline, lambda prompt: MARKDOWN)
    ask(page, "Go")
    texts = {
        "h2": ["Title"],
        "strong": ["bold"],
        "em": ["slanted"],
        "p code": ["in_line"],
        "a[href='https://example.com/a']": ["a link"],
        "ol > li > ul > li": ["inner"],
        "th, td": ["a", "b", "1", "2"],
        "blockquote": ["quoted"],
        "pre": [CODE + "\n"],
        ".keyword": ["def", "if", "return"],
        ".string": ['"""Two\n', "\n", '    lines"""', '"a & b"'],
        ".comment": ["# <b>small</b>"],
    }
    assert {selector: page.locator(".assistant").locator(selector).all_text_contents() for selector in texts} == texts
    page.get_by_role("button", name="Copy", exact=True).click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    page.get_by_role("button", name="Copy answer").click()
    assert page.evaluate("navigator.clipboard.readText()") == MARKDOWN


@pytest.mark.parametrize(
    ("text", "selector", "expected"),
    [
        ("2**3 and 3**2", "p", ["2**3 and 3**2"]),
        ("f(*args, **kwargs) or g(**opts)", "p", ["f(*args, **kwargs) or g(**opts)"]),
        ("1. ```sh\n   ls *.py\n   ```\n2. Done", "li pre", ["ls *.py\n"]),
        ("Run:\n\n    a = *b*\n      c", "pre", ["a = *b*\n  c\n"]),
        ("| a | b |\n|---|---|\n| `x \\| y` | z |", "td", ["x | y", "z"]),
        ("***x***", "em > strong", ["x"]),
        ("[a[0]](https://example.com/f_(x))", "a[href='https://example.com/f_(x)']", ["a[0]"]),
    ],
    ids=["powers", "stars", "fence in an item", "indented code", "pipe in a cell", "bold italics", "brackets"],
)
def test_markdown_that_models_write_about_code(page, pipeline, text, selector, expected):
    dictate(pipeline, lambda prompt: text)
    ask(page, "Go")
    assert page.locator(".assistant > .prose").locator(selector).all_text_contents() == expected


def test_the_drawing_does_not_depend_on_how_text_is_chunked(page):
    drawings = page.evaluate(
        """async (text) => {
            const { Prose } = await import("./prose.js");
            const drawings = [];
            for (const size of [text.length, 7, 23]) {
                const prose = new Prose(() => {});
                for (let at = 0; at < text.length; at += size) {
                    prose.text += text.slice(at, at + size);
                    await prose.finish();
                }
                drawings.push(prose.node.outerHTML);
            }
            return drawings;
        }""",
        "🙂\r\n\r\n" + MARKDOWN,
    )
    assert "The end." in drawings[0]
    assert set(drawings) == {drawings[0]}


def test_text_that_the_server_cannot_draw_is_shown_as_it_is_and_drawn_later(page, pipeline):
    dictate(pipeline, lambda prompt: MARKDOWN)
    page.route("**/playground/markdown", lambda route: route.abort())
    ask(page, "Go")
    assert page.locator(".assistant > .prose").text_content() == MARKDOWN
    page.unroute("**/playground/markdown")
    page.reload()
    expect(page.locator(".assistant h2")).to_have_text("Title")


def test_the_reasoning_panel_is_open_while_the_model_thinks_and_folds_once(page, pipeline):
    release = hold(pipeline, "<think>\nLet me **think** first", ".\n</think>\n\nForty", "-two.")
    send(page, "Go")
    panel = page.locator(".reasoning")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    expect(panel).to_be_hidden()
    release()
    expect(panel.locator("strong")).to_be_visible()
    release()
    expect(page.locator(".assistant > .prose")).to_have_text("Forty")
    expect(panel.locator("strong")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    release()
    wait_for_answers(page, 1)
    expect(panel.locator(".prose")).to_be_visible()
    expect(panel.locator(".prose")).to_have_text("Let me think first.")


def test_the_mbu_meter_says_so_when_the_device_has_no_known_bandwidth(page, pipeline):
    dictate(pipeline, lambda prompt: "One, two, three.")
    expect(page.locator("#mbu")).to_have_text("–")
    ask(page, "Go")
    expect(page.locator("#mbu")).to_have_text("n/a")
    expect(page.locator(".reasoning")).to_be_hidden()


def test_the_live_mbu_counts_passes_and_not_accepted_drafts(page):
    stats = page.evaluate(
        """async () => {
            const { Meter } = await import("./meters.js");
            const meter = new Meter({ bytes_per_token: 1e9, bandwidth_bytes_per_s: 1e12 });
            for (const [completion_tokens, accepted_prediction_tokens] of [[1, 0], [101, 75]]) {
                meter.read({ usage: { completion_tokens, completion_tokens_details: { accepted_prediction_tokens } } });
                await new Promise((resolve) => setTimeout(resolve, 150));
            }
            return meter.stats;
        }"""
    )
    assert stats["mbu"] == pytest.approx(stats["decode_tokens_per_s"] / 4 * 1e9 / 1e12)
    assert stats["mbu"] > 0


def test_html_from_the_user_and_the_model_stays_text(page, pipeline):
    dictate(pipeline, lambda prompt: f"<think>\n{HTML}\n</think>\n\n{HTML}\n```<img/src=x>\n{HTML}\n```\n| {HTML} |")
    ask(page, HTML)
    assert page.locator("#messages").text_content().count(HTML) == 5
    assert page.locator("#messages").locator("img, script, a").count() == 0
    assert page.evaluate("window.ran") is None


def test_reasoning_is_folded_apart_and_history_and_controls_reach_the_engine(page, pipeline):
    prompts = []
    dictate(pipeline, lambda prompt: prompts.append(prompt) or "<think>\nPondering.\n</think>\n\nForty-two.")
    requests = record_requests(pipeline)
    ask(page, "First question")
    expect(page.locator(".assistant > .prose")).to_have_text("Forty-two.")
    expect(page.get_by_text("Pondering.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Pondering.")).to_be_visible()

    set_settings(page, {"Temperature": "0.25", "Top-k": "7", "Max tokens": "3", "System prompt": "Be brief"})
    ask(page, "Second question")
    assert re.search("Be brief.*First question.*Forty-two.*Second question", prompts[1], re.DOTALL)
    sampling = dataclasses.asdict(requests[1].sampling)
    assert (sampling["temperature"], sampling["top_k"], requests[1].max_tokens) == (0.25, 7, 3)
    expect(page.locator(".assistant footer").last).to_contain_text("Cut at the token limit · 3 tokens")

    page.get_by_role("button", name="New chat").click()
    send(page, "Third question")
    expect(page.locator(".assistant footer")).to_have_count(1)
    assert "First question" not in prompts[2]


@pytest.mark.parametrize("how", ["button", "escape"])
def test_stop_ends_the_work_and_keeps_the_text(page, pipeline, how):
    dictate(pipeline, lambda prompt: "Again." if "Next" in prompt else "word " * 30_000)
    send(page, "Go")
    expect(page.locator("#speed")).to_have_text(re.compile(r"\d"))
    if how == "button":
        page.get_by_role("button", name="Stop").click()
    else:
        page.keyboard.press("Escape")
    expect(page.locator(".assistant")).to_contain_text(re.compile("word word.*Stopped"))
    wait_until(lambda: pipeline.engine.status().running == 0)
    ask(page, "Next")
    expect(page.locator(".assistant > .prose").last).to_have_text("Again.")


def test_errors_are_shown_and_lose_no_text(page, pipeline):
    dictate(pipeline, lambda prompt: "Hello.")
    long_message = "word " * 33_000
    send(page, long_message)
    expect(page.get_by_role("alert")).to_contain_text("does not fit the model's context of 32,768 tokens")
    assert page.get_by_label("Message").input_value() == long_message

    pace(pipeline, "Half an answer", 1000, MonolaneError("the logits are NaN"))
    ask(page, "Go")
    expect(page.get_by_role("alert")).to_contain_text("the logits are NaN")
    expect(page.locator(".assistant > .prose")).to_have_text("Half an answer")


def test_a_full_context_points_to_a_new_chat_which_keeps_the_message(page, pipeline):
    release = hold(pipeline, "Noted.")
    send(page, "word " * 20_000)
    release()
    wait_for_answers(page, 1)
    send(page, "more " * 20_000)
    expect(page.get_by_role("alert")).to_contain_text("New chat")
    page.get_by_role("button", name="New chat").click()
    assert page.get_by_label("Message").input_value() == "more " * 20_000
    expect(page.get_by_role("alert")).to_be_hidden()


def test_an_answer_that_fills_the_context_says_so(page, pipeline):
    dictate(pipeline, lambda prompt: "word " * 200)
    ask(page, "word " * 32_700)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("has filled.*New chat"))


@pytest.mark.parametrize("how", ["reload", "back"])
def test_chat_draft_and_settings_outlast_the_page(page, pipeline, how):
    prompts = []
    dictate(pipeline, lambda prompt: prompts.append(prompt) or f"<think>\nPondering.\n</think>\n\n{MARKDOWN}")
    requests = record_requests(pipeline)
    set_settings(page, {"Temperature": "0.25", "System prompt": "Be brief"})
    ask(page, f"First {HTML}")
    before = page.locator("#messages").inner_html()
    page.get_by_label("Message").fill("A draft\nof two lines")
    if how == "reload":
        page.reload()
    else:
        page.goto(page.url + "icon.svg")
        page.go_back()
    wait_for_answers(page, 1)
    assert page.locator("#messages").inner_html() == before
    page.get_by_role("button", name="Send").click()
    wait_for_answers(page, 2)
    assert re.search("Be brief.*First.*The end.*A draft\nof two lines", prompts[1], re.DOTALL)
    assert requests[1].sampling.temperature == 0.25

    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("#welcome")).to_be_visible()


def test_a_reload_in_mid_answer_keeps_what_has_come(page, pipeline):
    hold(pipeline, "never")
    send(page, "Unanswered")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Unanswered")

    release = hold(pipeline, "Half an answer", "never")
    page.get_by_role("button", name="Send").click()
    release()
    expect(page.locator(".assistant")).to_contain_text("Half an answer")
    page.reload()
    expect(page.locator("article")).to_contain_text(["Unanswered", "Half an answer"])


def test_a_chat_that_the_browser_cannot_keep_says_so(page, pipeline):
    dictate(pipeline, lambda prompt: "Hello.")
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError') } }")
    ask(page, "Go")
    expect(page.get_by_role("alert")).to_contain_text("no room to keep this chat")


def test_a_double_click_sends_once_and_cancels_nothing(page, pipeline):
    release = hold(pipeline, "Whole.")
    page.get_by_label("Message").fill("Go")
    page.get_by_role("button", name="Send").dblclick(delay=50)
    release()
    wait_for_answers(page, 1)
    expect(page.locator(".assistant > .prose")).to_have_text("Whole.")
    assert "Stopped" not in page.locator(".assistant footer").text_content()


def test_an_example_leaves_the_draft_alone(page, pipeline):
    dictate(pipeline, lambda prompt: "Hello.")
    page.get_by_label("Message").fill("My draft")
    page.get_by_role("button", name="LRU cache").click()
    wait_for_answers(page, 1)
    expect(page.locator(".user")).to_contain_text("LRU cache")
    expect(page.get_by_label("Message")).to_have_value("My draft")


def test_the_header_follows_a_server_that_hangs_and_is_replaced(visit, pipeline):
    with running(pipeline, served_model_names=("old",)) as client:
        page = visit(client.port)
        expect(page.locator("#model")).to_contain_text("old")
    with socket.create_server(("127.0.0.1", client.port)):  # it takes connections, and never reads them
        expect(page.get_by_role("alert")).to_have_text("The server is not answering.")
        expect(page.locator("#model")).to_have_text("Not connected")
    with running(pipeline, client.port, served_model_names=("new",)):
        expect(page.locator("#model")).to_contain_text("new")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_the_key_is_asked_for_only_when_the_server_wants_one(visit, page, pipeline):
    expect(page.get_by_label("API key")).to_be_hidden()
    dictate(pipeline, lambda prompt: "**Hello.**")
    with running(pipeline, api_key="right-ключ") as client:
        locked = visit(client.port)
        expect(locked.get_by_label("API key")).to_be_focused()
        for alert, key in [("This server needs its", "wrong"), ("That is not this server's", " right-ключ ")]:
            expect(locked.get_by_role("alert")).to_have_text(f"{alert} API key.")
            locked.get_by_label("API key").fill(key)
            locked.keyboard.press("Enter")
        expect(locked.get_by_label("API key")).to_be_hidden()
        locked.reload()
        ask(locked, "Go")
        expect(locked.locator(".assistant strong")).to_have_text("Hello.")


def test_numbers_reach_the_engine_as_they_were_typed(page, pipeline):
    dictate(pipeline, lambda prompt: "Hello.")
    requests = record_requests(pipeline)
    set_settings(page, {"Temperature": "0,7", "Top-p": " .5 ", "Presence": "−1", "Seed": "18446744073709551557"})
    ask(page, "Go")
    sampling = requests[0].sampling
    assert (sampling.temperature, sampling.top_p, sampling.presence_penalty) == (0.7, 0.5, -1)
    assert sampling.seed == 18446744073709551557


def test_a_wrong_number_is_explained_beside_its_field_and_nothing_is_sent(page, pipeline):
    dictate(pipeline, lambda prompt: "Hello.")
    requests = record_requests(pipeline)
    for label, value, words in [
        ("Repetition", "0", "from 0.00001"),
        ("Top-p", "0", "above 0 and up to 1"),
        ("Temperature", "warm", "0 or more"),
        ("Max tokens", "1,000", "digits only"),
        ("Seed", str(2**64), "below 2⁶⁴"),
    ]:
        set_settings(page, {label: value})
        page.keyboard.press("Escape")
        send(page, "Go")
        expect(page.get_by_label(label)).to_be_focused()
        expect(page.get_by_label(label)).to_have_accessible_description(re.compile(words))
        set_settings(page, {label: ""})
    assert (requests, page.get_by_label("Message").input_value()) == ([], "Go")


def test_the_page_works_under_a_root_path(visit, pipeline):
    dictate(pipeline, lambda prompt: "**Hello.**")
    with running(pipeline, root_path="/llm") as client:
        page = visit(client.port, "llm")  # which also fails the test if it asks for anything outside /llm
        ask(page, "Go")
        expect(page.locator(".assistant strong")).to_have_text("Hello.")


def test_on_a_small_phone_enter_adds_a_line_and_the_title_is_whole(visit, port, pipeline):
    page = visit(port, viewport={"width": 320, "height": 568}, has_touch=True, is_mobile=True)
    assert page.locator("h1").evaluate("title => title.scrollWidth <= title.clientWidth")
    expect(page.get_by_text("What shall we write?")).to_be_in_viewport(ratio=1)
    release = hold(pipeline, "Hello.")
    send(page, "One")
    page.keyboard.type("Two")
    button = page.get_by_role("button", name="Send")
    button.tap()
    release()
    wait_for_answers(page, 1)
    assert page.locator(".user").text_content() == "One\nTwo"
    expect(button).to_be_in_viewport(ratio=1)


def test_a_phone_needs_no_sideways_scrolling_in_either_theme(page, pipeline):
    page.set_viewport_size({"width": 360, "height": 700})
    dictate(pipeline, lambda prompt: f"{'x' * 90}\n```c\n{'int a; ' * 15}\n```")
    ask(page, "y" * 90)
    for selector in ("html", "#scroller"):
        assert page.locator(selector).evaluate("node => node.scrollWidth") == 360
    for selector in ("#send", "#speed", "#mbu", "#toggle-settings"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)

    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    page.get_by_label("Switch between dark and light").click()
    page.reload()
    assert brightness() > 200


def test_the_page_keeps_up_with_3000_tokens_a_second(visit, pipeline, monkeypatch):
    card = dataclasses.replace(pipeline.info, bandwidth_bytes_per_s=10e9)
    monkeypatch.setattr(pipeline, "info", card)
    code = "\n".join(f'    total = compute(total, {line}, "text")  # step {line}' for line in range(800))
    ended_s = pace(pipeline, f"```python\n{code}\n```", 3000)
    with running(pipeline) as client:
        page = visit(client.port)
        page.evaluate(
            """() => {
                Object.assign(window, { speeds: [], mbus: [] });
                const speed = document.getElementById("speed");
                new MutationObserver(() => {
                    speeds.push(Number(speed.textContent.replace(",", "")));
                    mbus.push(parseFloat(document.getElementById("mbu").textContent.replace(",", "")));
                }).observe(speed, { childList: true });
                const messages = document.getElementById("messages");
                new MutationObserver(() => {
                    window.drawnMs ??= messages.textContent.includes("step 799") ? Date.now() : undefined;
                }).observe(messages, { childList: true, subtree: true });
            }"""
        )
        send(page, "Go")
        wait_until(lambda: ended_s)  # asking the page meanwhile would slow it
        wait_for_answers(page, 1)
    speeds, mbus, drawn_ms = page.evaluate("[speeds, mbus, drawnMs]")
    assert page.locator(".comment").count() == 800
    assert page.locator("pre").text_content() == code + "\n"
    assert drawn_ms / 1000 - ended_s[0] < 1  # of a stream that lasts about six seconds
    assert len(speeds) > 30
    assert speeds[-2] == pytest.approx(3000, rel=0.2)  # the page's own count
    assert speeds[-1] == pytest.approx(3000, rel=0.1)  # the server's
    weights_bytes = pipeline.model.bytes_per_token(pipeline.engine.backend.dtype, 0)
    assert mbus[-2] == pytest.approx(100 * speeds[-2] * weights_bytes / 10e9, rel=0.02)  # live, without the KV cache
    mbu = speeds[-1] * pipeline.model.bytes_per_token(pipeline.engine.backend.dtype, 10_000) / 10e9
    assert float(page.locator("#mbu").text_content().removesuffix("%")) == pytest.approx(100 * mbu, rel=0.02)
    expect(page.locator(".assistant footer")).to_be_in_viewport()
