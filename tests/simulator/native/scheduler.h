// Runs a launch: one block at a time, and in it one warp at a time from barrier to barrier.
#pragma once

#include <climits>
#include <numeric>
#include <random>

#include "machine.h"

// A kernel that has gone this wrong might never end.
constexpr u64 MAX_FAULTS = 10'000;

// Paths are kept in order of position. Those that meet become one, which may then go on.
inline void add_path(Warp& warp, Path path) {
  if (!path.lanes) return;
  auto at = std::ranges::find_if(warp.paths, [&](Path p) { return p.position >= path.position; });
  if (at != warp.paths.end() && at->position == path.position) {
    *at = {path.position, at->lanes | path.lanes, false};
  } else {
    warp.paths.insert(at, path);
  }
}

// Whether all the lanes that a shuffle or vote names have come to it.
inline bool has_all_members(Warp& warp, const Instruction& in) {
  u32 members = warp[in.operands[in.n_operands - 1]][*each(warp.active)];
  if (members & ~warp.live && warp.launch.kernel.is_own) {
    warp.launch.fail("a warp waits for a lane that has exited", in);
  }
  return (members & warp.live & ~warp.active) == 0;
}

// Until the path branches, waits, ends, or comes to where the next one is.
inline void run_path(Warp& warp, Path path, int next_position) {
  Counters& counters = warp.launch.counters;
  const Instruction* code = warp.launch.kernel.code.data();
  for (int position = path.position; position != next_position; position++) {
    const Instruction& in = code[position];
    warp.active = path.lanes;
    if (in.guard != SINK) warp.active &= warp.ballot(in.guard) ^ (in.is_negated ? ALL_LANES : 0);
    counters.warp_instructions++;
    counters.instructions += std::popcount(path.lanes);
    if (!warp.active) continue;

    if (in.flow == Flow::BLOCK_SYNC || (in.flow == Flow::WARP_SYNC && !has_all_members(warp, in))) {
      add_path(warp, {position, warp.active, true});
      return add_path(warp, {position + 1, path.lanes & ~warp.active, false});
    }
    counters.fp64_operations += in.fp64_operations * std::popcount(warp.active);
    if (in.rounding != FE_TONEAREST) fesetround(in.rounding);
    in.run(warp, in);
    if (in.rounding != FE_TONEAREST) fesetround(FE_TONEAREST);

    if (in.flow == Flow::BRANCH || in.flow == Flow::EXIT) {
      if (in.flow == Flow::BRANCH) add_path(warp, {int(in.offset), warp.active, false});
      if (in.flow == Flow::EXIT) warp.live &= ~warp.active;
      return add_path(warp, {position + 1, path.lanes & ~warp.active, false});
    }
  }
  add_path(warp, {next_position, path.lanes, false});
}

// Until every lane waits or has exited. The path that is furthest behind goes first, so that
// lanes which diverged catch up with each other.
inline void run_warp(Warp& warp) {
  while (warp.launch.n_faults < MAX_FAULTS) {
    auto first = std::ranges::find(warp.paths, false, &Path::is_waiting);
    if (first == warp.paths.end()) return;
    Path path = *first;
    auto next = warp.paths.erase(first);
    run_path(warp, path, next == warp.paths.end() ? INT_MAX : next->position);
  }
}

// Lets the threads past their barrier. Returns false if they have all exited, or are stuck.
inline bool release_barrier(Launch& launch, std::vector<Warp>& warps, u32 n_threads) {
  const Instruction* barrier = nullptr;
  u32 n_waiting = 0;
  for (Warp& warp : warps) {
    for (Path& path : warp.paths) {
      const Instruction& in = launch.kernel.code[path.position];
      if (!path.is_waiting) return false;  // stopped by MAX_FAULTS
      if (in.flow == Flow::WARP_SYNC) {
        launch.fail("only some lanes reach a shuffle or vote", in);
        return false;
      }
      if (barrier && barrier != &in) launch.fail("threads wait at different barriers", in);
      barrier = &in;
      n_waiting += std::popcount(path.lanes);
      path = {path.position + 1, path.lanes, false};
    }
  }
  if (!barrier) return false;
  if (n_waiting < n_threads && launch.kernel.is_own) {
    launch.fail("only some threads reach a barrier", *barrier);
  }
  race_clock.sync_block();
  launch.counters.barriers++;
  return true;
}

inline std::array<u32, 3> coordinates(u64 index, const std::array<u32, 3>& shape) {
  return {u32(index % shape[0]), u32(index / shape[0] % shape[1]), u32(index / shape[0] / shape[1])};
}

inline std::vector<Warp> make_warps(Launch& launch, u32 n_threads) {
  static std::vector<Lanes> registers;  // kept between launches, which is faster
  const Kernel& kernel = launch.kernel;
  u32 n_warps = (n_threads + WARP - 1) / WARP;
  registers.resize(std::max<u64>(registers.size(), u64(n_warps) * kernel.n_registers));
  std::vector<Warp> warps;
  for (u32 i = 0; i < n_warps; i++) {
    Lanes* own = &registers[u64(i) * kernel.n_registers];
    warps.push_back({launch, own, kernel.constants.data(), i * WARP});
    for (int lane = 0; lane < WARP; lane++) {
      own[LANE_ID][lane] = lane;
      auto thread = coordinates(i * WARP + lane, launch.block);
      for (int axis = 0; axis < 3; axis++) {
        own[THREAD_ID + axis][lane] = thread[axis];
        own[BLOCK_SIZE + axis][lane] = launch.block[axis];
        own[GRID_SIZE + axis][lane] = launch.grid[axis];
      }
    }
  }
  return warps;
}

inline void start_block(Launch& launch, std::vector<Warp>& warps, u32 n_threads) {
  race_clock.start_block();
  memset(launch.shared.data, POISON, launch.shared.size);
  memset(launch.shared.is_written.data(), false, launch.shared.size);
  auto block = coordinates(launch.block_index, launch.grid);
  for (Warp& warp : warps) {
    for (int axis = 0; axis < 3; axis++) warp.registers[BLOCK_ID + axis].fill(block[axis]);
    warp.live = ALL_LANES >> (WARP - std::min<u32>(n_threads - warp.first_thread, WARP));
    warp.paths = {{0, warp.live, false}};
  }
}

// Blocks and warps take their turns in a shuffled order, so that a result cannot rest on one.
inline void run_launch(Launch& launch) {
  const Kernel& kernel = launch.kernel;
  u32 n_threads = launch.block[0] * launch.block[1] * launch.block[2];
  launch.shared = Region(kernel.static_shared_bytes + launch.dynamic_shared_bytes, launch.device);
  launch.local = Region(u64(n_threads) * kernel.local_bytes, launch.device);
  std::vector<Warp> warps = make_warps(launch, n_threads);
  std::vector<u64> blocks(u64(launch.grid[0]) * launch.grid[1] * launch.grid[2]);
  std::vector<int> turns(warps.size());
  std::iota(blocks.begin(), blocks.end(), 0);
  std::iota(turns.begin(), turns.end(), 0);
  std::minstd_rand random(blocks.size());
  std::ranges::shuffle(blocks, random);

  race_clock.start_launch();
  for (u64 block : blocks) {
    launch.block_index = block;
    start_block(launch, warps, n_threads);
    do {
      std::ranges::shuffle(turns, random);
      for (int turn : turns) run_warp(warps[turn]);
    } while (release_barrier(launch, warps, n_threads));
  }
}
