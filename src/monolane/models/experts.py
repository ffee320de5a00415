"""The stage of a layer's experts, whose shared expert may give the last rows of the routed ones' parameters."""

from collections.abc import Mapping

from monolane.blocks import Experts
from monolane.checkpoint.folder import Checkpoint
from monolane.models.model import Stage, Stored


def width_apart(checkpoint: Checkpoint, names: Mapping[str, str], hidden: int, width: int, shared: int) -> int | None:
    """`SharedExpert.apart_width`, from the routed experts' width and the shared one's.

    One that is like the others runs as one of them, which saves the kernel two products.
    """
    alike = shared == width and all(
        checkpoint.format_of(names[part], shape) == checkpoint.format_of(names[f"shared_{part}"], shape)
        for part, shape in (("gate", (width, hidden)), ("up", (width, hidden)), ("down", (hidden, width)))
    )
    return None if alike else shared


def experts_stage(block: Experts, names: Mapping[str, str]) -> Stage:
    """`names` has the block's parts. A shared expert's tensor for a part is that of `shared_` and the part's name."""
    parameters, router = block.parameters(), block.router
    layouts: dict[str, tuple[Stored, ...]] = {}

    def rows_of(part: str, rows: range, columns: int | None, stacked: int = 1) -> Stored:
        assert columns is not None
        return Stored(names[part], (len(rows), columns), (rows,), stacked=stacked)

    for role in ("router", "gate_up", "down") if block.shared else ():
        stored, columns = [], parameters[role].columns
        for part, span in parameters[role].spans.items():
            routed = router.count if role == "router" else len(span) // block.held * router.stored
            stored.append(rows_of(part, span[:routed], columns, router.stored))
            if span[routed:]:
                stored.append(rows_of(f"shared_{part}", span[routed:], columns))
        layouts[role] = tuple(stored)
    for role in ("shared_gate_up", "shared_down") if block.apart_width else ():
        spans = parameters[role].spans.items()
        layouts[role] = tuple(rows_of(f"shared_{part}", span, parameters[role].columns) for part, span in spans)
    if tokens := router.table_tokens:
        entries = range(tokens * router.chosen)
        layouts["expert_table"] = (Stored(names["expert_table"], (tokens, router.chosen), (entries,)),)
    return Stage(block, names, layouts=layouts)
