"""The generated entry point: constants and template instantiations, made from numbers alone."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch

from monolane.blocks import Attention, DeltaNet, Embedding, Experts, Head, Mlp
from monolane.blocks.mixing import Mix
from monolane.kernel import abi
from monolane.kernel.plan import LEAD_PAGES, REPLICAS, Plan, StagePlan
from monolane.models.model import Stage

_HALF_TYPES = {torch.bfloat16: "Bf16", torch.float16: "Fp16"}
_CODINGS = {"fp8": "Coding::FP8", "int4": "Coding::INT4", "mxfp4": "Coding::MXFP4"}
_MAX_PERIOD = 16  # blocks in a pattern that repeats, such as three layers with a window and one without

Fields = Mapping[str, "int | float | str | Fields | None"]


def constants(plan: Plan, *, profiled: bool = False) -> str:
    """What the device's headers count on."""
    attention = plan.attention
    values = {
        "RANKS": plan.ranks,
        "SHARDS": plan.model.shards,
        "LOCAL_SHARDS": plan.local_shards,
        "DELAY": plan.delay,
        "ONLY_DELAYED": plan.only_delayed,
        "PASS_ROUNDS": _pass_rounds(plan),
        "SMS": plan.target.sms,
        "SHARED_BYTES": plan.target.shared_bytes,
        "BULK_COPIES": plan.target.bulk_copies,
        "HIDDEN": attention.hidden,
        "QKV_WORDS": plan.qkv_words,
        "MIXED_VALUES": plan.mixed_values,
        "GATED_VALUES": plan.gated_values,
        "HAS_EXPERTS": bool(plan.experts),
        "EXPERTS": plan.experts.held if plan.experts else 1,
        "CHOSEN_EXPERTS": plan.experts.taken if plan.experts else 1,
        "VOCAB": plan.model.vocab,
        "SHARD_VOCAB": plan.head.vocab,
        "CACHE_LAYERS": plan.model.cache_shape.layers,
        "STATE_LAYERS": plan.model.state_shape.layers if plan.model.state_shape else 0,
        "HEADS": attention.heads,
        "KV_HEADS": attention.kv_heads,
        "GROUP": attention.heads // attention.kv_heads,
        "HEAD_DIM": attention.head_dim,
        "GATED_ATTENTION": attention.gated,
        "PAGE_TOKENS": plan.model.cache_shape.page_tokens,
        "LEAD_PAGES": LEAD_PAGES,
        "SPLITS": plan.splits,
        "REPLICAS": REPLICAS,
        "RESIDUAL_TILE_ROWS": plan.residual_tile_rows,
        "MAIL_BYTES": plan.mail_bytes,
        "INBOX_BYTES": plan.inbox_bytes,
        "CANDIDATE_VALUES": plan.candidate_values,
        "PROFILED": profiled,
    }
    lines = (f"constexpr int {name} = {int(value)};" for name, value in values.items())
    return "\n".join(("namespace monolane {", f"using Half = {_HALF_TYPES[plan.dtype]};", *lines, "}\n"))


def generate(plan: Plan, *, profiled: bool = False) -> str:
    """The kernel's source. Whoever compiles it puts a platform's header in front."""
    windows, mixes = _shared_windows(plan), _shared_mixes(plan)
    names: dict[str, str] = {}  # of the distinct blocks, by their instantiation
    program = []
    for stage, stage_plan in zip(plan.model.stages, plan.stages, strict=True):
        kind = type(stage.block).__name__
        instantiation = f"{kind}<{kind}Spec{_literal({**_spec(stage, stage_plan, windows), 'mix': mixes.get(kind)})}>"
        program.append(names.setdefault(instantiation, f"{kind}{len(names)}"))
    lines = [
        constants(plan, profiled=profiled),
        f'#include "stream_{"bulk" if plan.target.bulk_copies else "plain"}.cuh"',
        '#include "decode.cuh"',
        "namespace monolane {",
        *(f"using {name} = {instantiation};" for instantiation, name in names.items()),
        f"using Program = Repeat<1, {', '.join(_fold(program))}>;",
        *(f"static_assert({condition});" for condition in abi.agreements()),
        "}",
        "KERNEL(monolane::Launch, monolane::THREADS, monolane::decode<monolane::Program>)",
    ]
    return "\n".join(lines) + "\n"


def _spec(stage: Stage, planned: StagePlan, windows: Fields) -> Fields:
    """The fields of the block's Spec struct, in their order."""
    block = stage.block

    def offset(role: str) -> int | None:
        return planned.placements[role].offset_bytes if role in planned.placements else None

    def projection(role: str, eps: float | None = None) -> Fields:
        parameter, packed = block.parameters()[role], stage.formats.get(role)
        return {
            "rows": parameter.rows,
            "columns": parameter.columns,
            "tile_rows": planned.placements[role].tile_rows,
            "coding": _CODINGS[packed.kind] if packed else None,
            "group": packed.group if packed else None,
            "weights": offset(role),
            "bias": offset(f"{role}_bias"),
            "norm": None if eps is None else offset("norm"),
            "eps": None if eps is None else float(eps),
        }

    match block:
        case Embedding():
            return {"bytes": planned.size_bytes, "table": projection("table")}
        case Attention():
            return {
                "bytes": planned.size_bytes,
                "qkv": projection("qkv", block.eps),
                "out": projection("out"),
                "q_norm": offset("q_norm"),
                "k_norm": offset("k_norm"),
                "sinks": offset("sinks"),
                **(windows or {"window": _window(block)}),
                "scale": math.log2(math.e) / math.sqrt(block.head_dim),
            }
        case Mlp():
            return {
                "bytes": planned.size_bytes,
                "gate_up": projection("gate_up", block.eps),
                "down": projection("down"),
            }
        case DeltaNet():
            return {
                "bytes": planned.size_bytes,
                "qkvz": projection("qkvz", block.eps),
                "ba": {**projection("ba", block.eps), "backwards": True},
                "out": projection("out"),
                **{role: offset(role) for role in ("conv", "a_log", "dt_bias", "out_norm")},
                **{size: getattr(block, size) for size in ("key_heads", "value_heads", "key_dim", "value_dim", "taps")},
            }
        case Experts():
            return {
                "bytes": planned.size_bytes,
                "router": projection("router", block.eps),
                "gate_up": {**projection("gate_up", block.eps), "rows": block.taken * 2 * block.width},
                "down": {**projection("down"), "rows": block.hidden, "parts": block.taken},
                "normalised": block.normalised,
                "shared": block.shared,
                "clamp": None if block.clamp is None else float(block.clamp),
            }
        case Head(merge="mean"):
            table = {**projection("table", block.eps), "norm": None}
            return {"bytes": planned.size_bytes, "table": table, "merge": "Merge::MEAN", "lane_norm": offset("norm")}
        case Head():
            return {
                "bytes": planned.size_bytes,
                "table": projection("table", block.eps),
                "merge": block.merge and "Merge::SUM",
            }


def _pass_rounds(plan: Plan) -> int:
    """Every block that sends a residual is one."""
    return len(plan.model.stages) - (plan.head.merge is None)


def _shared_mixes(plan: Plan) -> Mapping[str, Fields]:
    """One `Mix` for each kind of block, as the ranges of blocks in which each rule holds."""
    kinds: dict[str, dict[int, Mix]] = {}
    for number, stage in enumerate(plan.model.stages[1:-1] if plan.model.shards > 1 else (), start=1):
        kinds.setdefault(type(stage.block).__name__, {})[number] = stage.mix

    def where(mixes: Mapping[int, Mix], holds: Callable[[Mix], object]) -> Fields | None:
        numbers = [number for number, mix in mixes.items() if holds(mix)]
        if len(numbers) in (0, len(mixes)):
            return {"first": 0, "end": _pass_rounds(plan)} if numbers else None
        assert numbers == [number for number in mixes if numbers[0] <= number <= numbers[-1]]
        return {"first": numbers[0], "end": numbers[-1] + 1}

    return {
        kind: {
            "own": max(float(mix.own) for mix in mixes.values()),
            "scaled": where(mixes, lambda mix: mix.own != 1),
            "now": where(mixes, lambda mix: mix.now),
            "delayed": where(mixes, lambda mix: mix.delay),
            "kept": where(mixes, lambda mix: mix.kept),
        }
        for kind, mixes in kinds.items()
    }


def _window(block: Attention) -> int | None:
    return block.window and min(block.window, 1 << 30)


def _shared_windows(plan: Plan) -> Fields:
    """Lets layers with a window and layers without be one block, or the kernel's loop would hold two copies of a layer
    and outgrow the instruction cache. Empty where that is not needed, or one 64-bit mask cannot say it."""
    windows = [_window(stage.block) for stage in plan.model.stages if isinstance(stage.block, Attention)]
    if None not in windows or len(set(windows)) != 2 or len(windows) > 64:
        return {}
    mask = sum(1 << layer for layer, window in enumerate(windows) if window is None)
    return {"window": max(filter(None, windows)), "unwindowed": f"{mask:#x}"}


def _literal(value: int | float | str | Fields) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f".{name} = {_literal(item)}" for name, item in value.items() if item is not None) + "}"
    return (
        f"{value:.9e}f" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)
    )


def _fold(blocks: Sequence[str]) -> list[str]:
    """Turns runs of a pattern into loops: unrolled layers would outgrow the instruction cache."""
    folded = []
    while blocks:
        runs = [(_repeats(blocks, period), period) for period in range(1, _MAX_PERIOD + 1)]
        count, period = max((run for run in runs if run[0] > 1), key=lambda run: run[0] * run[1], default=(1, 1))
        rest = blocks[count * period :]
        if period == 2 and rest[1:2] == blocks[1:2]:
            folded.append(f"Hybrid<{count + 1}, {blocks[0]}, {rest[0]}, {blocks[1]}>")
            blocks = rest[2:]
            continue
        folded.append(f"Repeat<{count}, {', '.join(_fold(blocks[:period]))}>" if count > 1 else blocks[0])
        blocks = rest
    return folded


def _repeats(blocks: Sequence[str], period: int) -> int:
    count = 1
    while blocks[count * period : (count + 1) * period] == blocks[:period]:
        count += 1
    return count
