"""`sampler.py` for many sequences at once, on the device that has their logits. It picks the same tokens."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from monolane.jobs import Job, Mask
from monolane.prefill.sampler import GOLDEN, MIX_STEPS, noise_keys

INVALID_LOGITS = -1  # in place of a token
NOTHING_ALLOWED = -2
# Top-p adds up probabilities as multiples of 2^-40, since a GPU's running sum of floats need not repeat bit for bit.
_MASS_UNITS = 2.0**40


class BatchSampler:
    """Each row is a job's. A step that no job asks for is left out, so a greedy batch is little more than an argmax."""

    def __init__(self, jobs: Sequence[Job], vocab: int, device: torch.device) -> None:
        self._device = device
        self._vocab = vocab
        self._samplings = samplings = [job.sampling for job in jobs]
        self._bias = self._biases() if any(each.logit_bias or each.vocab_limit for each in samplings) else None
        self._penalises = any(each.penalises for each in samplings)
        if self._penalises:
            self._repetition = self._column([each.repetition_penalty for each in samplings])
            self._frequency = self._column([each.frequency_penalty for each in samplings])
            self._presence = self._column([each.presence_penalty for each in samplings])
            self._seen = torch.zeros((len(jobs), vocab), dtype=torch.bool, device=device)
            self._answered = torch.zeros((len(jobs), vocab), dtype=torch.float32, device=device)  # how often
            for row, job in enumerate(jobs):
                if job.sampling.penalises:
                    ids = self._upload(job.tokens, np.int64)
                    answer = ids[job.prompt_tokens :]
                    self._seen[row].index_fill_(0, ids, True)
                    self._answered[row].index_add_(0, answer, torch.ones_like(answer, dtype=torch.float32))
        drawing = [each for each in samplings if each.temperature > 0]
        self._draws, self._ranks = bool(drawing), any(each.top_k or each.top_p < 1 for each in drawing)
        if self._draws:
            self._greedy = self._column([each.temperature == 0 for each in samplings], np.bool_)
            self._temperature = self._column([each.temperature or 1 for each in samplings])
            self._log_min_p = self._column([math.log(each.min_p) if each.min_p else -math.inf for each in samplings])
            self._last_rank = self._column([min(each.top_k or vocab, vocab) - 1 for each in samplings], np.int64)
            self._top_p = self._column([each.top_p for each in samplings], np.float64)
            self._id_steps = torch.arange(1, vocab + 1, device=device) * _signed(GOLDEN)

    def sample(self, logits: Tensor, positions: Sequence[int], masks: Mapping[int, Mask]) -> Tensor:
        """The token for each row of raw FP32 logits, at its position. `masks` has the rows that are under one."""
        scores = logits if self._bias is None else logits + self._bias
        if self._penalises:
            penalised = torch.where(scores > 0, scores / self._repetition, scores * self._repetition)
            scores = penalised.where(self._seen, scores)
            scores = (scores - (self._frequency * self._answered + self._presence)).where(self._answered > 0, scores)
        if masks:
            scores = scores.where(self._allowed(masks), -math.inf)
        if self._draws:
            scores = scores / self._temperature
        best, ids = scores.max(dim=1, keepdim=True)
        if self._draws:
            noisy = (scores + self._noise(positions)).where(scores >= self._lowest_kept(scores, best), -math.inf)
            ids = ids.where(self._greedy | (best == math.inf), noisy.argmax(dim=1, keepdim=True))
        ids = ids.where(best > -math.inf, NOTHING_ALLOWED)
        return ids.where(logits.amax(dim=1, keepdim=True) < math.inf, INVALID_LOGITS).flatten()

    def accept(self, tokens: Tensor) -> None:
        """Each row's answer has grown by this token."""
        if self._penalises:
            ids = tokens[:, None]
            self._seen.scatter_(1, ids, True)
            self._answered.scatter_(1, ids, self._answered.gather(1, ids) + 1)

    def _biases(self) -> Tensor:
        """With minus infinity for the ids that only pad the vocabulary."""
        limits = self._column([each.vocab_limit or self._vocab for each in self._samplings], np.int64)
        bias = torch.zeros((len(limits), self._vocab), dtype=torch.float32, device=self._device)
        for row, each in enumerate(self._samplings):
            if each.logit_bias:
                ids, values = zip(*each.logit_bias.items(), strict=True)
                bias[row].index_copy_(0, self._upload(ids, np.int64), self._upload(values, np.float32))
        return bias.where(torch.arange(self._vocab, device=self._device) < limits, -math.inf)

    def _allowed(self, masks: Mapping[int, Mask]) -> Tensor:
        words = np.full((len(self._samplings), -(-self._vocab // 32)), -1, dtype=np.int32)
        for row, mask in masks.items():
            words[row] = mask[: words.shape[1]]
        shifts = torch.arange(32, dtype=torch.int32, device=self._device)
        return (self._upload(words, np.int32)[:, :, None] >> shifts & 1).flatten(1)[:, : self._vocab] != 0

    def _lowest_kept(self, scores: Tensor, best: Tensor) -> Tensor:
        lowest = best + self._log_min_p
        if self._ranks:
            falling = scores.sort(dim=1, descending=True).values
            lowest = lowest.maximum(falling.gather(1, self._last_rank))
            weights = (falling.double() - best).exp().where(falling >= lowest, 0).nan_to_num(0)
            mass = (weights * _MASS_UNITS).long().cumsum(dim=1)
            rank = torch.searchsorted(mass, (self._top_p * mass[:, -1:]).ceil().long()).clamp(max=self._vocab - 1)
            lowest = falling.gather(1, rank).where(self._top_p < 1, lowest)
        return lowest

    def _noise(self, positions: Sequence[int]) -> Tensor:
        """`gumbel_noise` in signed integers, whose sums and products have the same bits as unsigned ones."""
        keys = noise_keys([each.seed for each in self._samplings], positions)
        bits = self._column(keys.view(np.int64), np.int64) + self._id_steps
        for shift, factor in MIX_STEPS:
            bits = (bits ^ _shifted(bits, shift)) * _signed(factor)
        v = ((_shifted(bits, 24) | 1).float() * 2**-40).clamp(max=1 - 2**-24)
        return -(-(-v).log1p()).log()

    def _column(self, values: ArrayLike, dtype: type = np.float32) -> Tensor:
        return self._upload(values, dtype)[:, None]

    def _upload(self, values: ArrayLike, dtype: type) -> Tensor:
        """Without waiting for the forward that the device is at work on."""
        return torch.from_numpy(np.array(values, dtype=dtype)).to(self._device, non_blocking=True)


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def _shifted(bits: Tensor, shift: int) -> Tensor:
    """To the right, as if unsigned."""
    return bits >> shift & (1 << 64 - shift) - 1
