"""The host's side of a running kernel: it reads tokens from, and writes masks to, memory that both can reach.

Words there are tagged like those that SMs exchange: 32 bits of payload, then 32 that say whether it has arrived.
"""

import math
import time
from collections.abc import Sequence

import numpy as np
import torch

from monolane.errors import DeviceLostError, MonolaneError
from monolane.jobs import Job, JobError, Mask, Token
from monolane.kernel import abi
from monolane.kernel.hip import Hip
from monolane.kernel.machine import Ended
from monolane.kernel.plan import Plan
from monolane.peers import ALONE, Peers
from monolane.weights.formats import TILE_ROWS

_RECORD_WORDS = 1 << 17  # a word a token, or up to 42 with logprobs; a launch ends when they are used up
_POLL_S = 50e-6  # about the shortest sleep there is, and a small part of a pass
_FAULTS = {
    abi.Leave.LOGITS_INVALID: "the logits are NaN or infinite: the weights are damaged, or overflow in this dtype",
    abi.Leave.NOTHING_ALLOWED: "no token is allowed: the grammar and the logit bias exclude them all",
}


def host_zeros(size_bytes: int, device: torch.device, sharers: Peers = ALONE) -> tuple[torch.Tensor, int]:
    """Memory in which the host and a running kernel see each other's stores, and its address for the kernel."""
    if sharers.count == 1 and device.type == "cuda" and torch.version.hip:
        memory = Hip(device).host_zeros(size_bytes)
        return memory, memory.data_ptr()
    return sharers.share_host(size_bytes, device)


class HostMemory:
    """The masks are the same memory in every process, and only the leader writes them."""

    def __init__(self, plan: Plan, device: torch.device, peers: Peers) -> None:
        def words(sharers: Peers, *shape: int) -> tuple[np.ndarray, int]:
            memory, address = host_zeros(8 * math.prod(shape), device, sharers)
            return memory.view(torch.int32).view(*shape, 2).numpy(), address

        self.signals = words(ALONE, abi.Signal.STUCK + plan.grid)[0].view(np.uint64)[:, 0]
        self.records, _ = words(ALONE, abi.COLUMNS, _RECORD_WORDS)
        self.shard_tiles = -(-plan.model.head.vocab // TILE_ROWS)
        mask_shape = (plan.model.shards, plan.target.sms, -(-self.shard_tiles // plan.target.sms))
        self.masks, self.masks_address = words(peers, abi.COLUMNS, *mask_shape)
        self.leads = peers.index == 0
        self.vocab = plan.model.vocab
        self.passes_read = 0


class Channel:
    """One job's part of that memory, for one launch."""

    def __init__(self, host: HostMemory, index: int, job: Job, tag: int) -> None:
        self.vocab = host.vocab
        self.logprobs = None if job.sampling.logprobs is None else min(job.sampling.logprobs, host.vocab)
        words = 1 if self.logprobs is None else 2 + 2 * self.logprobs
        self.max_tokens = min(job.max_tokens, _RECORD_WORDS // words)
        self.records = host.records[index, : self.max_tokens * words].reshape(self.max_tokens, words, 2)
        self.mask = host.masks[index]
        self.mask_address = host.masks_address + index * self.mask.nbytes if job.masked else None  # for the kernel
        self._shard_tiles = host.shard_tiles
        if job.masked and host.leads:
            self.mask[:] = 0
        self._tags = [tag] * words
        self.tokens_read = 0

    def new_tokens(self) -> list[Token]:
        tokens = []
        while self.tokens_read < self.max_tokens and self.records[self.tokens_read, :, 1].tolist() == self._tags:
            payloads = self.records[self.tokens_read, :, 0]
            first = int(payloads[0])
            chosen, logprobs = first % (1 << abi.DRAFTED_SHIFT), None
            if self.logprobs is not None:
                ids, values = [chosen, *payloads[2::2].tolist()], payloads[1::2].view(np.float32).tolist()
                logprobs = dict(zip(ids, values, strict=True))
            drafted = first % (1 << abi.ACCEPTED_SHIFT) >> abi.DRAFTED_SHIFT
            tokens.append(Token(chosen, logprobs, drafted, bool(first >> abi.ACCEPTED_SHIFT)))
            self.tokens_read += 1
        return tokens

    def send_mask(self, mask: Mask) -> None:
        # Tile t of a shard's head is on its SM t % SMs. Each SM's words lie together, so its reads over PCIe are few.
        shards, sms, tiles_per_sm, _ = self.mask.shape
        tiles = np.zeros((shards, sms * tiles_per_sm), dtype=np.int64)
        given = np.ascontiguousarray(mask).view(np.uint16)
        for shard, own in enumerate(tiles):
            part = given[shard * self._shard_tiles : (shard + 1) * self._shard_tiles]
            own[: len(part)] = part
        tiles |= (self.tokens_read + 1) << 32
        self.mask.view(np.int64)[..., 0] = tiles.reshape(shards, tiles_per_sm, sms).swapaxes(1, 2)


class KernelRun:
    def __init__(
        self,
        channels: Sequence[Channel],
        host: HostMemory,
        ended: Ended,
        keep: object,
        longest_s: float,
        most_tokens: int,
    ) -> None:
        """`keep` is whatever must stay alive while the kernel runs. It is asked to stop at either of the limits."""
        self._most_tokens = most_tokens
        self._deadline_s = time.monotonic() + longest_s
        self._channels = channels
        self._host = host
        self._ended = ended
        self._keep = keep
        self._fault: JobError | None = None
        self.over = False

    def read(self) -> list[list[Token]]:
        if self._fault is not None:
            self.over = True
            raise self._fault
        if time.monotonic() > self._deadline_s or self._channels[0].tokens_read >= self._most_tokens:
            self.stop()
        if any(tokens := self._new_tokens()):
            return tokens
        if self._has_ended():
            leaves = enumerate(self._host.signals[abi.Signal.LEAVE].tobytes())
            faults = (JobError(job, cause) for job, leave in leaves for flag, cause in _FAULTS.items() if leave & flag)
            self._fault = next(faults, None)
            self.over = self._fault is None
        else:
            time.sleep(_POLL_S)
        return self._new_tokens()

    def send_mask(self, job: int, mask: Mask) -> None:
        self._channels[job].send_mask(mask)

    def stop(self) -> None:
        self._host.signals[abi.Signal.STOP] = 1

    def abort(self) -> None:
        """Ends a kernel that waits for a rank that has died, at the cost of this process's hold on its GPU."""
        self._host.signals[abi.Signal.ABORT] = 1

    def _has_ended(self) -> bool:
        try:
            return self._ended()
        except MonolaneError as error:
            self.over = True
            if self._host.signals[abi.Signal.ABORT]:
                raise DeviceLostError("the kernel was ended, since another rank has died") from error
            reports = self._host.signals[abi.Signal.STUCK :]
            if not reports.any() or not isinstance(error, DeviceLostError):
                raise
            sm = int(reports.nonzero()[0][0])
            codes = (int(reports[sm]) >> abi.WAIT_BITS * warp & (1 << abi.WAIT_BITS) - 1 for warp in range(abi.WARPS))
            named = ", ".join(f"warp {warp} for {abi.Wait(code).name}" for warp, code in enumerate(codes) if code)
            raise DeviceLostError(f"{error}: a pass timed out on SM {sm}, waiting last with {named}") from error

    def _new_tokens(self) -> list[list[Token]]:
        tokens = [channel.new_tokens() for channel in self._channels]
        self._host.passes_read += sum(not token.accepted for token in tokens[0])
        return tokens
