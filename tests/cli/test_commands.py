"""The commands, run in this process. The answers of `generate` and `chat` are scripted."""

import dataclasses
import inspect
import json
import re
import signal
import threading
import tomllib
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from monolane import LLM, SamplingParams
from monolane.backends.pytorch import TorchBackend
from monolane.blocks import attention
from monolane.cli import app
from monolane.llm.pipeline import Pipeline
from tests.support.checkpoints import write_checkpoint
from tests.support.clockwork import install_clockwork
from tests.support.scripted import dictate, open_scripted, write_scripted


def run(*arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), num_hidden_layers=5)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory, smollm2):
    pipeline = open_scripted(write_scripted(tmp_path_factory.mktemp("scripted"), smollm2, max_positions=8192), None)
    yield pipeline
    pipeline.engine.close()


@pytest.fixture
def answers(pipeline, monkeypatch):
    """Has any MODEL give these answers in turn, and returns the list that gets the prompts."""
    monkeypatch.setattr(Pipeline, "open", lambda *arguments, **options: pipeline)
    monkeypatch.setattr(pipeline, "close", lambda: None)

    def script(*texts):
        prompts = []
        dictate(pipeline, lambda prompt: prompts.append(prompt) or texts[len(prompts) - 1])
        return prompts

    return script


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_every_option_of_the_library_is_a_flag(command):
    flags = {flag for parameter in typer.main.get_command(app).commands[command].params for flag in parameter.opts}
    options = {*inspect.signature(LLM).parameters, *(field.name for field in dataclasses.fields(SamplingParams))}
    options -= {"n", "max_num_seqs"}  # these commands give one answer at a time
    options -= {"enable_prefix_caching", "trust_remote_code", "enforce_eager"}  # only for programs written for vLLM
    wanted = options - {"model", "progress", "random_weights", "prefix_cache", "logprobs"} | {"no_prefix_cache"}
    assert {"--" + option.replace("_", "-") for option in wanted} <= flags


def test_the_answer_alone_goes_to_standard_output(answers, pipeline, monkeypatch):
    monkeypatch.setattr(pipeline, "info", dataclasses.replace(pipeline.info, note="the GPU is too old"))
    prompts = answers("<think>\nHm.\n</think>\n\n[red]Héllo[/red] :smile:")
    result = run("generate", "any", "Hi", "--system", "Be brief")
    assert (result.exit_code, result.stdout) == (0, "[red]Héllo[/red] :smile:\n")
    assert re.search("system\nBe brief.*user\nHi<", prompts[0], re.DOTALL)
    assert result.stderr.startswith("Hm.")
    closing = r"torch on CPU \(the GPU is too old\) .* tokens/s \| first token in .* GB/s \| MBU n/a"
    assert re.fullmatch(closing, result.stderr.splitlines()[-1])


def test_the_closing_line_counts_accepted_drafts(pipeline, monkeypatch):
    install_clockwork(monkeypatch, lambda jobs: 1e-4)
    arguments = ["generate", pipeline.checkpoint.folder, "Once", "--raw", "--max-tokens", 8, "--backend", "torch"]
    closing = "8 tokens (lookup: 3 of 3 drafts accepted, 1.60 tokens a pass)"
    assert closing in run(*arguments, "--speculate", "lookup").stderr
    assert "drafts" not in run(*arguments, "--speculate", "off").stderr


def test_json_equals_what_the_library_gives(pipeline):
    model = pipeline.checkpoint.folder
    flags = ["--temperature", 0.9, "--top-k", 50, "--seed", 3, "--logit-bias", '{"100": 4}', "--max-tokens", 12]
    record = json.loads(run("generate", model, "Once", "--raw", "--json", "--logprobs", 2, *flags).stdout)
    params = SamplingParams(temperature=0.9, top_k=50, seed=3, logit_bias={100: 4}, max_tokens=12, logprobs=2)
    with LLM(model) as llm:
        output = llm.generate("Once", params)
    assert (record["text"], record["token_ids"]) == (output.text, list(output.token_ids))
    assert record["logprobs"] == json.loads(json.dumps(output.logprobs))
    assert (record["finish_reason"], record["stats"]["generated_tokens"]) == ("length", 12)


def test_template_kwargs_and_stop_strings_take_effect(answers):
    prompts = answers("one two three")
    kwargs = ["--chat-template-kwargs", '{"enable_thinking": false}']
    assert run("generate", "any", "Hi", *kwargs, "--stop", "never", "--stop", " two").stdout == "one\n"
    assert prompts[0].endswith("<think>\n\n</think>\n\n")


def test_the_models_template_and_defaults_can_be_replaced(pipeline, tmp_path):
    (template := tmp_path / "short.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    flags = ["--chat-template", template, "--default-chat-template-kwargs", '{"greeting": "one two"}', "--json"]
    flags += ["--override-generation-config", '{"max_new_tokens": 3}', "--ignore-eos", "--max-model-len", "1k"]
    stats = json.loads(run("generate", pipeline.checkpoint.folder, "three", *flags).stdout)["stats"]
    assert (stats["prompt_tokens"], stats["generated_tokens"]) == (3, 3)


def test_the_version_is_that_of_the_package():
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]
    assert run("--version").stdout == f"monolane {declared}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_standard_input_loses_its_mark_and_carriage_returns(answers, encoding):
    prompts = answers("ok")
    assert run("generate", "any", "-", "--raw", stdin="é\r\nb\r\n".encode(encoding)).exit_code == 0
    assert prompts == ["é\nb\n"]


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["generate", "{}", "-"], b"ab\xff", "standard input is not valid UTF-8 at byte 2"),
        (["generate", "{}", "ab\udcff"], None, "the prompt is not valid UTF-8"),
        (["generate", "{}", "-"], b"\n", "empty"),
        (["generate", "{}/absent", "Hi"], None, "does not exist"),
        (["generate", "{}", "Hi", "--top-p", "7"], None, "top_p"),
        (["generate", "{}", "Hi", "--backend", "tpu"], None, "backend"),
        (["generate", "{}", "Hi", "--logit-bias", '{"a": 1}'], None, "token ids"),
        (["generate", "{}", "Hi", "--raw", "--system", "x"], None, "--raw"),
        (["generate", "{}", "Hi", "--raw", "--chat-template", "{{ x }}"], None, "--raw"),
        (["chat", "{}", "--chat-template-kwargs", "[]"], None, "JSON object"),
        (["bench", "{}", "--context", "8k"], None, "--context"),
        (["bench", "{}", "--context", "0"], None, "at least 1"),
        (["bench", "{}", "--context", "2000"], None, "needs 2256 tokens"),
        (["bench", "{}", "--max-model-len", "100"], None, "needs 384 tokens"),
        (["bench", "{}", "--profile", "--backend", "torch"], None, "runs no kernel"),
        (["bench", "{}", "--http"], None, "tokenizer"),
        (["bench", "{}", "--concurrency", "2", "--baseline"], None, "a run of their own"),
        (["bench", "{}", "--replay", "{}/absent"], None, "cannot read the edits"),
        (["bench", "{}", "--replay", "{}/config.json"], None, "line 1 of"),
        (["bench", "{}", "--replay", "{}", "--tokens", "9"], None, "its own lengths"),
        (["bench", "{}", "--edits", "3"], None, "needs --replay"),
        (["bench", "{}", "--speculate", "on"], None, "speculate must be one of"),
        (["check", "{}", "--quantization", "int3"], None, "quantization must be fp8, int4"),
        (["check", "Llama-9", "--random-weights"], None, "Llama-3.2-1B"),
    ],
)
def test_bad_input_gets_one_line(tiny, arguments, stdin, cause):
    result = run(*(argument.replace("{}", str(tiny)) for argument in arguments), stdin=stdin)
    assert (result.exit_code, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert cause in line


def test_chat_keeps_its_history_until_it_is_cleared(answers):
    prompts = answers("Alpha.", "Beta.", "Gamma.")
    result = run("chat", "any", stdin="\ufeffone\\\r\nmore\r\n\ntwo\n/clear\nthree\n/exit\nfour\n".encode())
    assert (result.exit_code, result.stdout) == (0, "Alpha.\nBeta.\nGamma.\n")
    assert re.search(r"user\none\nmore<.*Alpha\..*two", prompts[1], re.DOTALL)
    assert "Alpha" not in prompts[2]


def test_chat_keeps_a_message_whose_answer_is_empty(answers):
    prompts = answers("", "Ada.")
    run("chat", "any", stdin="My name is Ada.\nWho am I?\n")
    assert "My name is Ada." in prompts[1]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_chat_refuses_piped_utf_16_by_name(answers, encoding):
    answers("Alpha.", "Beta.")
    result = run("chat", "any", stdin="\ufeffone\r\ntwo\r\n".encode(encoding))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "is UTF-16, but a chat reads UTF-8" in result.stderr


def test_chat_says_when_standard_input_is_closed(answers, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", None)
    assert app(["chat", "any"], standalone_mode=False) == 1
    assert "standard input is closed" in capsys.readouterr().err


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(answers, pipeline):
    prompts = answers("word " * 8000, "Again.")
    submit, main = pipeline.engine.submit, threading.get_ident()
    updates = []

    def interrupting(request, on_update):
        def watch(update):
            on_update(update)
            updates.append(update)
            if len(updates) == 50:
                signal.pthread_kill(main, signal.SIGINT)

        return submit(request, watch)

    pipeline.engine.submit = interrupting
    result = run("chat", "any", stdin="one\ntwo\n")
    assert result.exit_code == 0
    assert re.fullmatch(r"word( word){,999}\nAgain\.\n", result.stdout)
    assert "word word" in prompts[1]


def test_bench_prints_a_line_for_each_context_and_baseline(tiny):
    flags = ["--random-weights", "--context", "8,72", "--tokens", 4, "--baseline", "--json", "--backend", "torch"]
    result = run("bench", tiny / "config.json", *flags, "--temperature", 0.7, "--top-p", 0.9)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    expected = [(backend, context) for backend in ("torch", "read loop", "transformers") for context in (8, 72)]
    assert [(row["backend"], row["context"]) for row in rows] == expected
    for row in rows:
        assert {"model", "device", "ttft_ms", "mbu"} <= row.keys()
        assert (row["precision"], row["random_weights"], row["tensor_parallel_size"]) == ("bfloat16", True, 1)
        assert row["decode_tokens_per_s"] > 0
    assert (rows[0]["sampling"], rows[-1]["sampling"]) == ({"temperature": 0.7, "top_p": 0.9}, {"temperature": 0})
    layers, kv_heads, head_dim = 5, 2, 16
    assert rows[1]["bytes_per_token"] - rows[0]["bytes_per_token"] == 64 * layers * 2 * kv_heads * head_dim * 2


def test_each_row_of_a_quantised_bench_has_its_own_precision_and_bytes(tiny, monkeypatch):
    install_clockwork(monkeypatch, lambda jobs: 5e-3)
    monkeypatch.setattr("monolane.bench.baseline.read_bytes_per_s", lambda device: 1e9)
    flags = ["--context", 8, "--tokens", 8, "--baseline", "--json", "--backend", "torch", "--speculate", "lookup"]
    rows = [json.loads(line) for line in run("bench", tiny, *flags, "--quantization", "int4").stdout.splitlines()]
    modes = [(row["precision"], row["speculate"]) for row in rows]
    assert modes == [("int4-g64+int4-g32", "lookup"), ("int4-g64+int4-g32", "off"), ("bfloat16", "off")]
    assert rows[0]["bytes_per_token"] < rows[1]["bytes_per_token"] < rows[2]["bytes_per_token"] / 2


@pytest.mark.parametrize(
    "backend", [pytest.param("sim", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_kernel_is_profiled_by_phase(tiny, backend):
    flags = ["--context", 8, "--tokens", 6 if backend == "sim" else 500, "--backend", backend]
    row = json.loads(run("bench", tiny, *flags, "--profile", "--json").stdout)
    work_us = {phase["name"]: phase["work_us"] for phase in row["profile"]}
    assert min(work_us["attention"], work_us["head"]) > 0
    assert (row["mbu"] is None) == (row["extra_gpu_bytes"] is None) == (backend == "sim")


def test_check_passes_a_right_backend_and_fails_one_with_zeroed_keys(tiny, monkeypatch):
    arguments = ["check", tiny, "--random-weights", "--context", 20, "--positions", 16, "--backend", "torch"]
    result = run(*arguments, "--json")
    record = json.loads(result.stdout)
    assert (result.exit_code, record["passed"], record["layers"]) == (0, True, 4)
    assert "4 layers" in result.stderr

    monkeypatch.setattr(attention, "rotate", lambda x, turns: x * 0)
    result = run(*arguments)
    assert result.exit_code == 1
    assert "FAIL" in result.stdout


def test_a_cached_bench_prefills_once_and_gives_no_time_to_the_first_token(tiny, monkeypatch):
    prefilled, prefill = [], TorchBackend.prefill

    def counting(self, chunks):
        prefilled.extend(token for chunk in chunks for token in chunk.tokens)
        return prefill(self, chunks)

    monkeypatch.setattr(TorchBackend, "prefill", counting)
    flags = ["--random-weights", "--context", 1000, "--tokens", 4, "--cached", "--json", "--backend", "torch"]
    row = json.loads(run("bench", tiny / "config.json", *flags).stdout)
    assert (row["ttft_ms"], row["decode_tokens_per_s"] > 0) == (None, True)
    assert 999 <= len(prefilled) < 2000
