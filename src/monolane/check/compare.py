"""The accuracy bound: against FP32, our logits may be off by little more than 16-bit transformers' are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from monolane.check.reference import reference_logits
from monolane.check.routing import Replay, count_mismatches
from monolane.checkpoint.folder import Checkpoint
from monolane.engine import Engine
from monolane.engine.request import Request, Update
from monolane.errors import MonolaneError
from monolane.prefill.routes import Routes
from monolane.sampling import Sampling

MAX_ERROR_RATIO = 1.5


@dataclass(frozen=True, kw_only=True)
class Comparison:
    error: float  # RMS over the logits of every position, against transformers in FP32
    reference_error: float  # the same for transformers in 16 bits
    top_agreement: float  # the share of positions whose likeliest token is that of FP32
    near_ties: int  # how often a token's choices in a block differ from FP32's, by no more than rounding explains
    misrouted: int  # and how often by more

    @property
    def ratio(self) -> float:
        """NaN, which never passes, if either side is not finite or the yardstick is zero."""
        sound = math.isfinite(self.error) and 0 < self.reference_error < math.inf
        return self.error / self.reference_error if sound else math.nan

    @property
    def passed(self) -> bool:
        return self.ratio <= MAX_ERROR_RATIO and not self.misrouted


@dataclass(frozen=True)
class Reference:
    """Transformers' logits for the last positions of one text. One can judge many runs that made the same choices."""

    exact: Tensor  # computed in FP32
    rounded: Tensor  # computed in 16 bits
    near_ties: int = 0
    misrouted: int = 0

    @classmethod
    def compute(
        cls,
        checkpoint: Checkpoint,
        tokens: Sequence[int],
        positions: int,
        dtype: torch.dtype,
        device: torch.device,
        routes: Routes | None = None,
    ) -> "Reference":
        """`dtype` is the 16-bit type. With `routes`, both runs take those choices in place of their own."""
        run = partial(reference_logits, checkpoint, tokens, positions)
        if routes is None:
            return cls(run(torch.float32, device), run(dtype, device))
        exact, rounded = Replay(routes.of_choosers()), Replay(routes.of_choosers())
        logits = run(torch.float32, device, exact), run(dtype, device, rounded)
        return cls(*logits, *count_mismatches(exact, rounded, MAX_ERROR_RATIO))

    def compare(self, logits: Tensor) -> Comparison:
        logits = logits.to(self.exact.device)
        return Comparison(
            error=_rms(logits - self.exact),
            reference_error=_rms(self.rounded - self.exact),
            top_agreement=(logits.argmax(dim=1) == self.exact.argmax(dim=1)).float().mean().item(),
            near_ties=self.near_ties,
            misrouted=self.misrouted,
        )


def forced_logits(engine: Engine, tokens: Sequence[int], positions: int) -> Tensor:
    """FP32 [positions, vocab] from the decode path, the last `positions` tokens dictated and the rest prefilled."""
    backend = engine.backend
    # A row that the backend never writes must fail the comparison.
    logits = torch.full((positions, backend.info.vocab), math.nan, dtype=torch.float32, device=backend.device)
    prompt, forced = tokens[:-positions], tokens[-positions:]
    dictate(engine, Request(prompt=prompt, sampling=Sampling(), max_tokens=positions, forced=forced, logits=logits))
    return logits


def dictate(engine: Engine, request: Request) -> int:
    """Runs a request whose whole answer is forced, until its tensors can be read. Gives its cached prompt tokens."""
    device = engine.backend.device
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # the kernel may write the tensors from another stream
    updates: SimpleQueue[Update] = SimpleQueue()
    ticket = engine.submit(request, updates.put)
    answer: list[int] = []
    try:
        while True:
            update = updates.get()
            if update.error:
                raise update.error
            answer += [token.id for token in update.tokens]
            if update.finish:
                break
    finally:
        ticket.cancel()
    if answer != list(request.forced):
        raise MonolaneError(
            f"the backend was dictated {len(request.forced)} tokens, and gave {len(answer)} that differ from them"
        )
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return update.cached_tokens


def check(checkpoint: Checkpoint, engine: Engine, tokens: Sequence[int], positions: int) -> Comparison:
    with engine.backend.network.recording_routes() as routes:
        logits = forced_logits(engine, tokens, positions)
    dtype = yardstick_dtype(engine.backend.dtype, checkpoint.stored_dtype)
    return Reference.compute(checkpoint, tokens, positions, dtype, engine.backend.device, routes).compare(logits)


def yardstick_dtype(running: torch.dtype, stored: torch.dtype) -> torch.dtype:
    """The 16-bit type in which transformers runs: the engine's, or else the checkpoint's, or else BF16."""
    return next(dtype for dtype in (running, stored, torch.bfloat16) if dtype.itemsize == 2)


def _rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()
