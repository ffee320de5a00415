// Between two passes: choose each column's token, keep those that no wrong draft led to, tell the host, and set up
// the next pass. A draft is accepted only if it is the very token that was chosen, so drafts never change an answer.
#pragma once

#include "lookup.cuh"
#include "records.cuh"
#include "sampler.cuh"

namespace monolane {

// The producer may start on the pass that `shared().pass` describes.
DEVICE void announce(const Consumer& self) {
  if (self.thread() != 0) return;
  poke_shared(&shared().pass.number, shared().pass.number + 1);
  barrier_arrive(shared().pass.announced);
}

// From here on the description may change.
DEVICE void await_streamed() {
  PassState& pass = shared().pass;
  wait_until(Wait::PRODUCER, [&] { return barrier_passed(pass.streamed, (pass.number - 1) % 2); });
}

// How many drafts a job whose newest token is at `position` could still use.
DEVICE u32 room_for_drafts(const Job& job, u32 position) { return job.position + job.max_tokens - position - 1; }

// How many of a job's `count` columns from `first` on follow from the choices before them.
DEVICE u32 count_confirmed(int job, int first, u32 count) {
  if (HAS_DRAFTER && drafter().jobs[job].dictated) count = min(count, drafter().jobs[job].dictated);
  u32 confirmed = 1;
  for (; confirmed < count; ++confirmed) {
    const Choice before = shared().choices[first + confirmed - 1];
    if (before.leave & ~ASKED || before.token != shared().pass.tokens[first + confirmed]) break;
  }
  return confirmed;
}

// The host can send a column's mask only when it has the token before. So the columns of a job under a grammar take
// turns, and all others go in the first.
DEVICE u32 count_turns(const Launch& launch) {
  u32 turns = 1;
  ROLLED for (int job = 0; job < launch.job_count; ++job) {
    if (launch.jobs[job].mask) turns = max(turns, shared().pass.spans[job].count);
  }
  return uniform(turns);
}

// Each column's warp chooses the token that follows it, and reports it if it stands in the answer.
DEVICE void choose_and_report(Consumer& self, Column column, u32 drafts) {
  const u32 own_turn = self.launch.jobs[column.job].mask ? column.index : 0;
  const u32 turns = count_turns(self.launch);
  const auto is_confirmed = [&] {
    return any_lane(count_confirmed(column.job, self.warp - column.index, column.index + 1) > column.index);
  };
  ROLLED for (u32 turn = 0; turn < turns; ++turn) {
    self.spare_registers();
    const bool due = column.live && turn == own_turn && (turn == 0 || is_confirmed());
    if (due) {
      const Choice choice = choose(self, column);
      if (self.lane == 0) shared().choices[self.warp] = choice;
    }
    sync_consumers();
    if (due && is_confirmed()) report(self, column, shared().choices[self.warp].token, drafts);
  }
}

// The warp of a job's first column moves the job on by `kept` tokens.
DEVICE void advance(Consumer& self, Column column, u32 kept) {
  const Job& job = self.launch.jobs[column.job];
  const Choice* choices = shared().choices + self.warp;
  const u32 position = column.position + kept;
  const u32 leave = choices[0].leave | choices[kept - 1].leave;
  PassState& pass = shared().pass;
  await_streamed();

  for (u32 i = 0; i < kept && self.lane == 0 && !leave; ++i) {
    const u32 token = choices[i].token;
    if (job.sampling.seen && is_local(self.launch, token)) ++job.sampling.seen[token];
    if (job.history) job.history[column.position + 1 + i] = token;
  }
  sync_warp();
  u32 drafts = 0;
  if (job.history && !leave) {
    const u32 room = min(u32(self.launch.drafts.most_looked_up), room_for_drafts(job, position));
    const bool accepted = kept > 1 && !(HAS_DRAFTER && drafter().jobs[column.job].learned);
    drafts = look_up_drafts(self, column.job, position, accepted, room, pass.tokens + self.warp + 1);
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
  const bool is_first = column.live && column.index == 0;
  share_pages(self);
  sync_consumers();  // the candidates are all there
  choose_and_report(self, column, count - 1);
  u32 kept = is_first ? count_confirmed(column.job, self.warp, count) : 1;
  if (kept > 1 && shared().choices[self.warp + kept - 1].leave & MASK_LATE) --kept;  // the next pass will wait for it
  shared().logits_invalid[self.warp] = false;
  sync_consumers();  // no one reads this pass's description from here on
  self.mark_work(Phase::SAMPLER);
  if (is_first) advance(self, column, kept);
  sync_consumers();
}

}  // namespace monolane
