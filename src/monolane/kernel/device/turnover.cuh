// Between two passes: choose each column's token, keep those that no wrong draft led to, tell the host, and set up
// the next pass. A draft is accepted only if it is the very token that was chosen, so drafts never change an answer.
#pragma once

#include "lookup.cuh"
#include "records.cuh"
#include "sampler.cuh"

namespace monolane {

// How many of a job's columns, from `first` on, stand in its answer.
DEVICE u32 count_kept(int first, u32 count) {
  u32 kept = 1;
  for (; kept < count; ++kept) {
    const Choice before = shared().choices[first + kept - 1];
    if (before.leave & ~ASKED || before.token != shared().pass.tokens[first + kept]) break;
  }
  return kept;
}

// The warp of a job's first column moves the job on by `kept` tokens.
DEVICE void advance(Consumer& self, Column column, u32 kept) {
  const Job& job = self.launch.jobs[column.job];
  const Choice* choices = shared().choices + self.warp;
  const u32 position = column.position + kept;
  const u32 leave = choices[0].leave | choices[kept - 1].leave;
  PassState& pass = shared().pass;
  wait_until(Wait::PRODUCER, [&] { return barrier_passed(pass.streamed, (pass.number - 1) % 2); });

  for (u32 i = 0; i < kept && self.lane == 0 && !leave; ++i) {
    const u32 token = choices[i].token;
    if (job.sampling.seen && is_local(self.launch, token)) ++job.sampling.seen[token];
    if (job.history) job.history[column.position + 1 + i] = token;
  }
  sync_warp();
  u32 drafts = 0;
  if (job.history && !leave) {
    const u32 room = min((1u << self.launch.column_bits), job.position + job.max_tokens - position) - 1;
    drafts = draft(self, column.job, position, kept > 1, room, pass.tokens + self.warp + 1);
    self.mark_work(Phase::LOOKUP);
  }
  if (self.lane != 0) return;
  pass.tokens[self.warp] = choices[kept - 1].token;
  pass.spans[column.job] = {position, 1 + drafts};
  pass.leave[column.job] = leave;
  pass.accepted[column.job] = kept - 1;
}

DEVICE void turn_over(Consumer& self) {
  const Column column = column_at<COLUMNS>(self.launch, self.warp);
  const u32 count = shared().pass.spans[column.job].count;
  sync_consumers();  // the candidates are all there
  if (column.live) {
    const Choice choice = choose(self, column);
    if (self.lane == 0) shared().choices[self.warp] = choice;
  }
  sync_consumers();
  const u32 kept = column.live ? count_kept(self.warp - column.index, count) : 0;
  sync_consumers();  // no one reads this pass's description from here on
  if (column.index < kept) report(self, column, shared().choices[self.warp].token, count - 1);
  self.mark_work(Phase::SAMPLER);
  if (column.live && column.index == 0) advance(self, column, kept);
  sync_consumers();
}

}  // namespace monolane
