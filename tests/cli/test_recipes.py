"""Command lines from vLLM's recipes (github.com/vllm-project/recipes), each without its first two words.

Under each model's name, an offline Hub cache holds a tiny one of its family, with random weights.
"""

import json
import shlex
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
import torch
from huggingface_hub import constants
from typer.testing import CliRunner

from monolane.cli import app
from tests.ranks.rig import soon
from tests.support.checkpoints import write_checkpoint
from tests.support.scripted import HARMONY, HERMES, XML_THINKING, write_tokenizer

COMMIT = "a" * 40
YARN = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "yarn", "rope_theta": 10000000} | {
    "partial_rotary_factor": 0.25,
    "factor": 4.0,
    "original_max_position_embeddings": 262144,
}
HOPPER_YAML = "no-enable-prefix-caching: true\nmax-cudagraph-capture-size: 2048\nmax-num-batched-tokens: 8192\n"

# The family, the line, and the context that the server must then have, if the line sets one.
RECIPES = [
    ("llama", "meta-llama/Llama-3.1-8B-Instruct --tensor-parallel-size 1 --disable-log-requests", None),
    (
        "llama",
        "meta-llama/Llama-3.1-8B-Instruct --tensor-parallel-size 1 --max-model-len 2048 --host 0.0.0.0 --port 8000",
        2048,
    ),
    ("qwen3", "Qwen/Qwen3-8B --max-num-batched-tokens 16384 --gpu-memory-utilization 0.8", None),
    ("qwen3", "Qwen/Qwen3Guard-Gen-0.6B --host 0.0.0.0 --max-model-len 32768", 32768),
    ("qwen3_moe", "Qwen/Qwen3-30B-A3B --max-num-batched-tokens 16384 --gpu-memory-utilization 0.8", None),
    ("qwen3_5", "Qwen/Qwen3.5-9B --max-model-len 262144 --reasoning-parser qwen3", 262144),
    ("qwen3_5", "Qwen/Qwen3.6-27B-FP8 --language-model-only --reasoning-parser qwen3 --enable-prefix-caching", None),
    (
        "qwen3_5",
        """Qwen/Qwen3.8-27B --max-model-len 1010000
        --hf-overrides '{"text_config": {"max_position_embeddings": 1010000}}'""",
        1010000,
    ),
    (
        "qwen3_5_moe",
        "Qwen/Qwen3.6-35B-A3B-FP8 --max-model-len 262144 --reasoning-parser qwen3 --trust-remote-code",
        262144,
    ),
    ("gpt_oss", "openai/gpt-oss-20b --tool-call-parser openai --enable-auto-tool-choice", None),
    ("gpt_oss", "openai/gpt-oss-120b --config GPT-OSS_Hopper.yaml --tensor-parallel-size 1", None),
    (
        "gpt_oss",
        """openai/gpt-oss-20b --attention-backend ROCM_AITER_UNIFIED_ATTN -cc.pass_config.fuse_rope_kvcache=True
        -cc.use_inductor_graph_partition=True --gpu-memory-utilization 0.95 --block-size 64""",
        None,
    ),
    pytest.param(
        "qwen3_5",
        f"""Qwen/Qwen3.6-27B-FP8 --tensor-parallel-size 2 --max-model-len 1010000 --reasoning-parser qwen3
        --hf-overrides '{json.dumps({"text_config": {"rope_parameters": YARN}})}'""",
        1010000,
        marks=pytest.mark.skipif(torch.cuda.device_count() == 1, reason="it needs two GPUs, or none"),
    ),
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, smollm2):
    root = tmp_path_factory.mktemp("families")

    def of(family):
        if not (folder := root / family).exists():
            folder.mkdir()
            template = HARMONY if family == "gpt_oss" else XML_THINKING if "3_5" in family else HERMES
            context = {} if family == "gpt_oss" else {"max_position_embeddings": 262144 if "3_5" in family else 32768}
            write_checkpoint(folder, family, vocab_size=write_tokenizer(folder, smollm2, template), **context)
        return folder

    return of


@pytest.mark.slow
@pytest.mark.parametrize(("family", "line", "context"), RECIPES, ids=lambda value: str(value).split()[0])
def test_a_recipes_line_starts_a_server_that_answers(tiny, tmp_path, monkeypatch, caplog, family, line, context):
    words = shlex.split(line)
    repo = tmp_path / f"models--{words[0].replace('/', '--')}"
    for folder in ("refs", "snapshots"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs" / "main").write_text(COMMIT)
    (repo / "snapshots" / COMMIT).symlink_to(tiny(family))
    (tmp_path / "GPT-OSS_Hopper.yaml").write_text(f"{HOPPER_YAML}stream-interval: 20\n")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    ended = threading.Event()

    def announcement():
        return next((each for each in caplog.messages if each.startswith("Serving ")), None)

    def chat():
        soon(lambda: announcement() or ended.is_set(), 300)
        if not announcement():
            return None
        try:
            with closing(HTTPConnection(announcement().rpartition("http://")[2], timeout=120)) as client:
                body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "ignore_eos": True}
                client.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
                return json.load(client.getresponse())
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    with ThreadPoolExecutor(1) as thread:
        chatting = thread.submit(chat)
        result = CliRunner().invoke(app, ["serve", *words, "--host", "127.0.0.1", "--port", "0"])
        ended.set()
    assert result.exit_code == 0, result.stderr
    assert (chatting.result()["model"], chatting.result()["usage"]["completion_tokens"]) == (words[0], 2)
    assert context is None or f"; {context} tokens of context" in announcement()
