"""`serve --config`, with files as people and their editors write them."""

import json
import re

import pytest

CLEAN = """\
model: some/modèle
served-model-name: [a, b]
max-model-len: 32k
enable-prefix-caching: false
hf-overrides:
  rope_theta: 1e6
  rope_scaling: {factor: 4.0}
"""
AS_FLAGS = """some/modèle --served-model-name a b --max-model-len 32000 --no-prefix-cache
--hf-overrides '{"rope_theta": 1000000.0, "rope_scaling": {"factor": 4.0}}'"""
AS_JSON = {
    "model": "some/modèle",
    "served_model_name": ["a", "b"],
    "max_model_len": 32000,
    "no-enable-prefix-caching": True,
    "hf_overrides": '{"rope_theta": 1e6, "rope_scaling": {"factor": 4.0}}',
}


@pytest.fixture
def configured(asked, tmp_path):
    def configured(content, flags=""):
        (tmp_path / "config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return asked(f"{flags} --config {tmp_path / 'config.yaml'}")

    return configured


def meaning(seen):
    return seen.model, seen.server, seen.backend, seen.source, seen.prefix_cache


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# Ours\n---\n{CLEAN}revision:\n---\n",
        re.sub(r"(?m)^(?=\w)", "--", CLEAN),
        CLEAN.replace("false", "'No'  # for a benchmark").replace("[a, b]", "\n- a\n- b"),
        CLEAN.replace("max-model-len: 32k", "<<: {max-model-len: 32k}"),
        json.dumps(AS_JSON, indent=2),
    ],
)
def test_a_file_means_what_its_flags_do_however_it_was_saved(asked, configured, content):
    assert meaning(configured(content)) == meaning(asked(AS_FLAGS))


def test_values_are_not_reread_as_yamls_numbers_and_truth_values(configured):
    seen = configured("api-key: 0123\nserved-model-name: 3.10\nspeculate: off\nrevision: 12e3\nport: 08000", "m")
    assert (seen.server.api_key, seen.server.served_model_names, seen.server.port) == ("0123", ("3.10",), 8000)
    assert (seen.backend.speculate, seen.source.revision) == ("off", "12e3")


def test_the_command_line_wins_over_the_file(configured):
    flags = "other --max_model_len 9 --enable-prefix-caching --kv-cache-dtype auto --hf-overrides.rope_theta 5"
    seen = configured(f"{CLEAN}kv-cache-dtype: fp8\nno-prefix-cache: true", flags)
    assert (seen.model, seen.backend.max_model_len, seen.prefix_cache) == ("other", 9, True)
    assert seen.source.hf_overrides == {"rope_theta": 5, "rope_scaling": {"factor": 4.0}}


def test_a_file_of_comments_sets_nothing(asked, configured):
    assert meaning(configured("# port: 1\n", "m")) == meaning(asked("m"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("max-model-length: 9", "unknown key 'max-model-length': is it max-model-len"),
        ("config: other.yaml", "unknown key 'config'"),
        ("port: 1\nhost: h\nport: 2", "sets port twice, at lines 1 and 3"),
        ("port: 1\nhf-overrides:\n\ta: 1", "not valid YAML at line 3"),
        ("port:\xa01\nhost: h", "no-break spaces"),
        ("port:1", "must be one YAML mapping"),
        ("port: 1\n---\nport: 2", "must be one YAML mapping"),
        ("port: [1, 2]", "takes one value"),
        ("open-metrics: maybe", "true or false"),
        ("api-key:", "API key in .* is empty"),
        ("enable-lora: true", "LoRA"),
        ("model: é".encode("cp1252"), "UTF-8"),
        ("hf-overrides: {a: !!python/name:os.system ''}", "not valid YAML"),
        ("hf-overrides: &a {a: *a}", "Circular"),
        pytest.param("#" * (2 << 20), "limit of 1 MiB", id="huge"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(configured, content, cause):
    seen = configured(content, "m")
    assert seen.status == 1
    assert re.fullmatch(f"error: .*{cause}.*\n", seen.stderr)
