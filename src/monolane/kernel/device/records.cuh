// What the host is told of each token: its id and, if asked, logprobs from the raw logits.
#pragma once

#include "sampler.cuh"

namespace monolane {

static_assert(VOCAB <= 1 << DRAFTED_SHIFT);

// Writes word `index` of the column's record.
DEVICE void record(const Consumer& self, Column column, int index, u32 payload) {
  if (block_index() != 0 || self.lane != 0) return;
  const Job& job = self.launch.jobs[column.job];
  const int record_words = job.sampling.logprobs < 0 ? 1 : 2 + 2 * job.sampling.logprobs;
  poke_system(job.records + u64(column.position - job.position) * record_words + index,
              tagged(payload, self.launch.record_tag));
}

// The chosen token's logprob and those of the `count` likeliest. Each of these takes an argmax.
DEVICE void record_logprobs(Consumer& self, Column column, int chosen, int count) {
  ScoreRange range;
  float log_total = 0;
  ROLLED for (int rank = 0; rank < max(count, 1); ++rank) {
    const Best next = argmax(self, Measure::LOGIT, Measure::LOGIT, range);
    range = {.ceiling = next.score, .after_token = next.token};
    if (rank == 0) {
      Totals<float, 2> sums;  // the mass of all, and the chosen token's logit
      scan(self, Measure::LOGIT, Measure::LOGIT, [&](int token, float logit, float) {
        sums.at[0] += fast_exp2((logit - next.score) * LOG2_E);
        if (token == chosen) sums.at[1] = logit;
      });
      sums = all_reduce(self, sums);
      log_total = next.score + logf(sums.at[0]);
      record(self, column, 1, as_bits(sums.at[1] - log_total));
    }
    if (rank == count) break;
    record(self, column, 2 + 2 * rank, next.token);
    record(self, column, 3 + 2 * rank, as_bits(next.score - log_total));
  }
}

DEVICE void report(Consumer& self, Column column, int token, u32 drafts) {
  if (token == NO_TOKEN) return;
  record(self, column, 0, token | (column.index == 0 ? drafts << DRAFTED_SHIFT : 1 << ACCEPTED_SHIFT));
  const int count = self.launch.jobs[column.job].sampling.logprobs;
  if (count >= 0) record_logprobs(self, column, token, count);
}

}  // namespace monolane
