// Finds accesses to one cell that no barrier orders, whichever of them happened to run first.
#pragma once

#include "memory.h"

constexpr int WARP = 32;

enum class Use { READ, WRITE, ATOMIC };

// A clock that ticks whenever something is ordered. Blocks run one after another, so the time of
// an access also tells its block. Shuffles and votes order no memory, and neither do atomics.
struct Clock {
  u64 now = 0;
  u64 launch_start = 0;
  u64 block_start = 0;
  u64 block_barrier = 0;
  u64 warp_barriers[32] = {};

  void start_launch() { launch_start = ++now; }
  void start_block() { block_start = block_barrier = ++now; }
  void sync_block() { block_barrier = ++now; }
  void sync_warp(int warp) { warp_barriers[warp] = ++now; }
};

inline Clock race_clock;

// Checks the accesses of one instruction.
class RaceCheck {
 public:
  RaceCheck(Use use, bool is_atomic, bool is_shared)
      : use(use), is_atomic(is_atomic),
        since(is_shared ? race_clock.block_start : race_clock.launch_start) {}

  // The kind of race, or null. Threads may store one and the same value without an order.
  const char* visit(Region& region, u64 offset, int size, u32 thread, bool keeps_value) const {
    if (!region.histories.data() || size < 1 << region.cell_bits) narrow(region, size);
    region.last_access_time = race_clock.now;
    const char* race = nullptr;
    u64 end = (offset + size) >> region.cell_bits;
    for (u64 cell = offset >> region.cell_bits; cell < end; cell++) {
      auto& [write, read] = region.histories[cell];
      bool after_write = is_unordered(write, thread);
      bool after_read = is_unordered(read, thread);
      if (use == Use::READ) {
        if (after_write && !(is_atomic && write.is_atomic)) race = "a read races with a write";
        note(read, thread, after_read);
      } else {
        bool commutes = write.is_atomic ? is_atomic : !is_atomic && keeps_value;
        if (after_read && !(is_atomic && read.is_atomic)) race = "a write races with a read";
        if (after_write && !commutes) race = "two writes race";
        note(write, thread, after_write);
      }
    }
    return race;
  }

 private:
  Use use;
  bool is_atomic;  // also a volatile load or store
  u64 since;  // earlier accesses are of another launch, or of another block's shared memory

  bool is_unordered(Access earlier, u32 thread) const {
    if (earlier.time < since) return false;
    if (earlier.time < race_clock.block_start) return true;
    if (earlier.time < race_clock.block_barrier) return false;
    if (earlier.by_several_warps || earlier.thread / WARP != thread / WARP) return true;
    if (earlier.time < race_clock.warp_barriers[thread / WARP]) return false;
    return earlier.by_several_lanes || earlier.thread != thread;
  }

  // One record stands for all the accesses that have no order among them.
  void note(Access& last, u32 thread, bool is_concurrent) const {
    if (is_concurrent && last.time < race_clock.block_start) {  // nothing can order that one
      last.is_atomic &= is_atomic;
      return;
    }
    bool other_warp = last.by_several_warps || last.thread / WARP != thread / WARP;
    bool all_atomic = is_atomic && (!is_concurrent || last.is_atomic);
    last = {race_clock.now, thread, all_atomic, is_concurrent, is_concurrent && other_warp};
  }

  void narrow(Region& region, int size) const {
    int bits = __builtin_ctz(size);
    u64 n_cells = region.size >> bits;
    Buffer<History> finer(n_cells + 1);
    if (region.last_access_time >= since) {
      for (u64 cell = 0; cell < n_cells; cell++) {
        finer[cell] = region.histories[cell >> (region.cell_bits - bits)];
      }
    }
    region.histories = std::move(finer);
    region.cell_bits = bits;
  }
};
