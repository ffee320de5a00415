"""Holds a learned drafter to the model's own bound. No answer would show that it is wrong: drafts only change speed."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monolane.check.compare import MAX_ERROR_RATIO, Comparison, Reference, dictate, yardstick_dtype
from monolane.check.drafts import Drafted, Round, block_drafts, mtp_drafts
from monolane.check.reference import reference_states
from monolane.check.routing import DraftReplay, Replay, count_mismatches
from monolane.check.stream_drafts import dspark_drafts, streams_mtp_drafts
from monolane.checkpoint.drafter import DraftCheckpoint
from monolane.checkpoint.folder import Checkpoint
from monolane.engine import Engine
from monolane.engine.request import Request
from monolane.errors import MonolaneError
from monolane.jobs import MAX_DRAFTS
from monolane.models.model import Drafter
from monolane.prefill.routes import Routes
from monolane.sampling import Sampling

_FEW_ACCEPTED = 2.5  # tokens a pass
# For a checkpoint's own draft layers, by what they read of the model.
_OWN_ORACLES = {"input": mtp_drafts, "streams": streams_mtp_drafts, "mean": dspark_drafts}


@dataclass(frozen=True, kw_only=True)
class DraftComparison(Comparison):
    """Of the drafts in one answer."""

    drafts: int
    cached_tokens: int  # of the answer's prompt
    mispicked: int  # drafts that are not the oracle's choice, by more than rounding explains

    @property
    def passed(self) -> bool:
        return super().passed and not self.mispicked


@dataclass(frozen=True)
class Dictation:
    tokens: Sequence[int]  # a prompt, and then its answer
    positions: int  # the answer's length
    acceptance: float


@dataclass(frozen=True, kw_only=True)
class _Recording:
    rounds: list[Round]
    logits: Tensor  # a row for each of their drafts
    routes: Routes
    cached_tokens: int


def two_turns(tokens: Sequence[int], positions: int, most_drafts: int) -> list[Dictation]:
    """The text's end as two answers. Most drafts are rejected in the first, and most accepted in the second, which
    starts from what the first has left in the prefix cache."""
    return [
        Dictation(tokens[:-positions], positions, min(_FEW_ACCEPTED, 1 + most_drafts / 2)),
        Dictation(tokens, positions, most_drafts + 0.5),
    ]


def check_drafts(
    checkpoint: Checkpoint, draft: DraftCheckpoint | None, engine: Engine, dictations: Sequence[Dictation]
) -> list[DraftComparison]:
    """Without `draft`, the engine's drafter is the checkpoint's own. The first answer finds nothing cached."""
    salt = secrets.token_bytes(16)
    with engine.backend.network.recording_routes() as routes:  # cached positions keep the routes that made them
        recordings = [_record(engine, each, salt, routes) for each in dictations]
    pairs = zip(dictations, recordings, strict=True)
    return [_compare(checkpoint, draft, engine, dictation.tokens, recording) for dictation, recording in pairs]


def _record(engine: Engine, dictation: Dictation, salt: bytes, routes: Routes) -> _Recording:
    backend, shape = engine.backend, (dictation.positions, MAX_DRAFTS)
    logits = torch.full((*shape, backend.info.vocab), math.nan, dtype=torch.float32, device=backend.device)
    drafts = torch.full(shape, -1, dtype=torch.int32, device=backend.device)
    start = len(dictation.tokens) - dictation.positions
    request = Request(
        prompt=dictation.tokens[:start],
        sampling=Sampling(),
        max_tokens=dictation.positions,
        cache_salt=salt,
        forced=dictation.tokens[start:],
        dictated_acceptance=dictation.acceptance,
        draft_logits=logits,
        draft_tokens=drafts,
    )
    cached_tokens = dictate(engine, request)
    made = drafts >= 0
    rounds = [Round(start + row, drafts[row, made[row]].tolist()) for row in range(len(drafts)) if made[row].any()]
    if not rounds:
        raise MonolaneError(f"the drafter made no drafts in an answer of {dictation.positions} tokens")
    return _Recording(rounds=rounds, logits=logits[made], routes=routes.copy(), cached_tokens=cached_tokens)


def _compare(
    checkpoint: Checkpoint, draft: DraftCheckpoint | None, engine: Engine, tokens: Sequence[int], recording: _Recording
) -> DraftComparison:
    backend, rounds = engine.backend, recording.rounds
    model = backend.network.model
    assert model.drafter, "only a learned drafter has logits"
    ids = torch.tensor(model.drafter.token_ids or range(model.vocab), device=backend.device)
    head_format = model.drafter.stages[-1].formats.get("table")
    runs = _drafters_runs(model.drafter, recording)
    own_oracle, taps = _OWN_ORACLES[model.drafter.tapped], draft.taps if draft else None
    if own_oracle is dspark_drafts:
        taps = tuple(sorted({layer + 1 for layer in checkpoint.config.dspark_target_layer_ids}))

    def oracle(dtype: torch.dtype) -> tuple[Drafted, Replay]:
        models_routes, own_routes = Replay(recording.routes.of_choosers()), DraftReplay(runs)
        states = reference_states(checkpoint, tokens[:-1], taps, dtype, backend.device, models_routes)
        if draft:
            drafted = block_drafts(checkpoint, draft, tokens, states, rounds, head_format)
        else:
            whole = own_oracle(checkpoint, tokens, states, rounds, head_format, own_routes)
            drafted = Drafted(whole.logits[:, ids], whole.scores[:, ids])
        return drafted, own_routes.merged()

    exact, exact_routes = oracle(torch.float32)
    rounded, rounded_routes = oracle(yardstick_dtype(backend.dtype, checkpoint.stored_dtype))
    logits = recording.logits[:, ids]
    picked = ids == torch.tensor([token for each in rounds for token in each.drafts], device=ids.device)[:, None]
    reference = Reference(
        exact.logits, rounded.logits, *count_mismatches(exact_routes, rounded_routes, MAX_ERROR_RATIO)
    )
    return DraftComparison(
        **vars(reference.compare(logits)),
        drafts=len(logits),
        cached_tokens=recording.cached_tokens,
        mispicked=_mispicked(picked, logits, exact.scores, rounded.scores, draft.selector_top_k if draft else 0),
    )


def _drafters_runs(drafter: Drafter, recording: _Recording) -> list[tuple[int, Tensor]]:
    """What its routers and indexers chose, in the order of the oracle: draft by draft, or else layer by layer."""
    lag = int(drafter.autoregressive)  # an MTP head's row stands a position before its token
    rounds = [
        [recording.routes.of_draft(each.anchor - lag + index, index) for index in range(len(each.drafts))]
        for each in recording.rounds
    ]
    if drafter.autoregressive:
        return [(chooser, own[None]) for drafts in rounds for draft in drafts for chooser, own in enumerate(draft)]
    choosers = range(len(rounds[0][0]))
    return [(chooser, torch.stack([draft[chooser] for draft in drafts])) for chooser in choosers for drafts in rounds]


def _mispicked(picked: Tensor, logits: Tensor, exact: Tensor, rounded: Tensor, top_k: int) -> int:
    """A pick may trail the best score by little more than 16-bit rounding moved any margin between two tokens.

    With `top_k`, only so many of our own highest logits are candidates.
    """
    least, most = (rounded - exact).aminmax(dim=1)
    if top_k:
        exact = exact.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
    margins = exact.amax(dim=1) - exact.masked_fill(~picked, -math.inf).amax(dim=1)
    return int((~(margins <= MAX_ERROR_RATIO * (most - least).max())).sum())
