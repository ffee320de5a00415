"""The generated entry point: constants and template instantiations, made from numbers alone."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from monolane.blocks.block import Fields
from monolane.blocks.residual import ShardSum
from monolane.blocks.rope import Rope
from monolane.errors import MonolaneError
from monolane.kernel import abi
from monolane.kernel.plan import Plan, StagePlan
from monolane.kernel.program import program_of
from monolane.memory.kinds import Memory, Paged, Recurrent
from monolane.models.model import Drafter, Model, Stage

_HALF_TYPES = {torch.bfloat16: "Bf16", torch.float16: "Fp16"}
_REPLICAS = 4  # of each vector that all SMs read, so that they do not all ask the same few slices of L2


def prologue(plan: Plan, *, profiled: bool = False) -> str:
    """The constants that the device's headers count on, and the card's stream."""
    model = plan.model
    delay = max(stage.shard_sum.delay for stage in model.stages)
    at_once = model.head.merge is not None or any(stage.shard_sum.now for stage in model.stages[1:-1])
    values = {
        "RANKS": plan.ranks,
        "SHARDS": model.shards,
        "LOCAL_SHARDS": plan.local_shards,
        "DELAY": delay,  # how many blocks pass before a lane gets the others' outputs; 0 if none come late
        "ONLY_DELAYED": delay > 0 and not at_once,
        "BLOCKS": len(model.stages),
        "PASS_ROUNDS": _pass_rounds(model),
        "SMS": plan.target.sms,
        "SHARED_BYTES": plan.target.shared_bytes,
        "BULK_COPIES": plan.target.bulk_copies,
        "HIDDEN": model.head.hidden,
        "VOCAB": model.vocab,
        "SHARD_VOCAB": model.head.vocab,
        "PER_TOKEN_WEIGHTS": any(phase.per_token for stage in model.stages for phase in stage.block.phases(0)),
        "JOURNALS": any(isinstance(kind, Recurrent) and kind.journal_values for kind in model.memories),
        "SHARED_PAGES": any(isinstance(kind, Paged) and kind.shared for kind in model.memories),
        "STREAMS": max(stage.block.streams() for stage in model.stages),
        "REPLICAS": _REPLICAS,
        "RESIDUAL_TILE_ROWS": plan.residual_tile_rows,
        "PROFILED": profiled,
    }
    lines = [f"constexpr int {name} = {int(value)};" for name, value in values.items()] + _drafter_constants(model)
    stream = f'#include "stream_{"bulk" if plan.target.bulk_copies else "plain"}.cuh"\n'
    return "\n".join(("namespace monolane {", f"using Half = {_HALF_TYPES[plan.dtype]};", *lines, "}", stream))


def _drafter_constants(model: Model) -> list[str]:
    """An autoregressive drafter's one tap is the last residual, which needs no sending."""
    drafter = model.drafter or Drafter(kind="", stages=(), taps=())
    taps = () if drafter.autoregressive else drafter.taps
    values = {
        "HAS_DRAFTER": model.drafter is not None,
        "AUTOREGRESSIVE": drafter.autoregressive,
        "MASK_TOKEN": drafter.mask_token or 0,
        "FIRST_DRAFT_ROW": drafter.first_row,
        "HELD_WORDS": max((stage.block.held_words() for stage in drafter.stages), default=0),
        "DRAFTER_HAS_STREAMS": any(stage.block.streams() > 1 for stage in drafter.stages),
        "DRAFTER_BLOCKS": len(drafter.stages),
        "TAPS": len(taps),
        "TAPS_MEAN": drafter.tapped == "mean",
    }
    blocks = f"constexpr u32 TAP_BLOCKS[] = {{{', '.join(map(str, taps or (0,)))}}};"
    return [*(f"constexpr int {name} = {int(value)};" for name, value in values.items()), blocks]


def generate(plan: Plan, *, profiled: bool = False) -> str:
    """The kernel's source. Whoever compiles it puts a platform's header in front."""
    model = plan.model
    if len(model.memories) > abi.MAX_POOLS or len(model.ropes) > abi.MAX_ROPES:
        raise MonolaneError(f"the kernel takes at most {abi.MAX_POOLS} kinds of memory and {abi.MAX_ROPES} RoPEs")
    names: dict[str, str] = {}  # of the distinct blocks, by their instantiation
    program = []
    for stage, spec in zip(model.all_stages, _specs(plan), strict=True):
        kind = type(stage.block).__name__
        program.append(names.setdefault(f"{kind}<{kind}Spec{_literal(spec)}>", f"{kind}{len(names)}"))
    headers = dict.fromkeys(stage.block.header for stage in model.all_stages)
    programs = [program_of(program[: len(model.stages)])]
    if model.drafter:
        own, context = program[len(model.stages) :], model.drafter.context_stages
        programs.append(f"DrafterProgram<{program_of(own[:context])}, {program_of(own[context:])}>")
    lines = [
        prologue(plan, profiled=profiled),
        '#include "decode.cuh"',
        # The text of a header from elsewhere becomes part of the source, and so of the cache's key.
        *(
            header.read_text(encoding="utf-8") if isinstance(header, Path) else f'#include "{header}"'
            for header in headers
        ),
        "namespace monolane {",
        *(f"using {name} = {instantiation};" for instantiation, name in names.items()),
        f"using Program = Programs<{', '.join(programs)}>;",
        *(f"static_assert({condition});" for condition in abi.agreements()),
        "}",
        "KERNEL(monolane::Launch, monolane::THREADS, monolane::decode<monolane::Program>)",
    ]
    return "\n".join(lines) + "\n"


@dataclass(frozen=True)
class _Layout:
    model: Model
    stage: Stage
    planned: StagePlan

    def offset(self, role: str) -> int | None:
        return self.planned.placements[role].offset_bytes if role in self.planned.placements else None

    def projection(self, role: str, eps: float | None = None) -> Fields:
        parameter, packed = self.stage.parameters[role], self.stage.formats.get(role)
        return {
            "rows": parameter.rows,
            "columns": parameter.columns,
            "tile_rows": self.planned.placements[role].tile_rows,
            "coding": f"Coding::{packed.coding.upper()}" if packed else None,
            "group": packed.group if packed else None,
            "weights": self.offset(role),
            "bias": self.offset(f"{role}_bias"),
            "norm": None if eps is None else self.offset("norm"),
            "eps": None if eps is None else float(eps),
        }

    def rope(self, rope: Rope) -> int:
        return self.model.ropes.index(rope)

    def pool(self, kind: Memory) -> Fields:
        return _memory(self.model, kind, [kind])


def _specs(plan: Plan) -> list[Fields]:
    """Each block's template argument. Blocks that differ only in their `BlockSpec` get the same one where it can
    cover them all, or the kernel's loop would hold several copies of a layer and outgrow the instruction cache."""
    model, stages = plan.model, plan.model.all_stages
    specs = [
        stage.block.spec(_Layout(model, stage, planned)) for stage, planned in zip(stages, plan.stages, strict=True)
    ]
    alike = defaultdict(list)
    for number, (stage, spec) in enumerate(zip(stages, specs, strict=True)):
        place = number % len(model.lanes.exchanges) if model.lanes else 0  # in its layer, which lanes' rules follow
        alike[type(stage.block), _literal(spec), place].append(number)
    for numbers in alike.values():
        kinds = list(dict.fromkeys(kind for number in numbers if (kind := stages[number].block.memory())))
        shard_sum = _shard_sum(model, numbers) if model.shards > 1 else None
        for number in numbers:
            kind = stages[number].block.memory()
            memory = _memory(model, kind, kinds) if kind else None
            block: Fields = {"bytes": plan.stages[number].size_bytes, "memory": memory, "shard_sum": shard_sum}
            specs[number] = {"block": block, **specs[number]}
    return specs


def _memory(model: Model, own: Memory, kinds: Sequence[Memory]) -> Fields:
    """For all of `kinds` if there are two and a 64-bit mask can tell their layers apart, and otherwise for its own."""

    def pool(kind: Memory) -> Fields:
        window = kind.window if isinstance(kind, Paged) else None
        return {"index": list(model.memories).index(kind), "window": window and min(window, 1 << 30)}

    layers = [kind for stage in model.all_stages if (kind := stage.block.memory()) in kinds]
    if len(kinds) != 2 or len(layers) > 64:
        return {"usual": pool(own)}
    mask = sum(1 << layer for layer, kind in enumerate(layers) if kind == kinds[1])
    return {"usual": pool(kinds[0]), "other": pool(kinds[1]), "in_other": f"{mask:#x}"}


def _shard_sum(model: Model, numbers: Sequence[int]) -> Fields:
    """For all these blocks, as the ranges of blocks in which each rule holds."""
    rules = {number: model.all_stages[number].shard_sum for number in numbers}

    def where(holds: Callable[[ShardSum], object]) -> Fields | None:
        held = [number for number, rule in rules.items() if holds(rule)]
        if len(held) in (0, len(rules)):
            return {"first": 0, "end": _pass_rounds(model)} if held else None
        assert held == [number for number in rules if held[0] <= number <= held[-1]]
        return {"first": held[0], "end": held[-1] + 1}

    return {
        "own": max(float(rule.own) for rule in rules.values()),
        "scaled": where(lambda rule: rule.own != 1),
        "now": where(lambda rule: rule.now),
        "delayed": where(lambda rule: rule.delay),
        "kept": where(lambda rule: rule.kept),
    }


def _pass_rounds(model: Model) -> int:
    """Every block that sends a residual is one."""
    return len(model.stages) - (model.head.merge is None)


def _literal(value: int | float | str | Fields) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f".{name} = {_literal(item)}" for name, item in value.items() if item is not None) + "}"
    return (
        f"{value:.9e}f" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)
    )
