"""From a whole model to that of one shard: its blocks' sizes, their formats, and its cut of each parameter."""

from dataclasses import replace

from monolane.blocks import Block
from monolane.blocks.residual import ShardSum
from monolane.errors import MonolaneError
from monolane.models.model import WHOLE, Drafter, Model, Stage
from monolane.models.portion import first_rank_alone, with_stored_experts
from monolane.weights.cuts import Cut, Cuts, Partition
from monolane.weights.formats import GROUPS, TILE_ROWS


def split(model: Model, ranks: int) -> Model:
    """The model of each shard: one for each rank, or for each lane if there are lanes."""
    assert model.shards == 1, "the model is whole"
    portion = model.portion
    if portion != WHOLE:
        model = replace(model, portion=WHOLE)
    if portion.stored_experts is not None:
        model = with_stored_experts(model, portion.stored_experts)
    if portion.rank_of is None:
        return _split(model, ranks)
    if ranks > 1:
        raise MonolaneError("--rank-of runs one rank on one GPU: drop --tensor-parallel-size")
    try:
        return first_rank_alone(_split(model, portion.rank_of), portion.rank_of)
    except MonolaneError as error:
        raise MonolaneError(f"--rank-of {portion.rank_of} is not possible: {error}") from None


def _split(model: Model, ranks: int) -> Model:
    lanes = model.lanes
    if lanes and lanes.count % ranks:
        raise MonolaneError(f"tensor_parallel_size={ranks} does not divide the model's {lanes.count} lanes")
    shards = lanes.count if lanes else ranks
    if shards == 1:
        return replace(model, lanes=None) if lanes else model  # a lone lane has nobody to hear from
    blocks, stages = len(model.stages) - 2, []
    between = [lanes.shard_sum(block, blocks) if lanes else ShardSum(now=True) for block in range(blocks)]
    head = replace(model.stages[-1], block=replace(model.head, merge=lanes.merge if lanes else None))
    for stage, shard_sum in zip((*model.stages[:-1], head), (ShardSum(now=True), *between, ShardSum()), strict=True):
        # Padding would move columns from one lane to another.
        block, cuts = stage.block.shard(shards, TILE_ROWS if lanes else _multiple(stage))
        if lanes and lanes.own_gains:
            cuts["norm"] = Cut((Partition(shards, 1).times(model.head.hidden),))
        stages.append(_with_cuts(stage, block, cuts, shard_sum))
    drafter = model.drafter and _split_drafter(model.drafter, shards)
    return replace(model, stages=tuple(stages), shards=shards, drafter=drafter)


def _split_drafter(drafter: Drafter, shards: int) -> Drafter:
    summed = ShardSum(now=True)
    stages = (_with_cuts(stage, *stage.block.shard(shards, _multiple(stage)), summed) for stage in drafter.stages)
    return replace(drafter, stages=tuple(stages))


def _multiple(stage: Stage) -> int:
    """A quantised output is cut between whole groups."""
    return GROUPS[-1] if stage.has_packed_output else TILE_ROWS


def _with_cuts(whole: Stage, block: Block, cuts: Cuts, shard_sum: ShardSum) -> Stage:
    roles, formats = block.parameters(), {}
    cuts = {role: replace(cut, format=whole.formats.get(role)) for role, cut in cuts.items() if role in roles}
    for role, format in whole.formats.items():
        columns = cuts[role].columns if role in cuts else None
        if held := format.cut_every(columns.each) if columns else format:
            formats[role] = held
    return Stage(block, whole.names, formats, {role: whole.stored(role) for role in roles}, shard_sum, cuts)
