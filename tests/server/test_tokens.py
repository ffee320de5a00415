"""The tokenizer's routes, against transformers and with lm-evaluation-harness as their client."""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from monolane.server.tokens import MAX_TEXT_CHARS, MAX_TOKEN_IDS
from tests.support.serving import CHAT, body_for, error_of, running

TEXT = "def f(x):\n    return 'é🙂'<|im_end|>"


@pytest.fixture(scope="module")
def reference(scripted_folder):
    return AutoTokenizer.from_pretrained(scripted_folder)


def test_text_becomes_the_ids_of_transformers_and_comes_back(stage, reference):
    ids = reference.encode(TEXT)
    assert stage.client.ask("/tokenize", {"model": "any", "prompt": TEXT, "return_token_strs": True}).json == {
        "count": len(ids),
        "max_model_len": 8192,
        "tokens": ids,
        "token_strs": reference.convert_ids_to_tokens(ids),
    }
    assert stage.client.ask("/detokenize", {"tokens": ids}).json == {"prompt": TEXT}


def test_the_models_opening_token_is_added_unless_refused(stage, reference, monkeypatch):
    monkeypatch.setattr(stage.pipeline.tokenizer, "_opening_ids", [1])
    bare = stage.client.ask("/tokenize", {"prompt": "Hi", "add_special_tokens": False}).json["tokens"]
    assert bare == reference.encode("Hi")
    assert stage.client.ask("/tokenize", {"prompt": "Hi"}).json["tokens"] == [1, *bare]


def test_empty_text_and_text_beyond_the_context_are_tokenised(stage):
    assert stage.client.ask("/tokenize", {"prompt": ""}).json["tokens"] == []
    assert stage.client.ask("/detokenize", {"tokens": []}).json == {"prompt": ""}
    assert stage.client.ask("/tokenize", {"prompt": " word" * 20_000}).json["count"] == 20_000


def test_a_conversation_gives_the_ids_that_the_model_gets(stage):
    body = body_for(CHAT, tools=[{"type": "function", "function": {"name": "f"}}])
    reply = stage.client.ask("/tokenize", body).json
    assert stage.client.ask(CHAT, body).json["usage"]["prompt_tokens"] == reply["count"]
    assert [stage.client.ask("/detokenize", reply).json["prompt"]] == stage.prompts


def test_the_tokenizers_facts_are_those_of_transformers(stage, reference):
    info = stage.client.ask("/tokenizer_info").json
    assert (info["eos_token"], info["chat_template"]) == (reference.eos_token, reference.chat_template)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/tokenize", {}, "prompt: field required"),
        ("/tokenize", {"prompt": ["a"]}, "prompt"),
        ("/tokenize", body_for(CHAT, prompt="a"), "cannot go with"),
        ("/tokenize", {"prompt": " " * (MAX_TEXT_CHARS + 1)}, f"limit is {MAX_TEXT_CHARS}"),
        ("/detokenize", {"tokens": [0] * (MAX_TOKEN_IDS + 1)}, f"limit is {MAX_TOKEN_IDS}"),
        *(("/detokenize", {"tokens": bad}, "token ids from 0") for bad in ("a", [-1], [10**30], [True], [[1]], {})),
    ],
)
def test_bad_input_is_named(stage, route, body, cause):
    answer = stage.client.ask(route, body)
    assert answer.status == 400
    assert cause in error_of(route, answer)


QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a very small dog"]},
    {"question": "def add(a, b):\n    return", "choices": ["a + b", "é🙂"]},
]


@pytest.mark.slow
def test_lm_evaluation_harness_scores_and_generates_with_the_remote_tokenizer(
    stage, scripted_folder, reference, tmp_path
):
    """The weights are random, and the generated answers are scripted."""
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}}}
    shared |= {"test_split": "test", "doc_to_text": "question"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[0]}}",
            "generation_kwargs": {"until": ["."]},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))  # JSON is YAML
    stage.say("Paris. And more")
    offline = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "no_proxy": "*"}
    with running(stage.pipeline, api_key="k") as client:
        model = (
            f"model=any,base_url=http://127.0.0.1:{client.port}/v1/completions,tokenizer_backend=remote,auth_token=k"
        )
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args", model]
        command += ["--include_path", tmp_path, "--tasks", "choose,write", "--batch_size", "2"]
        command += ["--log_samples", "--output_path", tmp_path / "out"]
        environment = os.environ | offline | {"OPENAI_API_KEY": "k"}
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-3000:]

    def samples(task):
        [path] = tmp_path.glob(f"out/*/samples_{task}_*.jsonl")
        return [json.loads(line) for line in path.read_text().splitlines()]

    assert [(sample["filtered_resps"], sample["exact_match"]) for sample in samples("write")] == [
        (["Paris"], 1),
        (["Paris"], 0),
    ]
    weights = AutoModelForCausalLM.from_pretrained(scripted_folder, dtype=torch.float32)
    for sample, question in zip(samples("choose"), QUESTIONS, strict=True):
        known = len(reference.encode(question["question"]))
        for (score, _), choice in zip(sample["filtered_resps"], question["choices"], strict=True):
            ids = torch.tensor(reference.encode(f"{question['question']} {choice}"))
            logprobs = weights(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            assert float(score) == pytest.approx(logprobs[known - 1 :].sum().item(), abs=1e-3)
