import json
import sys
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from monolane.bench.shapes import SHAPES
from monolane.cli import app
from monolane.kernel.cards import CARDS


def run(*arguments):
    return CliRunner().invoke(app, ["estimate", *map(str, arguments)], catch_exceptions=False)


def rows(*arguments):
    return [json.loads(line) for line in run(*arguments, "--json").stdout.splitlines()]


def test_kogs_arithmetic_holds_where_their_bytes_are_right():
    (imagined,) = rows("--params", "2e9", "--bits", 16, "--gpus", 8, "--mbu", 0.8)
    assert imagined["expected_tokens_per_s"] == pytest.approx(7700, rel=0.01)
    assert (imagined["weight_bytes_per_token"], imagined["ceiling_tokens_per_s"]) == (4e9, 9600)
    assert imagined["job_s"] == pytest.approx(50_000 / 7680)
    names = ("gpt-oss-120b", "Kimi-K2.6", "Qwen3-Coder-Next-FP8", "DeepSeek-V4-Flash")
    speeds = [row["expected_tokens_per_s"] for row in rows(*names, "--gpu", "H200", "--gpus", 8, "--mbu", 0.288)]
    # Kog gives the last two 3,650 and 1,160. Coder-Next moves 0.26 GB of state and scales beside its files' 3.93.
    assert speeds == pytest.approx([2200, 330, 11_059 / 4.19, 985], rel=0.02)


def test_an_fp8_cache_saves_a_byte_for_each_value_of_the_context():
    (plain,), (fp8,) = (rows("Llama-3.2-1B", "--context", 8192, "--kv-cache-dtype", kind) for kind in ("auto", "fp8"))
    values = 8192 * 16 * 2 * 8 * 64
    assert [plain[key] - fp8[key] for key in ("bytes_per_token", "memory_bytes")] == [values, values]


def test_a_model_that_is_not_yet_built_runs_like_a_real_one_of_its_size():
    real, imagined = rows("Llama-3.1-8B", "--params", 7.5e9, "--bits", 4.25, "--quantization", "int4")
    assert imagined["expected_tokens_per_s"] == pytest.approx(real["expected_tokens_per_s"], rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["Dense-2B"], None),
        (["Dense-2B", "--gpu", "h100"], "fitted to the H200 alone"),
        (["Dense-2B", "--gpu", "rubin"], "only announced"),
        (["Dense-2B", "--bandwidth", 4.8], "fitted to the H200 alone"),
        (["Dense-2B", "--gpus", 2], "all-reduce is an assumption"),
        (["Kimi-K2.6"], "without its kind of attention"),
        (["--params", 1e9], "taken as dense"),
    ],
)
def test_whatever_was_never_measured_is_marked(arguments, reason):
    (row,), text = rows(*arguments), run(*arguments).stdout
    assert row["projection"] == ("projection" in text) == (reason is not None)
    assert reason in text and reason in " ".join(row["notes"]) if reason else row["notes"] == []
    assert f" {row['expected_tokens_per_s']:,.0f} " in text


def test_any_other_card_is_a_bandwidth_and_a_memory():
    unknown, small, large = (
        rows("Llama-3.1-8B", "--bandwidth", 1, *memory)[0] for memory in ([], ["--memory-gb", 16], ["--memory-gb", 24])
    )
    assert unknown["ceiling_tokens_per_s"] == pytest.approx(1e12 / 15_009_857_536)
    assert [row["fits"] for row in (unknown, small, large)] == [None, False, True]
    assert large["max_context"] == pytest.approx((24e9 - 2e9 - 2 * 8_030_261_248) / 131_072, abs=32)


def test_a_model_that_cannot_run_so_does_not_hide_the_others():
    odd, short, fine = rows("Qwen2.5-Coder-1.5B", "Dense-2B", "Llama-3.2-1B", "--gpus", 8, "--context", 8192)
    assert [row["fits"] for row in (odd, short, fine)] == [False, False, True]
    assert odd["expected_tokens_per_s"] is None
    assert "12 attention heads" in odd["notes"][-1]
    assert "4,096 tokens" in short["notes"][-1]


def test_help_names_every_card():
    text = run("--help").stdout
    assert all(name in text for name in CARDS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a MODEL"),
        (["Dense-3B"], "nor one of these shapes"),
        ([""], "nor one of these shapes"),
        (["missing.json"], "does not exist"),
        (["Dense-2B", "--gpu", "a100"], "--bandwidth describes any other"),
        (["Dense-2B", "--gpus", 3], "--gpus must be"),
        (["Dense-2B", "--bandwidth", 4800], "TB/s"),
        (["Dense-2B", "--memory-gb", 0], "--memory-gb must be"),
        (["Dense-2B", "--mbu", 80], "--mbu must be"),
        (["Dense-2B", "--mbu", "nan"], "--mbu must be"),
        (["Dense-2B", "--context", -1], "--context must be"),
        (["Dense-2B", "--bits", 4], "--bits needs --params"),
        (["Dense-2B", "--quantization", "int3"], "quantization must be"),
        (["Dense-2B", "--plot", "speeds.txt"], "must end in"),
        (["gpt-oss-20b", "--quantization", "fp8"], "gpt-oss-20b is already quantised"),
        (["Kimi-K2.6", "--quantization", "fp8"], "Kimi-K2.6 is already quantised"),
        (["--params", 2], "such as 2e9"),
        (["--params", 2e9, "--quantization", "fp8"], "there is --bits"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message):
    result = run(*arguments)
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("DeepSeek-V4-Flash", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("DeepSeek-V4-Flash", {"head_dim": "512"}, "head_dim"),
        ("DeepSeek-V4-Flash", {"num_experts_per_tok": 257}, "num_experts_per_tok"),
        ("Kimi-K2.6", {"kv_lora_rank": 500}, "kv_lora_rank"),
        ("Dense-2B", {"model_type": ["llama"]}, "model_type"),
        ("Dense-2B", {"hidden_size": 3040, "intermediate_size": 5}, "intermediate_size"),
        ("Dense-2B", {"quantization_config": {"quant_method": "fp8", "ignored_layers": "lm_head"}}, "list of names"),
        ("Dense-2B", {"quantization_config": {"quant_method": "fp8", "ignored_layers": ["re:("]}}, "no valid pattern"),
    ],
)
def test_a_bad_config_is_named_with_its_fault(tmp_path, name, change, message):
    config = SHAPES[name]
    (tmp_path / "bad.json").write_text(json.dumps(config | change))
    result = run(tmp_path / "bad.json")
    assert result.exit_code == 1
    assert "bad.json" in result.stderr
    assert message in result.stderr


def test_the_plot_has_every_model_and_card_and_the_printed_speed(tmp_path):
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}):  # text stays text
        row, _ = rows("Dense-2B", "--params", 1e9, "--bandwidth", 1, "--plot", tmp_path / "speeds.svg")
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "speeds.svg").getroot().itertext()}
    assert {"Dense-2B", "1B at 16 bits*", f"{row['expected_tokens_per_s']:.0f}"} <= texts
    assert {"other card*, 1 TB/s", "H200, 4.8 TB/s", "Rubin*, 22 TB/s (announced)"} <= texts


def test_a_plot_without_matplotlib_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = run("Dense-2B", "--plot", tmp_path / "speeds.png")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "monolane[plot]" in result.stderr
