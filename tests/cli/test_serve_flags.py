"""What the flags of `serve` come to, in our spellings and in vLLM's."""

import json
import pickle
import re
from pathlib import Path

import pytest

from monolane.backends import BackendOptions
from monolane.checkpoint.options import CheckpointOptions
from monolane.cli.serve import replicas_from
from monolane.cli.vllm_flags import REFUSED, TRANSLATED, UNNEEDED
from monolane.errors import MonolaneError
from monolane.replicas import ReplicaOptions
from monolane.sampling import SamplingParams, resolve
from monolane.server import ServerOptions

THEIRS = [usage.split()[0] for usage in (*TRANSLATED, *(each for rule in UNNEEDED + REFUSED for each in rule.usages))]


def test_every_released_flag_keeps_its_meaning(asked):
    seen = asked(
        "--host ::1 --port 9 --api-key -k.e=y --served-model-name x.y --no-prefix-cache --backend sim --dtype half "
        "--max-model-len 99 --kv-cache-gb 1.5 --quantization int4 --speculate off --tensor-parallel-size 2 a.b/c_d"
    )
    assert (seen.model, seen.prefix_cache, seen.replicas, seen.stderr) == ("a.b/c_d", False, None, "")
    assert seen.server == ServerOptions("::1", 9, "-k.e=y", served_model_names=["x.y"])
    sizes = {"max_model_len": 99, "kv_cache_gb": 1.5, "tensor_parallel_size": 2}
    assert seen.backend == BackendOptions(backend="sim", dtype="float16", quantization="int4", speculate="off", **sizes)


def test_a_bare_line_asks_for_the_defaults(asked):
    seen = asked("m")
    assert (seen.server, seen.backend, seen.source) == (ServerOptions(), BackendOptions(), CheckpointOptions())
    assert (seen.prefix_cache, seen.max_num_seqs) == (True, None)


@pytest.mark.parametrize(
    ("line", "model", "names"),
    [
        ("--served-model-name x m", "m", ("x",)),
        ("--served-model-name=x m", "m", ("x",)),
        ("--served-model-name x y m --port 1", "m", ("x", "y")),
        ("m --served_model_name x y", "m", ("x", "y")),
        ("--served-model-name x y --model m", "m", ("x", "y")),
        ("--served-model-name x --port 1 m", "m", ("x",)),
        ("--served-model-name x m --served-model-name y", "m", ("y",)),
        ("--api-key k m --served-model-name x y", "m", ("x", "y")),
        ("--allowed-origins http://a http://b --served-model-name x m", "m", ("x",)),
        ("--served-model-name x -- -m", "-m", ("x",)),
    ],
)
def test_the_model_is_told_from_the_served_names(asked, line, model, names):
    seen = asked(line)
    assert (seen.model, seen.server.served_model_names) == (model, names)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("-tp 4", {"tensor_parallel_size": 4}),
        ("-tp=4", {"tensor_parallel_size": 4}),
        ("-tp 2 --tensor_parallel_size=4", {"tensor_parallel_size": 4}),
        ("--max-model-len 128k", {"max_model_len": 128_000}),
        ("--max-model-len 128K", {"max_model_len": 131_072}),
        ("--max-model-len 32.3k", {"max_model_len": 32_300}),
        ("--max-model-len 1M", {"max_model_len": 1_048_576}),
        ("--max-model-len auto", {}),
        ("--max-model-len -1", {}),
        ("--gpu-memory-utilization .9", {"gpu_memory_utilization": 0.9}),
        ("--kv-cache-memory-bytes 2g", {"kv_cache_gb": 2}),
        ("-q fp8", {"quantization": "fp8"}),
        ("-q awq_marlin --kv-cache-dtype auto -pp 1 --no-enable-lora -O3", {}),
        (
            """--speculate off --speculative-config '{"method": "ngram", "prompt_lookup_max": 4}'""",
            {"speculate": "lookup"},
        ),
        ("--speculate off -sc.model ngram", {"speculate": "lookup"}),
        ("-sc.method mtp -sc.model m -sc.moe_backend triton", {"speculate": "mtp"}),
        ("-sc.method qwen3_next_mtp -sc.num_speculative_tokens 2", {"speculate": "mtp", "draft_tokens": 2}),
        ("-sc.method dflash -sc.model a/b -sc.num_speculative_tokens 15", {"draft_model": "a/b", "draft_tokens": 15}),
        ("-sc.model a/b -sc.quantization fp8", {"draft_model": "a/b", "draft_quantization": "fp8"}),
        ("--draft_model a/b --draft-quantization int4", {"draft_model": "a/b", "draft_quantization": "int4"}),
    ],
)
def test_vllms_spellings_reach_the_backend(asked, flags, options):
    assert asked(f"m {flags}").backend == BackendOptions(**options)


def test_dotted_keys_build_json_and_add_to_it(asked):
    seen = asked(
        """m --hf-overrides '{"a": {"b": 1}}' --hf_overrides.a.c_d=2.5 --hf-overrides.e+ 1,x --hf-overrides.f 2k """
        """--rope-scaling '{"factor": 4}' --rope-theta 1e6 --default-chat-template-kwargs.enable_thinking False"""
    )
    rope = {"rope_scaling": {"factor": 4}, "rope_theta": 1e6}
    assert seen.source.hf_overrides == {"a": {"b": 1, "c_d": 2.5}, "e": [1, "x"], "f": 2000} | rope
    assert seen.text.default_template_kwargs == {"enable_thinking": False}


def test_the_flags_of_the_model_and_of_operations_arrive(asked):
    seen = asked(
        "m --revision v2 --tokenizer t --download-dir d --chat-template '{{ x }}' --max-num-seqs 3 --root-path /llm "
        """--allowed-origins '["http://a", "http://b"]' http://c --shutdown-timeout 5 --log-format json """
        "--log-level warning --open-metrics --no-enable-prefix-caching --performance-mode throughput"
    )
    assert seen.backend.performance_mode == "throughput"
    assert seen.source == CheckpointOptions(revision="v2", tokenizer="t", download_dir="d")
    assert (seen.text.chat_template, seen.max_num_seqs, seen.prefix_cache) == ("{{ x }}", 3, False)
    operations = {"shutdown_timeout_s": 5, "log_format": "json", "log_level": "warning", "open_metrics": True}
    origins = ["http://a", "http://b", "http://c"]
    assert seen.server == ServerOptions(root_path="/llm", allowed_origins=origins, **operations)


def test_the_sampling_defaults_come_from_where_the_flags_say(asked, tmp_path):
    def defaults(flags):
        stored = {"temperature": 0.6, "top_k": 20}
        sampling = resolve(SamplingParams(), stored | asked(f"m {flags}").source.generation_overrides, 99)
        return sampling.temperature, sampling.top_k

    (tmp_path / "generation_config.json").write_text('{"temperature": 0.25, "pad_token_id": 0}')
    assert defaults("--generation-config auto") == (0.6, 20)
    assert defaults("--override-generation-config.top_k 5 --generation-config vllm") == (1, 5)
    assert defaults(f"--generation-config {tmp_path}") == (0.25, 0)


def test_a_key_in_vllms_variable_still_guards_the_server(asked, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    seen = asked("m")
    assert (seen.server.api_key, "VLLM_API_KEY" in seen.stderr, "theirs" in seen.stderr) == ("theirs", True, False)
    monkeypatch.setenv("MONOLANE_API_KEY", "ours")
    seen = asked("m")
    assert (seen.server.api_key, seen.stderr) == ("ours", "")


def test_an_empty_variable_of_vllms_asks_for_no_key(asked, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert asked("m").server.api_key is None


def test_unneeded_flags_get_a_line_for_each_reason_in_the_logs_format(asked):
    seen = asked("--tool-call-parser hermes --trust-remote-code m --enable-auto-tool-choice --log-format json")
    first, second = (json.loads(line)["message"] for line in seen.stderr.splitlines())
    assert first.startswith("Ignoring --tool-call-parser, --enable-auto-tool-choice: tool calls")
    assert (seen.model, second) == ("m", "Ignoring --trust-remote-code: a checkpoint's own code is never run")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--enable-lora --lora-modules a=b c=d", "--enable-lora, --lora-modules: LoRA adapters are not supported"),
        ("--calculate-kv-scales -pp 2", "checkpoint's scales.*--pipeline-parallel-size"),
        ("""-sc '{"method": "eagle3", "model": "a/b"}'""", "with eagle3: the methods here are mtp, dflash"),
        ("-sc.method mtp -sc.model a/b", "the model's own checkpoint, and not from a/b"),
        ("-sc.method dflash", "must name the drafter"),
        ("-sc.model a/b -sc.revision v2", "revision: download that drafter"),
        ("--speculate off --draft-model a/b", "would leave the draft_model unused"),
        ("--ssl-certfile c", "plain HTTP"),
        ("--api-key secret1 secret2", "2 API keys"),
        ("--api-key ''", "the API key is empty"),
        ("--hf-token secret", "HF_TOKEN"),
        ("--revision a --tokenizer-revision b", "comes from --revision"),
        ("--model other", "named twice"),
        ("--hf-overrides {", "--hf-overrides is not valid JSON"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "both a value and keys"),
        ("--allowed-origins [", "not valid JSON"),
        ("--rope-theta high", "takes a number"),
        ("--chat-template absent.jinja", "cannot read absent.jinja"),
        ("--gpu-memory-utilization 90", "at most 1"),
        ("--enforce-eager=maybe", "is a switch"),
        ("-dp 0", "at least 1"),
    ],
)
def test_what_cannot_be_done_is_refused_in_one_line(asked, flags, cause):
    seen = asked(f"m {flags}")
    assert (seen.status, hasattr(seen, "model"), "secret" in seen.stderr) == (1, False, False)
    assert re.fullmatch(f"error: .*{cause}.*\n", seen.stderr)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("m --max-model-length 9", "--max-model-len"),
        ("m --max-model-len 9x", "128k"),
        ("m --port", "--port"),
        ("m --api-key --port 1", "--api-key"),
        ("m --tool-call-parser --enable-auto-tool-choice", "--tool-call-parser"),
        ("--served-model-name x", "MODEL"),
        ("m other", "other"),
    ],
)
def test_a_misused_flag_is_a_usage_error(asked, line, named):
    seen = asked(line)
    assert (seen.status, named in seen.stderr) == (2, True)


def test_help_leaves_out_vllms_flags_and_the_docs_list_each_once(asked):
    shown = set(re.findall(r"--[\w-]+", asked("m --enable-lora -h").stdout))
    documented = set(re.findall(r"--[\w-]+", (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()))
    assert shown & set(THEIRS) == {"--config"}
    assert set(THEIRS) <= documented
    assert len(set(THEIRS)) == len(THEIRS)


def test_replicas_get_a_loader_that_works_from_any_folder(asked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("chat.jinja").write_text("{{ x }}")
    seen = asked("model -dp 3 -tp 2 --chat-template chat.jinja --download-dir d --tokenizer some/name")
    assert (seen.replicas, seen.server.served_model_names) == (ReplicaOptions(count=3, gpus=2), ("model",))
    assert (seen.model, seen.text.chat_template) == (str(tmp_path / "model"), "{{ x }}")
    assert seen.source == CheckpointOptions(download_dir=str(tmp_path / "d"), tokenizer="some/name")
    assert pickle.loads(pickle.dumps(seen.open_pipeline)).args == seen.open_pipeline.args
    assert asked("m -dp 2 --draft-model model").backend.draft_model == str(tmp_path / "model")
    assert asked("m --ray-address auto").replicas == ReplicaOptions(ray_address="auto")
    assert asked("m -dp 1").replicas is None


def test_serves_own_config_takes_the_keys_of_a_config_file(asked):
    seen = asked("m -dp 2 --served-model-name a b --hf-overrides.x 1 --no-prefix-cache")
    settings = {"model": "m", "data_parallel_size": 2, "served-model-name": ["a", "b"], "hf-overrides": {"x": 1}}
    loader, *options = replicas_from(settings | {"enable-prefix-caching": False})
    assert (loader.args, loader.keywords) == (seen.open_pipeline.args, seen.open_pipeline.keywords)
    assert options == [seen.server, seen.replicas]
    for bad, cause in (({}, "MODEL"), ({"model": "m", "port": "x"}, "--port"), ({"prot": 1}, "is it port")):
        with pytest.raises(MonolaneError, match=cause):
            replicas_from(bad)
