"""What the host tells the kernel of the cost of drafts."""

import time
from itertools import pairwise

import torch

from monolane.jobs import Job
from monolane.kernel.drafts import DraftCosts
from monolane.kernel.plan import Plan
from monolane.kernel.target import Target
from monolane.sampling import Sampling
from tests.support.shapes import model_of

H200 = Target.nvidia(132, 227 << 10, (9, 0))


def job_of(context=1000, **options):
    return Job(tokens=[0] * context, prompt_tokens=context, pages=[], max_tokens=9, sampling=Sampling(), **options)


def plan_of(shape, *, mtp=True):
    return Plan.of(model_of(shape, "fp8", mtp=mtp), torch.bfloat16, H200)


def test_each_draft_costs_more_and_experts_make_drafts_dearer():
    dense, sparse = (
        DraftCosts(plan_of(shape), [job_of()], 7).relative() for shape in ("Qwen3.8-27B", "Qwen3.6-35B-A3B")
    )
    assert dense[0] == sparse[0] == 1
    assert all(fewer < more for costs in (dense, sparse) for fewer, more in pairwise(costs))
    assert all(cheap < dear for cheap, dear in zip(dense[1:], sparse[1:], strict=True))


def test_after_a_long_context_an_fp8_cache_makes_drafts_dearer_beside_a_plain_pass():
    models = (model_of("Qwen3.8-27B", "fp8", mtp=True, fp8_cache=fp8) for fp8 in (False, True))
    plain, fp8 = (DraftCosts(Plan.of(each, torch.bfloat16, H200), [job_of(131_072)], 3).relative() for each in models)
    assert fp8[3] > plain[3]


def test_probes_take_at_most_a_hundredth_of_the_time():
    drafts = DraftCosts(plan_of("Qwen3.6-35B-A3B"), [job_of()], 3).describe(3, None)
    assert 0.009 < (drafts.costs[1] - 1) / drafts.probe_interval <= 0.01


def test_a_draft_is_worth_less_under_a_grammar_and_nothing_without_a_drafter():
    jobs = [job_of(speculate=True), job_of(speculate=True, masked=True), job_of()]
    free, masked, unwanted = map(DraftCosts(plan_of("Qwen3.6-35B-A3B"), jobs[:1], 3).worth, jobs)
    assert free > masked > unwanted == 0
    assert DraftCosts(plan_of("Qwen3.6-35B-A3B", mtp=False), jobs[:1], 3).worth(jobs[0]) == 0


def test_a_launch_works_them_out_in_less_than_a_millisecond():
    plan, times_s = plan_of("Qwen3.8-27B"), []
    for _ in range(5):
        start_s = time.thread_time()
        DraftCosts(plan, [job_of()], 7).describe(7, None)
        times_s.append(time.thread_time() - start_s)
    assert min(times_s) < 0.001
