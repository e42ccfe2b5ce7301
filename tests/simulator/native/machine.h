// Kernels, and the state of a launch. An instruction runs for all the lanes of a warp at once.
#pragma once

#include <array>
#include <cfenv>
#include <string>

#include "races.h"

constexpr u32 ALL_LANES = ~0u;

// A register. Narrower values are extended to 64 bits, and a predicate is 0 or 1.
struct alignas(64) Lanes : std::array<u64, WARP> {};

// ptx.py numbers the registers, and puts these first. All but the first two have an x, y and z.
enum Register { SINK, LANE_ID, THREAD_ID, BLOCK_SIZE = 5, BLOCK_ID = 8, GRID_SIZE = 11 };

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&);

enum class Flow { NEXT, BRANCH, EXIT, WARP_SYNC, BLOCK_SYNC };

struct Instruction {
  Handler run = nullptr;
  Flow flow = Flow::NEXT;
  int guard = SINK;  // or the predicate that must differ from `is_negated`
  bool is_negated = false;
  bool is_atomic = false;
  int n_operands = 0;
  int operands[9];  // a register, or the complement of a constant's index
  s64 offset = 0;   // of an address, or a branch's target
  u64 window = 0;   // that an address is relative to; 0 for global and generic ones
  u32 subnormal_mask = ~0u;  // the bits that are kept of a subnormal float32
  int rounding = FE_TONEAREST;
  int fp64_operations = 0;
  int line = 0;
};

struct Kernel {
  std::string name;
  bool is_own;  // the package's; CuPy's are checked for bounds and alignment only
  int n_registers;
  u32 max_threads;
  u32 static_shared_bytes;
  u32 max_dynamic_shared_bytes;
  u32 local_bytes;
  std::vector<std::pair<u32, u32>> parameters;  // offset in `constant_memory`, and size
  std::vector<u8> constant_memory;
  std::vector<Lanes> constants;
  std::vector<Instruction> code;

  int add_constant(u64 value) {
    constants.emplace_back().fill(value);
    return ~int(constants.size() - 1);
  }
};

// counters.py describes these.
struct Counters {
  u64 instructions, warp_instructions, fp64_operations, shared_atomics, global_atomics, barriers;
  u64 bytes_read, bytes_written, bytes_requested, host_bytes;
};

// Each fault is kept once, with the details of its first occurrence.
struct Faults {
  std::map<std::string, std::string> details;
  bool has_unreported = false;

  void add(const std::string& fault, const std::string& detail) {
    has_unreported |= details.emplace(fault, detail).second;
  }
};

inline Faults faults;

struct Launch {
  const Kernel& kernel;
  std::array<u32, 3> grid, block;
  u32 dynamic_shared_bytes;
  std::vector<u8> arguments;  // the kernel's constant memory, with its parameters filled in
  int device;
  u64 number;  // among all queued work
  bool counts_traffic;

  Counters counters = {};
  Region shared, local;
  u64 block_index = 0;
  u64 n_faults = 0;

  [[gnu::cold]] void fail(const char* what, const Instruction& at, std::string detail = "") {
    n_faults++;
    faults.add(kernel.name + ": " + what + " at PTX line " + std::to_string(at.line),
               "block " + std::to_string(block_index) + detail);
  }
};

// Lanes that are at the same instruction.
struct Path {
  int position;
  u32 lanes;
  bool is_waiting;
};

struct Warp {
  Launch& launch;
  Lanes* registers;
  const Lanes* constants;
  u32 first_thread;
  u32 live = 0;    // the lanes that have not exited
  u32 active = 0;  // those that run the current instruction
  std::vector<Path> paths;

  const Lanes& operator[](int operand) const {
    return operand >= 0 ? registers[operand] : constants[~operand];
  }

  void write(int target, const Lanes& values) {
    if (active == ALL_LANES) {
      registers[target] = values;
    } else {
      blend(registers[target].data(), values.data(), active);
    }
  }

  // The lanes in which a predicate holds.
  u32 ballot(int operand) const {
    const Lanes& values = (*this)[operand];
    u64 lanes = 0;
    for (u64 lane = 0; lane < WARP; lane++) lanes |= (values[lane] & 1) << lane;
    return lanes;
  }

 private:
  [[gnu::noinline]] static void blend(u64* __restrict to, const u64* __restrict from, u64 lanes) {
    for (u64 lane = 0; lane < WARP; lane++) {
      u64 mask = -(lanes >> lane & 1);
      to[lane] = (from[lane] & mask) | (to[lane] & ~mask);
    }
  }
};

// For `for (int lane : each(mask))`.
struct each {
  u32 lanes;
  each begin() const { return *this; }
  each end() const { return {0}; }
  int operator*() const { return __builtin_ctz(lanes); }
  void operator++() { lanes &= lanes - 1; }
  bool operator==(const each&) const = default;
};
