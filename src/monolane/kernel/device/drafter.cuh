// A learned drafter is a second, short program, which runs between two of the model's passes. Its own passes are
// announced to the producer as the model's are, so its weights and pages ride the same stream.
//
//   REMEMBER  makes the drafter's keys and values for the positions that now stand in the answer
//   DRAFT     makes the next drafts: one in each pass if the drafter is AUTOREGRESSIVE, and otherwise all in one
//
// While no drafts are made, positions wait in a backlog until a job's columns are full, so that an idle drafter costs
// next to nothing. Drafts only ever change the speed, so whatever goes wrong in these passes fails no request.
#pragma once

#include "draft_count.cuh"
#include "program.cuh"

namespace monolane {

// To remember, all blocks of the context run. The layers then make their keys and values from what the last one sent.
template <class TheContext, class TheLayers>
struct DrafterProgram : Repeat<1, TheContext, TheLayers> {
  using Context = TheContext;
  using Layers = TheLayers;
};

DEVICE void initialise_drafter(const Launch& launch) {
  for (int job = 0; job < COLUMNS; ++job) {
    const Speculation& speculation = launch.jobs[job].speculation;
    drafter().jobs[job] = {.rate = speculation.rate, .weight = speculation.weight};
  }
  drafter().backlog = 0;
  drafter().taps_tag = 1;
  drafter().rounds_before = 0;
}

// A column's warp sets its rows of the residual aside, or those of all streams.
DEVICE void hold_residual(const Consumer& self, int column) {
  const float* rows = HELD_STREAMS > 1 ? &streams().rows[self.warp][0][0] : shared().residual[self.warp];
  ROLLED for (int i = self.lane; i < HELD_STREAMS * LOCAL_ROWS; i += LANES) drafter().held[column][i] = rows[i];
}

// Each column that stands in the answer joins the backlog. Its taps are there already.
DEVICE void add_to_backlog(const Consumer& self) {
  const Column column = column_at<COLUMNS>(self.launch, self.warp);
  if (!AUTOREGRESSIVE || column.job >= self.launch.job_count || column.index > shared().pass.accepted[column.job])
    return;
  drafter().following[self.warp + drafter().backlog] = shared().choices[self.warp].token;
  hold_residual(self, self.warp + drafter().backlog);
}

// Whether any job has drafts in the pass that `plan_drafts` last planned.
DEVICE bool any_drafts(const Consumer& self) {
  return any_lane(self.lane < self.launch.job_count && drafter().jobs[self.lane % COLUMNS].span.count > 1);
}

// Warp 0 plans the next pass, and decides whether the backlog can wait until after it.
DEVICE void plan_pass(const Consumer& self) {
  const bool had_drafts = any_drafts(self);
  if (self.lane < COLUMNS) drafter().tokens[self.lane] = shared().pass.tokens[self.lane];
  plan_drafts(self);
  sync_warp();
  const bool is_full = drafter().backlog + 1 == 1u << self.launch.column_bits;
  drafter().is_idle = !any_drafts(self) && !had_drafts && !is_full && !shared().pass.leaves();
}

// Describes the next pass, in which a job has the span `span_of(job)` and a column the token `token_of(column)`.
template <class SpanOf, class TokenOf>
DEVICE void describe_pass(Consumer& self, PassKind kind, SpanOf span_of, TokenOf token_of) {
  PassState& pass = shared().pass;
  if (SHARED_PAGES && any_lane(pass.is_drafters())) share_pages(self);
  sync_consumers();
  if (self.warp == 0) {
    await_streamed();
    if (self.lane < self.launch.job_count) pass.spans[self.lane] = span_of(self.lane);
    if (self.lane < COLUMNS) pass.tokens[self.lane] = token_of(self.lane);
    pass.kind = kind;
    drafter().rounds_before_own = self.round;
  }
  sync_consumers();
  self.memory = {};
  self.live = live_columns(self.launch);
  self.forget_addresses();
}

template <class Drafter>
DEVICE void remember_backlog(Consumer& self, const u8* weights) {
  const auto span_of = [&](int job) {
    const u32 count = drafter().backlog + 1 + shared().pass.accepted[job];
    drafter().jobs[job].newest = (job << self.launch.column_bits) + count - 1;
    return Span{drafter().jobs[job].span.position - count, count};
  };
  describe_pass(self, PassKind::REMEMBER, span_of, [](int column) { return drafter().following[column]; });
  announce(self);
  walk<typename Drafter::Context>(weights, [&]<class Block>(const u8* own) {
    self.forget_addresses();
    if constexpr (requires { Block::remember(self, own); }) {
      Block::remember(self, own);
    } else {
      Block::template run<COLUMNS>(self, own);
    }
  });
  self.context_round = self.round;
  walk<typename Drafter::Layers>(weights + Drafter::Context::BYTES, [&]<class Block>(const u8* own) {
    self.forget_addresses();
    if constexpr (requires { Block::remember(self, own); }) Block::remember(self, own);
  });
  if (self.thread() != 0) return;
  drafter().backlog = 0;
  ++drafter().taps_tag;
}

// The first draft comes from the last position that was remembered, and each further one from the draft before it.
template <class Drafter>
DEVICE void draft_in_turn(Consumer& self, const u8* weights, u32 steps) {
  ROLLED for (u32 step = 0; step < steps; ++step) {
    const auto span_of = [&](int job) {
      drafter().step = step;
      return Span{drafter().jobs[job].span.position - 1 + step, step < drafter().jobs[job].learned};
    };
    describe_pass(self, PassKind::DRAFT, span_of,
                  [&](int column) { return drafter().tokens[(column + step) % COLUMNS]; });
    announce(self);
    if (any_lane(self.live == 1)) {
      Drafter::template run<1>(self, weights);
    } else {
      Drafter::template run<COLUMNS>(self, weights);
    }
    if (self.is_live<COLUMNS>(self.warp))
      hold_residual(self, drafter().jobs[self.warp >> self.launch.column_bits].newest);
  }
}

// A job's block of rows is its newest token, and then masks.
template <class Drafter>
DEVICE void draft_at_once(Consumer& self, const u8* weights) {
  const auto span_of = [](int job) {
    const JobDrafts& drafts = drafter().jobs[job];
    return Span{drafts.span.position, drafts.learned ? FIRST_DRAFT_ROW + drafts.learned : 0};
  };
  const auto token_of = [&](int column) {
    return column % (1 << self.launch.column_bits) == 0 ? drafter().tokens[column] : MASK_TOKEN;
  };
  describe_pass(self, PassKind::DRAFT, span_of, token_of);
  announce(self);
  Drafter::template run<COLUMNS>(self, weights);
}

// A draft that is dictated to stand in a forced answer must be the forced token.
DEVICE int token_to_verify(const Launch& launch, int column) {
  const int job = column >> launch.column_bits;
  const u32 index = column - (job << launch.column_bits);
  const JobDrafts& drafts = drafter().jobs[job];
  const int made = drafts.span.position + index - launch.jobs[job].position - 1;
  const bool is_forced = index > 0 && index < drafts.dictated && made < launch.jobs[job].forced_count;
  return is_forced ? launch.jobs[job].forced[made] : drafter().tokens[column];
}

// Takes the description of the model's next pass from `turn_over`, and leaves it with the drafts added.
template <class Drafter>
DEVICE void run_drafter(Consumer& self, const u8* weights) {
  const Launch& launch = self.launch;
  add_to_backlog(self);
  if (self.warp == 0) plan_pass(self);
  sync_consumers();
  if (any_lane(drafter().is_idle)) {
    if (self.thread() == 0) ++drafter().backlog;
  } else {
    remember_backlog<Drafter>(self, weights);
    const u32 most = uniform(most_drafts(launch));
    if constexpr (AUTOREGRESSIVE) {
      draft_in_turn<Drafter>(self, weights, most);
    } else {
      if (most > 0) draft_at_once<Drafter>(self, weights);
    }
    self.mark_work(Phase::DRAFTER);
    describe_pass(
        self, PassKind::VERIFY, [](int job) { return drafter().jobs[job].span; },
        [&](int column) { return token_to_verify(launch, column); });
    shared().logits_invalid[self.warp] = false;
  }
  if (self.thread() == 0) drafter().rounds_before = self.round;
  sync_consumers();
}

// The producer's side of whichever of the drafter's passes has been announced.
template <class Drafter, class Reader>
DEVICE void stream_drafter(Reader& reader, const u8* weights) {
  if (shared().pass.kind == PassKind::DRAFT) {
    Drafter::stream(reader, weights);
    return;
  }
  walk<typename Drafter::Context>(weights, [&]<class Block>(const u8* own) {
    if constexpr (requires { Block::stream_remembered(reader, own); }) {
      Block::stream_remembered(reader, own);
    } else {
      Block::stream(reader, own);
    }
  });
  walk<typename Drafter::Layers>(weights + Drafter::Context::BYTES, [&]<class Block>(const u8* own) {
    if constexpr (requires { Block::stream_remembered(reader, own); }) Block::stream_remembered(reader, own);
  });
}

}  // namespace monolane
