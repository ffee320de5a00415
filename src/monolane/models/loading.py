"""Streams a checkpoint's tensors into the memory of this process's shards, reading and quantising each once."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from monolane.checkpoint.source import STACK, Band, TensorSource
from monolane.models.model import Identity, Model, Stage, Stored
from monolane.peers import Peers
from monolane.progress import Progress
from monolane.weights.codes import Slab, columns_of, weights_of
from monolane.weights.cuts import ABSENT, Cut
from monolane.weights.matrix import Matrix
from monolane.weights.parameters import Parameter, Weights
from monolane.weights.quantize import in_format

Allocate = Callable[[int, Identity, Parameter], Matrix | Tensor]
"""Gives zeroed memory for one shard's parameter that has this identity: a `Tensor` for a vector."""


def local_shards(model: Model, peers: Peers) -> range:
    count, left = divmod(model.shards, peers.count)
    assert not left, "every process has as many shards"
    return range(peers.index * count, (peers.index + 1) * count)


def load_weights(
    model: Model,
    shards: range,
    source: TensorSource,
    allocate: Allocate,
    dtype: torch.dtype,
    device: torch.device,
    progress: Progress,
) -> list[list[Weights]]:
    """For each of `shards`, each stage's parameters. They are filled one slab of one tensor at a time."""
    loaded: dict[Identity, dict[int, Matrix | Tensor]] = {}
    weights = [[Weights(shard=shard) for _ in model.all_stages] for shard in shards]
    with progress("Loading", len(shards) * (model.weight_bytes(dtype) + model.offloadable_places(dtype)[1])) as advance:
        for index, stage in enumerate(model.all_stages):
            for role, parameter in stage.parameters.items():
                identity = stage.identity(role)
                if identity not in loaded:
                    loaded[identity] = {shard: allocate(shard, identity, parameter) for shard in shards}
                    for stored in stage.stored(role):
                        fill = _fill_offloadable if parameter.offloadable else _fill
                        fill(loaded[identity], stage, role, stored, source, device)
                    advance(len(shards) * parameter.rows * stage.row_bytes(role, dtype))
                for stages, target in zip(weights, loaded[identity].values(), strict=True):
                    if isinstance(target, Tensor):
                        stages[index].vectors[role] = target
                    else:
                        stages[index].matrices[role] = target
    return weights


def _fill(
    targets: Mapping[int, Matrix | Tensor],
    stage: Stage,
    role: str,
    stored: Stored,
    source: TensorSource,
    device: torch.device,
) -> None:
    parameter, format = stage.parameters[role], stage.formats.get(role)
    cut = stage.cuts.get(role) or Cut(format=format)
    whole = torch.cat([torch.arange(at.start, at.stop, at.step, device="cpu") for at in stored.places]).to(device)
    remaining = torch.stack([cut.rows_in(shard, device)[whole] if cut.rows else whole for shard in targets])
    if skipped := stored.skipped:
        gap = remaining.new_full((len(targets), len(skipped)), ABSENT)
        remaining = torch.cat((remaining[:, : skipped.start], gap, remaining[:, skipped.start :]), dim=1)
    band = None
    if cut.rows and parameter.columns is not None:
        experts = stored.stacked if STACK in stored.name else 1
        band = Band.around((remaining != ABSENT).any(dim=0).view(experts, -1))
        if band is None:
            return
        remaining = remaining[:, band.holds(0, remaining.shape[1], device)]

    read = partial(_slabs, source, stored, device)
    first_slab = (lambda: next(read())) if band else None
    for slab in in_format(in_format(read(band), stored.format, first_slab), cut.format, first_slab):
        if parameter.columns is None:
            slab = weights_of(slab).flatten().float() + stored.offset
        for (shard, target), rows in zip(targets.items(), remaining[:, : len(slab)], strict=True):
            part = slab
            if cut.rows or skipped:
                held = (rows != ABSENT).nonzero()[:, 0]
                part, rows = slab[held], rows[held]
            if cut.columns:
                part = columns_of(part, cut.columns.first(shard), cut.columns.each, format)
            _write(target, parameter.places(rows), part)
        remaining = remaining[:, len(slab) :]


def _fill_offloadable(
    targets: Mapping[int, Matrix | Tensor],
    stage: Stage,
    role: str,
    stored: Stored,
    source: TensorSource,
    device: torch.device,
) -> None:
    """As `_fill`, for a table whose rows keep their order. It has too many for a tensor of their places."""
    (places,), cut = stored.places, stage.cuts.get(role)
    for shard, target in targets.items():
        assert isinstance(target, Tensor)
        own = range(cut.rows[0].first(shard), cut.rows[0].first(shard + 1)) if cut else range(len(target))
        start, stop = max(own.start, places.start), min(own.stop, places.stop)
        band, row = Band(start - places.start, stop - places.start, len(places)), start - own.start
        for slab in map(weights_of, source.slabs(stored.name, stored.shape, device, band) if start < stop else ()):
            target[row : row + len(slab), : slab.shape[1]] = slab
            row += len(slab)


def _slabs(source: TensorSource, stored: Stored, device: torch.device, band: Band | None = None) -> Iterator[Slab]:
    if stored.excerpt is None:
        return source.slabs(stored.name, stored.shape, device, band)
    rows = stored.excerpt.of(torch.cat([weights_of(slab) for slab in source.slabs(stored.name, stored.shape, device)]))
    return iter([rows[band.start : band.stop] if band else rows])


def _write(target: Matrix | Tensor, places: Tensor, values: Slab) -> None:
    if isinstance(target, Tensor):
        target[places] = weights_of(values).to(target.dtype)
    elif len(places):
        target.write(places, values)
