// The simulated GPU: every thread is a fiber, and a seeded scheduler looks for orders that break the kernel.
//
// A warp runs until it blocks, but now and then stalls for long; either alone misses races that the pair finds.
// Stores to other SMs and bulk copies land late and out of order. Fences and stale caches are not modelled.
#pragma once

#include <vector>

#include "platform/sim_fiber.h"
#include "platform/types.cuh"

#define HOT __attribute__((optimize("O3"), flatten))

namespace monolane::sim {

// What a thread is doing, if it is not in one of the kernel's own waits, whose codes are 0 and up.
enum Activity : int { RUNNING = -1, EXITED = -2, AT_BLOCK_BARRIER = -3, AT_WARP_OPERATION = -4 };
enum Outcome : int { COMPLETED, TRAPPED, DIVERGED, COPIES_IN_FLIGHT };

// A warp-wide instruction, given each lane's operands.
using WarpOperation = void (*)(void* const* operands);

// Something that happens later: `land(address, value)`.
struct Effect {
  void* address;
  u64 value;
  void (*land)(void* address, u64 value);
};

struct Thread {
  void* stack_pointer;
  int activity = RUNNING;
};

struct Warp {
  int sm;
  int first_thread;
  u64 stalled_until = 0;
  WarpOperation operation = nullptr;
  int arrived = 0;
  void* operands[LANES];
  Thread threads[LANES];
};

class Machine {
 public:
  static constexpr u64 TICK_NS = 1000;

  Warp* warp = nullptr;  // the running thread
  int lane = 0;
  u64 tick = 0;  // one a turn of a warp
  int copies_in_flight = 0;

  Machine(int sms, int threads, size_t shared_bytes, u64 seed, void (*body)(const void*), const void* arguments)
      : warps_per_sm_(threads / LANES),
        shared_bytes_(shared_bytes),
        random_(seed),
        body_(body),
        arguments_(arguments),
        warps_(sms * warps_per_sm_),
        barrier_arrivals_(2 * sms),
        shared_(sms * shared_bytes / 16, Vec{~0u, ~0u, ~0u, ~0u}),  // NaN in every float type
        stacks_(new u8[sms * threads * STACK_BYTES]),
        calendar_(MAX_DELAY * warps_.size() + 2),
        last_due_(1 << ADDRESS_BITS) {
    for (int index = 0; index < sms * threads; ++index) {
      Warp& owner = warps_[index / LANES];
      owner.sm = index / threads;
      owner.first_thread = index % threads / LANES * LANES;
      owner.threads[index % LANES].stack_pointer = new_fiber(stacks_ + (index + 1) * STACK_BYTES, start);
    }
  }

  ~Machine() { delete[] stacks_; }

  // Runs to the end, and leaves in `activities` what each thread was doing then.
  HOT Outcome run(int* activities) {
    current = this;
    for (; outcome_ == COMPLETED && exited_ < warps_.size() * LANES; ++tick) {
      land();
      warp = &warps_[random(warps_.size())];
      if (warp->stalled_until <= tick) take_turn();
    }
    if (outcome_ == COMPLETED && copies_in_flight > 0) outcome_ = COPIES_IN_FLIGHT;
    for (const u64 end = tick + calendar_.size(); tick < end; ++tick) land();
    for (const Warp& each : warps_) {
      for (const Thread& thread : each.threads) *activities++ = thread.activity;
    }
    return outcome_;
  }

  u8* shared_memory() { return reinterpret_cast<u8*>(shared_.data()) + warp->sm * shared_bytes_; }

  u64 random(u64 below) {
    random_ = random_ * 6364136223846793005ull + 1442695040888963407ull;
    return (random_ >> 32) * below >> 32;
  }

  // Does `effect` a little later, or now and then much later. Effects on one address keep their order.
  void later(Effect effect) {
    u64& due = last_due_[reinterpret_cast<u64>(effect.address) * 0x9e3779b97f4a7c15ull >> (64 - ADDRESS_BITS)];
    const u64 wanted = tick + 1 + random(warps_.size() * (random(32) ? 2 : MAX_DELAY));
    if (wanted > due) due = wanted;
    calendar_[due % calendar_.size()].push_back(effect);
  }

  // Now and then stalls the warp for as long as whole layers take: other GPUs keep no step with this one.
  void maybe_fall_behind() {
    if (random(4096) == 0) warp->stalled_until = tick + random(warps_.size() * 4000);
  }

  // Gives way to the others. A thread in one of the kernel's waits tries again on its warp's next turn.
  void suspend(int activity) {
    Thread& thread = warp->threads[lane];
    thread.activity = activity;
    monolane_switch(&thread.stack_pointer, scheduler_);
  }

  void abort(Outcome outcome) {
    outcome_ = outcome;
    suspend(warp->threads[lane].activity);
  }

  // Waits for the warp's other lanes. The last to come carries the operation out.
  void together(WarpOperation operation, void* operands) {
    if (warp->arrived > 0 && warp->operation != operation) abort(DIVERGED);
    warp->operation = operation;
    warp->operands[lane] = operands;
    if (++warp->arrived < LANES) return suspend(AT_WARP_OPERATION);
    operation(warp->operands);
    warp->arrived = 0;
    for (Thread& thread : warp->threads) thread.activity = RUNNING;
    if (random(STALL_ODDS) == 0) stall();
    suspend(RUNNING);
  }

  // A barrier for the first `threads` threads of the SM.
  void barrier(int id, int threads) {
    int& arrived = barrier_arrivals_[2 * warp->sm + id];
    if (++arrived < threads) return suspend(AT_BLOCK_BARRIER);
    arrived = 0;
    for (int index = 0; index < threads; ++index) {
      warps_[warp->sm * warps_per_sm_ + index / LANES].threads[index % LANES].activity = RUNNING;
    }
    suspend(RUNNING);
  }

  int block_threads() const { return warps_per_sm_ * LANES; }

  static inline Machine* current = nullptr;

 private:
  static constexpr size_t STACK_BYTES = 32 * 1024 + 192;  // the odd end spreads the stacks over the cache's sets
  static constexpr int STALL_ODDS = 256;
  static constexpr int MAX_DELAY = 40;     // of an effect, in turns of every warp
  static constexpr int ADDRESS_BITS = 16;  // addresses with the same hash keep their order too

  static void start() {
    current->body_(current->arguments_);
    ++current->exited_;
    current->suspend(EXITED);
  }

  void stall() {
    const u64 until = tick + 1 + random(warps_.size() * (random(8) ? 8 : 100));
    if (until > warp->stalled_until) warp->stalled_until = until;
  }

  // Runs the warp's lanes, from a random one on, until none can go further. Those that wait try again until one fails.
  void take_turn() {
    if (random(STALL_ODDS / 8) == 0) stall();
    const int first = random(LANES);
    for (bool again = true, retry = true; again && warp->stalled_until <= tick; retry = false) {
      again = false;
      for (int step = 0; step < LANES && outcome_ == COMPLETED; ++step) {
        lane = (first + step) % LANES;
        Thread& thread = warp->threads[lane];
        if (thread.activity != RUNNING && !(retry && thread.activity >= 0)) continue;
        const int before = thread.activity;
        monolane_switch(&scheduler_, thread.stack_pointer);
        if (before >= 0 && thread.activity == before) retry = false;
        again = true;
      }
    }
  }

  void land() {
    std::vector<Effect>& due = calendar_[tick % calendar_.size()];
    for (const Effect& effect : due) effect.land(effect.address, effect.value);
    due.clear();
  }

  const int warps_per_sm_;
  const size_t shared_bytes_;
  u64 random_;
  void (*const body_)(const void*);
  const void* const arguments_;
  std::vector<Warp> warps_;
  std::vector<int> barrier_arrivals_;
  std::vector<Vec> shared_;
  u8* const stacks_;
  std::vector<std::vector<Effect>> calendar_;  // by the tick at which they land
  std::vector<u64> last_due_;
  void* scheduler_ = nullptr;
  size_t exited_ = 0;
  Outcome outcome_ = COMPLETED;
};

inline Machine& machine() { return *Machine::current; }

}  // namespace monolane::sim
