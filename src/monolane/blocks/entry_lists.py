"""Prefill's attention where each token has a list of entries of its own, which are keys and values to all its heads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monolane import fused
from monolane.blocks.block import Batch
from monolane.fused.operands import EntryList
from monolane.memory.kinds import Paged

_GATHERED_VALUES = 1 << 24  # the most that PyTorch holds of the tokens' entries at a time


def window_of(kind: Paged, layer: Tensor, batch: Batch) -> EntryList:
    assert kind.window
    counts = (batch.positions + 1).clamp_(max=kind.window)
    longest = min(kind.window, max(span.end for span in batch.spans[kind].each))
    return EntryList(*_paged(kind, layer, batch), counts, batch.positions + 1 - counts, None, longest)


def compressed_of(kind: Paged, layer: Tensor, batch: Batch, chosen: Tensor | None) -> EntryList:
    """All that each token's position has completed, or else the `chosen`."""
    counts = (batch.positions + 1) // kind.stride
    longest = max(span.end for span in batch.spans[kind].each) // kind.stride
    if chosen is not None:
        longest = chosen.shape[1]
        counts.clamp_(max=longest)
    return EntryList(*_paged(kind, layer, batch), counts, torch.zeros_like(counts), chosen, longest)


def _paged(kind: Paged, layer: Tensor, batch: Batch) -> tuple[Tensor, int, Tensor, Tensor]:
    assert kind.gathered, "each entry is a row"
    spans = batch.spans[kind]
    first_pages = spans.table[:, 3].repeat_interleave(spans.table[:, 1], output_size=len(batch.positions))
    return layer.view(-1, kind.head_dim), kind.page_entries, spans.pages, first_pages


def attend_in_place(queries: Tensor, lists: Sequence[EntryList], sinks: Tensor, eps: float) -> None:
    """Normalises the queries of [token, head, dim], attends to each token's entries, and writes the result there."""
    if fused.takes(queries):
        fused.entry_lists.attend_in_place(queries, lists, sinks, eps)
        return
    dim = queries.shape[2]
    step = max(1, _GATHERED_VALUES // (dim * sum(each.longest for each in lists)))
    for tokens in (slice(first, first + step) for first in range(0, len(queries), step)):
        entries, seen = (
            torch.cat(each, dim=1) for each in zip(*(_gather(each, tokens) for each in lists), strict=True)
        )
        scores = torch.nn.functional.rms_norm(queries[tokens].float(), (dim,), eps=eps) @ entries.mT
        scores = scores.mul_(dim**-0.5).masked_fill_(~seen[:, None], -torch.inf)
        shares = torch.cat((scores, sinks[:, None].expand(len(scores), -1, 1)), dim=2).softmax(dim=2)
        queries[tokens] = shares[:, :, :-1] @ entries


def _gather(listed: EntryList, tokens: slice) -> tuple[Tensor, Tensor]:
    """FP32 [token, longest, dim] with zeros past each token's count, and which of them are entries."""
    order = torch.arange(listed.longest, device=listed.rows.device)
    seen = order < listed.counts[tokens, None]
    entries = (listed.firsts[tokens, None] + order if listed.chosen is None else listed.chosen[tokens]).where(seen, 0)
    pages = listed.pages[listed.first_pages[tokens, None] + entries // listed.page_entries]
    places = (pages * listed.page_entries + entries % listed.page_entries).where(seen, 0)
    return listed.rows[places].float().masked_fill_(~seen[:, :, None], 0), seen
