"""Stand-ins for a model that is too large for the card on which it is to be timed. They need random weights."""

from collections.abc import Callable
from dataclasses import replace

from monolane.blocks import Experts
from monolane.blocks.residual import ShardSum
from monolane.checkpoint.source import STACK
from monolane.errors import MonolaneError
from monolane.models.model import Model, Stage, Stored


def with_stored_experts(whole: Model, stored: int) -> Model:
    """Every router is as wide as before, and a token reads as many bytes, but its experts are folded onto fewer."""
    routers = [stage.block.router for stage in whole.all_stages if isinstance(stage.block, Experts)]
    if not routers:
        raise MonolaneError("--stored-experts needs a model with experts")
    least, most = max(router.chosen for router in routers), min(router.count for router in routers)
    if not least <= stored <= most:
        raise MonolaneError(
            f"--stored-experts must be from the {least} that a token takes to the {most} of a layer, not {stored}"
        )

    def folded(stage: Stage) -> Stage:
        if not isinstance(stage.block, Experts):
            return stage
        return _drawn_to_size(stage, replace(stage.block, router=replace(stage.block.router, folded_onto=stored)))

    return _with_stages(whole, folded)


def first_rank_alone(split: Model, ranks: int) -> Model:
    """From the model of each shard, the first rank's share as a model of its own, whose tokens are that rank's.

    It computes what the rank does, but for the sums over the ranks. Lanes that share the rank still hear each other.
    """
    shards = split.shards // ranks

    def alone(stage: Stage) -> Stage:
        stage = _drawn_to_size(stage, stage.block) if isinstance(stage.block, Experts) else stage
        return stage if shards > 1 else replace(stage, shard_sum=ShardSum())

    model = _with_stages(split, alone)
    drafter = model.drafter and replace(model.drafter, token_ids=None)  # its first rows stand for the first tokens
    model = replace(model, shards=shards, vocab=min(model.vocab, shards * model.head.vocab), drafter=drafter)
    if shards > 1:
        return model
    head = replace(model.stages[-1], block=replace(model.head, merge=None))
    return replace(model, stages=(*model.stages[:-1], head), lanes=None)


def _drawn_to_size(stage: Stage, block: Experts) -> Stage:
    """The tall tensors have just the rows and columns that this block holds, so no time goes into drawing others."""
    layouts, cuts = dict(stage.layouts), dict(stage.cuts)
    for role, parameter in block.parameters().items():
        if names := [name for name in stage.tensors(role) if STACK in name]:
            layouts[role] = tuple(
                Stored(name, parameter.shape_of(part), (span,), stacked=block.held, format=stage.formats.get(role))
                for name, (part, span) in zip(names, parameter.spans.items(), strict=True)
            )
            cuts.pop(role, None)
    return replace(stage, block=block, layouts=layouts, cuts=cuts)


def _with_stages(model: Model, change: Callable[[Stage], Stage]) -> Model:
    drafter = model.drafter and replace(model.drafter, stages=tuple(map(change, model.drafter.stages)))
    return replace(model, stages=tuple(map(change, model.stages)), drafter=drafter)
