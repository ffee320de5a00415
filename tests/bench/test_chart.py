import pytest

from benchmarks import chart


def test_each_engine_has_its_own_bar_and_a_missing_cell_says_so():
    about = {"device": "NVIDIA H200", "cell": "decode:128"}
    rows = [
        about | {"model": "Qwen/A", "engine": "monolane", "tokens_per_s": 800},
        about | {"model": "Qwen/A", "engine": "vllm", "vllm": "0.26.0", "tokens_per_s": 200},
        about | {"model": "B.json", "engine": "vllm", "cell": "agent:32768", "turn_ms": 2500},
    ]
    turn, decoding, *_ = chart.draw(rows).axes
    bars = {each.get_label(): [bar.get_width() for bar in each] for each in decoding.containers}
    assert bars == {"Monolane": [800], "vLLM 0.26.0": [200]}
    assert [text.get_text().strip() for text in turn.texts] == ["2,500", "not measured"]
    assert [label.get_text() for label in turn.get_yticklabels()] == ["A", "B"]


def run(device="NVIDIA H200", **engines):
    return [
        {"device": device, "model": "A", "cell": cell, "engine": engine, key: figure}
        for cell, key in (("decode:128", "tokens_per_s"), ("cold:8192", "ttft_ms"))
        for engine, figure in engines.items()
    ]


def test_of_several_runs_each_cell_comes_from_the_one_with_both_engines_where_vllm_did_best():
    rows = chart.best_for_vllm([run(monolane=800, vllm=200), run(vllm=300), run(monolane=700, vllm=250)])
    assert [row["tokens_per_s"] for row in rows if "tokens_per_s" in row] == [700, 250]
    assert [row["ttft_ms"] for row in rows if "ttft_ms" in row] == [800, 200]


def test_runs_on_different_cards_are_refused():
    with pytest.raises(SystemExit, match="NVIDIA H100 and NVIDIA H200"):
        chart.best_for_vllm([run(vllm=1), run("NVIDIA H100", vllm=1)])
