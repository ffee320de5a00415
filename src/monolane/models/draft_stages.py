"""What the families build their draft programs from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from monolane.blocks import Block
from monolane.blocks.draft_heads import DraftHead
from monolane.blocks.draft_inputs import MtpInput, StreamsInput
from monolane.checkpoint.folder import Checkpoint
from monolane.models.model import Drafter, Model, Stage, Stored
from monolane.weights.formats import Format

_LAYER = re.compile(r"^.*layers\.\d+\.")
_Kind = TypeVar("_Kind", bound=Block)


@dataclass(frozen=True, kw_only=True)
class MtpModules:
    """Where a checkpoint keeps its own draft layers: the names of their modules."""

    hidden_norm: str
    fc: str  # takes what the model has computed
    embedding_norm: str = ""  # DSpark reads no token beside that
    embedding_fc: str = ""  # unless `fc` takes the embedding too
    layers: tuple[str, ...]
    norm: str  # before the head, or the connection that stands in its place
    gain_offset: float = 0.0  # added to the stored values of each norm

    @property
    def layer(self) -> str:
        """An MTP head's only one."""
        (only,) = self.layers
        return only


def plain_mtp(model: Model, modules: MtpModules, layer: Sequence[Stage]) -> Drafter:
    """The MTP head with this layer, for a residual of one stream."""
    hidden, eps = model.head.hidden, model.head.eps
    own = {"drafter_norm": modules.norm, "embedding_norm": modules.embedding_norm, "hidden_norm": modules.hidden_norm}
    norms = {role: gains(module, hidden, modules.gain_offset) for role, module in own.items()}
    norms["model_norm"] = model.stages[-1].stored("norm")
    joining = Stage(MtpInput(hidden, eps), {"fc": f"{modules.fc}.weight"}, layouts=norms)
    stages = (model.stages[0], joining, *layer, _head(model, modules))
    return Drafter(kind="mtp", stages=stages, taps=(len(model.stages) - 2,))


def streams_mtp(model: Model, modules: MtpModules, layer: Sequence[Stage], *, one_norm: bool) -> Drafter:
    """The same for several streams. The layer starts with a connection, and ends with the one before the head."""
    block = StreamsInput(model.head.hidden, model.head.eps, one_norm)
    own = {"embedding_norm": modules.embedding_norm, "hidden_norm": modules.hidden_norm}
    norms = {role: gains(module, block.parameters()[role].rows, modules.gain_offset) for role, module in own.items()}
    names = {"embedding_fc": f"{modules.embedding_fc}.weight", "fc": f"{modules.fc}.weight"}
    stages = (model.stages[0], Stage(block, names, layouts=norms), *layer, _head(model, modules))
    return Drafter(kind="mtp", stages=stages, taps=(len(model.stages) - 2,), tapped="streams", context_stages=3)


def _head(model: Model, modules: MtpModules) -> Stage:
    """It has a norm if the model's does."""
    theirs = model.head
    block = DraftHead(
        rows=model.vocab, all_rows=model.vocab, hidden=theirs.hidden, eps=theirs.eps, normed=theirs.normed
    )
    return Stage(block, {}, layouts={"norm": gains(modules.norm, theirs.hidden, modules.gain_offset)})


def gains(module: str, count: int, offset: float = 0.0, *, copy: int = 0) -> tuple[Stored, ...]:
    return (Stored(f"{module}.weight", (count,), (range(count),), offset=offset, copy=copy),)


def in_layer(stage: Stage, layer: str) -> Stage:
    """A stage of one of the model's layers, with the tensors of this other layer."""
    layouts = {
        role: tuple(replace(each, name=_LAYER.sub(f"{layer}.", each.name)) for each in stage.stored(role))
        for role in stage.parameters
    }
    return Stage(stage.block, {}, layouts=layouts)


def as_subclass(kind: type[_Kind], block: Block, **changes: Any) -> _Kind:
    """The same block as an instance of a subclass, such as the one that a drafter has in its place."""
    return kind(**vars(block) | changes)


def with_models_table(head: Stage, model: Model, checkpoint: Checkpoint, skipped: range = range(0)) -> Stage:
    """Reading the table is most of a draft's work, and fewer bits change only the drafts. So the drafter gets a copy
    in INT4, unless the table was published quantised."""
    theirs = model.stages[-1]
    published = None if checkpoint.quantization else theirs.formats.get("table")
    formats = {**head.formats, "table": published or Format.dividing("int4", model.head.hidden)}
    (table,) = theirs.stored("table")
    table = replace(table, format=published, places=(range(model.vocab - len(skipped)),), skipped=skipped)
    return replace(head, formats=formats, layouts={**head.layouts, "table": (table,)})
