// Reads the listing that ptx.py makes of a kernel. The instructions that join lanes are here too.
#pragma once

#include "access.h"
#include "arithmetic.h"

enum class Shuffle { UP, DOWN, BUTTERFLY, INDEX };

// The operands are the result, whether its lane was in range, the value, the distance or lane,
// the segments and the members.
template <Shuffle mode>
void shuffle(Warp& warp, const Instruction& in) {
  const Lanes &values = warp[in.operands[2]], &steps = warp[in.operands[3]];
  u32 segments = warp[in.operands[4]][*each(warp.active)];
  int segment_mask = segments >> 8 & 31;
  Lanes results, in_range;
  for (int lane = 0; lane < WARP; lane++) {
    int step = steps[lane] & 31;
    int bound = (lane & segment_mask) | (segments & 31 & ~segment_mask);
    int source = mode == Shuffle::UP          ? lane - step
                 : mode == Shuffle::DOWN      ? lane + step
                 : mode == Shuffle::BUTTERFLY ? lane ^ step
                                              : (lane & segment_mask) | (step & ~segment_mask);
    in_range[lane] = mode == Shuffle::UP ? source >= bound : source <= bound;
    results[lane] = values[in_range[lane] ? source : lane];
  }
  warp.write(in.operands[0], results);
  warp.write(in.operands[1], in_range);
}

template <class Verdict>
Handler vote(Verdict) {
  return [](Warp& warp, const Instruction& in) {
    u32 votes = warp.ballot(in.operands[1]);
    const Lanes& members = warp[in.operands[2]];
    for (int lane : each(warp.active)) {
      u32 voters = members[lane] & warp.active;
      warp.registers[in.operands[0]][lane] = Verdict{}(votes & voters, voters);
    }
  };
}

// The last operand of each of these is the mask of the lanes that take part.
inline Handler decode_warp_level(Opcode& op) {
  if (op.name == "shfl") {
    if (op.take("up")) return shuffle<Shuffle::UP>;
    if (op.take("down")) return shuffle<Shuffle::DOWN>;
    if (op.take("bfly")) return shuffle<Shuffle::BUTTERFLY>;
    if (op.take("idx")) return shuffle<Shuffle::INDEX>;
  } else if (op.name == "vote") {
    if (op.take("ballot")) return vote([](u32 ayes, u32) { return ayes; });
    if (op.take("any")) return vote([](u32 ayes, u32) { return ayes != 0; });
    if (op.take("all")) return vote([](u32 ayes, u32 voters) { return ayes == voters; });
  } else if (op.take("warp")) {
    return [](Warp& warp, const Instruction&) { race_clock.sync_warp(warp.first_thread / WARP); };
  }
  return nullptr;
}

inline Handler decode(Opcode& op, Instruction& in, Kernel& kernel) {
  const std::string& name = op.name;
  auto control = [&](Flow flow) -> Handler {
    op.take("uni");
    in.flow = flow;
    return [](Warp&, const Instruction&) {};
  };
  if (name == "bra") return control(Flow::BRANCH);
  if (name == "ret" || name == "exit") return control(Flow::EXIT);
  if (name == "trap") {
    in.flow = Flow::EXIT;
    return [](Warp& warp, const Instruction& in) { warp.launch.fail("trap", in); };
  }
  if (op.take("sync")) {
    if ((name == "bar" || name == "barrier") && op.modifiers.empty()) {
      return control(Flow::BLOCK_SYNC);
    }
    in.flow = Flow::WARP_SYNC;
    return decode_warp_level(op);
  }
  if (name == "ld" || name == "st" || name == "atom") return decode_access(op, in);
  if (name == "cvta") return decode_address_conversion(op);
  if (name == "isspacep" && op.take("global")) {
    return lanewise([](u64 a) { return (a >> WINDOW_BITS) - SHARED >= FIRST_ALLOCATION - SHARED; });
  }
  return decode_arithmetic(op, in, kernel);
}

template <class T>
T read(std::istream& listing) {
  T value;
  listing >> value;
  return value;
}

// Throws the opcode that it does not know.
inline void read_instruction(std::istream& listing, Kernel& kernel) {
  Instruction in;
  std::string text;
  listing >> in.line >> text >> in.guard >> in.is_negated >> in.offset >> in.n_operands;
  for (int i = 0; i < in.n_operands; i++) listing >> in.operands[i];
  Opcode op(text);
  try {
    in.run = decode(op, in, kernel);
  } catch (const std::invalid_argument&) {  // no handler for its type
  }
  if (!in.run || !op.modifiers.empty()) throw std::invalid_argument(text);
  kernel.code.push_back(in);
}

inline std::unique_ptr<Kernel> read_kernel(std::istream& listing) {
  auto kernel = std::make_unique<Kernel>();
  listing >> kernel->name >> kernel->is_own >> kernel->n_registers >> kernel->max_threads;
  listing >> kernel->static_shared_bytes >> kernel->local_bytes;
  kernel->parameters.resize(read<int>(listing));
  for (auto& [offset, size] : kernel->parameters) listing >> offset >> size;
  kernel->constant_memory.resize(read<int>(listing));
  for (u8& byte : kernel->constant_memory) byte = read<int>(listing);
  for (int n = read<int>(listing); n > 0; n--) kernel->add_constant(read<u64>(listing));
  for (int n = read<int>(listing); n > 0; n--) read_instruction(listing, *kernel);
  return kernel;
}
