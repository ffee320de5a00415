"""DeepSeek-V4 through `Network`, against transformers."""

import json
import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from monolane import LLM, SamplingParams
from monolane.backends import BackendOptions, refuse_before_download
from monolane.blocks import CompressedAttention, Experts, entry_lists, indexer
from monolane.check import deepseek_v4, reference
from monolane.check.compare import Reference
from monolane.checkpoint.folder import Checkpoint
from monolane.checkpoint.hub import Snapshot
from monolane.cli import app
from monolane.errors import MonolaneError
from monolane.fused.products import Gate
from monolane.jobs import Chunk
from monolane.models import describe
from monolane.models.drafters import with_mtp
from monolane.peers import ALONE
from tests.backends.thread_peers import on_each, open_rank
from tests.backends.torch_rig import edit_config, load
from tests.support.checkpoints import reference_logits
from tests.support.deepseek_v4 import MTP, convert_to_nvfp4, write_deepseek_v4
from tests.support.families import write_family
from tests.support.quantized import PLAIN
from tests.support.scripted import dictate

CPU = torch.device("cpu")
TOKENS = random.Random(0).choices(range(320), k=300)
FILE = "model.safetensors"
CUTS = (3, 70, 71, 131, 300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_deepseek_v4(tmp_path_factory.mktemp("v4"), o_groups=8)


def logits_in_chunks(backend):
    network, pages = backend.network, backend.info.capacity.lone_pages(len(TOKENS))
    for pool in network.pools.values():
        pool.fill_(torch.nan)
    pieces = [network.advance(TOKENS[a:b], a, pages) for a, b in pairwise((0, *CUTS))]
    return network.logits(torch.cat(pieces)).cpu()


def assert_matches(logits, folder):
    torch.testing.assert_close(logits, reference_logits(folder, TOKENS, torch.float32), atol=5e-4, rtol=0)


def test_the_published_formats_and_the_checks_oracle_give_the_logits_of_transformers(tmp_path, monkeypatch):
    folder = write_deepseek_v4(tmp_path, packed=True, hidden_size=256, compress_rate_hca=128)
    monkeypatch.setattr(entry_lists, "_GATHERED_VALUES", 20_000)
    monkeypatch.setattr(deepseek_v4, "_PIECE_QUERIES", 50)
    assert_matches(logits_in_chunks(load(folder)), folder / PLAIN)
    oracle = reference.reference_logits(Checkpoint.open(folder), [*TOKENS, 0], len(TOKENS), torch.float32, CPU)
    assert_matches(oracle, folder / PLAIN)


@pytest.mark.slow
def test_nvidias_build_has_nvfp4_experts_and_the_rest_as_deepseek_published_it(tmp_path):
    folder = convert_to_nvfp4(write_deepseek_v4(tmp_path, packed=True, **MTP))
    assert_matches(logits_in_chunks(load(folder)), folder / PLAIN)
    for checkpoint in (Checkpoint.open(folder), Checkpoint.open(folder, random_weights=True)):
        stages = with_mtp(describe(checkpoint), checkpoint).all_stages
        experts = [stage.formats for stage in stages if isinstance(stage.block, Experts)]
        assert [formats["down"].kind for formats in experts] == ["nvfp4"] * 3 + ["mxfp4"]
        assert {formats["shared_down"].kind for formats in experts} == {stages[2].formats["out"].kind} == {"fp8"}


def test_ranks_give_the_same_logits_whether_they_share_a_process_or_not(folder, tmp_path):
    assert_matches(logits_in_chunks(open_rank(folder, ALONE, ranks=8)), folder)
    assert_matches(on_each(2, lambda peers: logits_in_chunks(open_rank(folder, peers)))[1], folder)
    with pytest.raises(MonolaneError, match="does not divide the model's 2 groups of attention heads"):
        open_rank(write_deepseek_v4(tmp_path), ALONE, ranks=4)


def test_sequences_that_share_a_batch_see_only_their_own_entries(folder):
    backend = load(folder)
    backend.network.batched_chunks = 3
    tables = backend.info.capacity.lone_pages(3 * 256)
    pages = [[table[index * len(table) // 3 :] for table in tables] for index in range(3)]
    texts = (TOKENS[:200], TOKENS[200:202], TOKENS[210:240])
    backend.network.prefill_chunks(
        [Chunk(text[: len(text) // 2], 0, own) for text, own in zip(texts, pages, strict=True)]
    )
    ends = [Chunk(text[len(text) // 2 :], len(text) // 2, own) for text, own in zip(texts, pages, strict=True)]
    expected = torch.stack([reference_logits(folder, text, torch.float32)[-1] for text in texts])
    torch.testing.assert_close(backend.network.last_logits(ends).cpu(), expected, atol=5e-4, rtol=0)


def judged(folder, dtype="bfloat16", spoil=lambda _: None):
    backend = load(folder, dtype)
    network = backend.network
    spoil(network)
    with network.recording_routes() as routes:
        logits = logits_in_chunks(backend)[-101:-1]
    return Reference.compute(Checkpoint.open(folder), TOKENS, 100, torch.bfloat16, CPU, routes).compare(logits)


def changed(kind, change):
    def spoil(network):
        stages = network.model.stages
        stages = (replace(each, block=change(each.block)) if isinstance(each.block, kind) else each for each in stages)
        network.model = replace(network.model, stages=tuple(stages))

    return spoil


def one_rope_for_all_layers(network):
    first, second = network.rope_tables.values()
    second.copy_(first)


def test_in_16_bits_near_ties_are_counted_and_pass(folder):
    result = judged(folder)
    assert result.passed, result
    assert result.near_ties > 0


@pytest.mark.parametrize(
    "spoil",
    [
        changed(Experts, lambda block: replace(block, gate=Gate())),
        one_rope_for_all_layers,
        changed(CompressedAttention, lambda block: replace(block, eps=0.1)),
    ],
    ids=["no clamp", "one RoPE", "a wrong epsilon"],
)
def test_a_planted_fault_fails(folder, spoil):
    assert judged(folder, spoil=spoil).ratio > 3


def test_unrotated_compressed_entries_fail(folder, monkeypatch):
    monkeypatch.setattr("monolane.blocks.compressor.rotate_tail", lambda entries, _: entries)
    assert judged(folder).ratio > 3


def test_a_wrong_entry_fails_though_the_arithmetic_is_exact(folder, monkeypatch):
    """One token takes its worst entries."""
    best = indexer.Indexer._best

    def with_one_wrong(self, keys, queries, factors, counts):
        return best(self, keys, queries, factors * (1 - 2 * (counts[:, None] == 60)), counts)

    monkeypatch.setattr(indexer.Indexer, "_best", with_one_wrong)
    result = judged(folder, "float32")
    assert (result.ratio < 0.01, result.misrouted) == (True, 4)


def test_an_answer_from_the_prefix_cache_is_the_cold_one(tmp_path):
    """The second prompt goes on from the first one's answer, and the third leaves it between two resume points."""
    folder = write_deepseek_v4(tmp_path, compress_rate_hca=128, sliding_window=128)
    greedy = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
    with LLM(folder, backend="torch", dtype="float32") as llm:
        first = llm.generate(TOKENS[:252], greedy)
        prompts = [[*TOKENS[:252], *first.token_ids, *TOKENS[:40]], TOKENS[:200] + TOKENS[:9]]
        outputs = [llm.generate(prompt, greedy) for prompt in prompts]
    assert [output.stats.cached_tokens for output in outputs] == [256, 128]
    for prompt, output in zip(prompts, outputs, strict=True):
        cold = (
            reference_logits(folder, [*prompt, *output.token_ids[:-1]], torch.float32)[-8:]
            .log_softmax(dim=1)
            .max(dim=1)
        )
        assert list(output.token_ids) == cold.indices.tolist()
        found = [each[token] for each, token in zip(output.logprobs, output.token_ids, strict=True)]
        assert found == pytest.approx(cold.values.tolist(), abs=5e-4)


def test_either_releases_draft_layers_are_passed_over(tmp_path):
    folder = write_deepseek_v4(tmp_path, compress_ratios=[0, 4, 128, 0, 0, 0], dspark_block_size=5)
    tensors = {name: each.clone() for name, each in load_file(folder / FILE).items()}
    drafts = {
        name.replace("layers.0.", "mtp.2."): each.clone() for name, each in tensors.items() if "layers.0." in name
    }
    save_file(tensors | drafts, folder / FILE)
    assert len(describe(Checkpoint.open(folder)).stages) == 3 + 4 * 3


def test_a_folder_with_transformers_names_is_refused(tmp_path):
    tensors = {f"model.{name}": each.clone() for name, each in load_file(write_deepseek_v4(tmp_path) / FILE).items()}
    save_file(tensors, tmp_path / FILE)
    with pytest.raises(MonolaneError, match="these tensors have transformers' names"):
        describe(Checkpoint.open(tmp_path))


def test_on_the_hub_they_are_refused_before_the_download(tmp_path):
    (write_deepseek_v4(tmp_path) / FILE).unlink()
    index = {"weight_map": {"model.layers.0.attn.wq_a.weight": "model-1.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    checkpoint = replace(Checkpoint.open(tmp_path), _snapshot=Snapshot("some/name", tmp_path))
    with pytest.raises(MonolaneError, match="these tensors have transformers' names"):
        refuse_before_download(checkpoint, BackendOptions(backend="torch"))


@pytest.mark.slow
def test_the_command_checks_it(folder):
    result = CliRunner().invoke(app, ["check", str(folder), "--backend", "torch", "--context", "200", "--json"])
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout.splitlines()[-1])["passed"]


def test_the_indexers_queries_count_as_read_only_where_there_is_a_choice(folder):
    model = describe(Checkpoint.open(folder))
    weights = [
        model.bytes_per_token(torch.bfloat16, at) - model.memory_bytes_moved(torch.bfloat16, at) for at in (34, 35)
    ]
    assert weights[1] - weights[0] == load_file(folder / FILE)["layers.1.attn.indexer.wq_b.weight"].nbytes


@pytest.mark.slow
def test_it_calls_a_tool_in_its_own_format(tmp_path, smollm2):
    """The answer is dictated, since the weights are random."""
    write_deepseek_v4(tmp_path, vocab_size=write_family(tmp_path, smollm2, "deepseek_v4"), num_hidden_layers=2)
    path = '<｜DSML｜parameter name="path" string="true">a.py</｜DSML｜parameter>'
    call = f'<｜DSML｜invoke name="read">\n{path}\n</｜DSML｜invoke>'
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": parameters}}]
    with LLM(tmp_path, backend="torch", dtype="float32") as llm:
        dictate(llm._pipeline, lambda _: f"Look.</think>\n\n<｜DSML｜tool_calls>\n{call}\n</｜DSML｜tool_calls>")
        out = llm.chat([{"role": "user", "content": "Open a.py"}], SamplingParams(max_tokens=100), tools=tools)
    assert [(call.name, json.loads(call.arguments)) for call in out.tool_calls] == [("read", {"path": "a.py"})]
    assert out.reasoning == "Look."


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hc_mult": 2}, "hc_mult=2 is not supported"),
        ({"num_key_value_heads": 2}, "num_key_value_heads=2 is not supported"),
        ({"head_dim": 1024}, "head_dim in the config must be at most 512"),
        ({"o_groups": 3}, r"num_attention_heads \(8\) is not a multiple of o_groups"),
        ({"compress_rate_hca": 24}, "a power of two from 2 to 256, not 24"),
        ({"compress_ratios": [0, 4]}, "layer_types"),
        ({"index_head_dim": 48}, "index_head_dim must be one of"),
        ({"index_n_heads": 6}, "index_n_heads in the config must be a positive multiple of 4"),
        ({"qk_rope_head_dim": 6}, "qk_rope_head_dim must be a multiple of 4"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "attention_factor": 1.2}}, "attention_factor of 1.2"),
        ({"compress_ratios": [0, 128, 128]}, r"layers\.1\.attn\.compressor"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(tmp_path, settings, message):
    edit_config(write_deepseek_v4(tmp_path), **settings)
    with pytest.raises(MonolaneError, match=message):
        describe(Checkpoint.open(tmp_path))
