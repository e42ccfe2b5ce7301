// Loads, stores and atomics, each checked for bounds, alignment, initialisation and races.
#pragma once

#include "opcode.h"

// The accesses of one instruction of a warp.
class Accessor {
 public:
  Accessor(Warp& warp, const Instruction& in, Use use, int address_operand, int size)
      : warp(warp), launch(warp.launch), in(in), use(use), size(size),
        addresses(warp[address_operand]) {}

  ~Accessor() { launch.counters.bytes_requested += n_sectors * SECTOR_BYTES; }

  // Where a lane's bytes are. After a fault, that is a place where they do no harm.
  [[gnu::always_inline]] u8* locate(int lane, const void* stored = nullptr) {
    u64 address = addresses[lane] + in.offset;
    if (in.window) address = start_of(in.window) + u32(address);
    u32 thread = warp.first_thread + lane;
    u64 offset = address % WINDOW_BYTES;
    if (address & (size - 1)) return fail("misaligned access", thread, offset, nullptr);

    switch (address >> WINDOW_BITS) {
      case SHARED:
        if (!launch.shared.holds(offset, size)) {
          return fail("shared access out of bounds", thread, offset, &launch.shared);
        }
        launch.counters.shared_atomics += use == Use::ATOMIC;
        return touch(launch.shared, offset, thread, stored);
      case LOCAL:
        if (offset + size > launch.kernel.local_bytes) {
          return fail("local access out of bounds", thread, offset, nullptr);
        }
        return launch.local.data + u64(thread) * launch.kernel.local_bytes + offset;
      case CONSTANT:
        if (offset + size > launch.arguments.size()) {
          return fail("constant access out of bounds", thread, offset, nullptr);
        }
        return launch.arguments.data() + offset;
    }

    Region* region = address_space.find(address, offset);
    if (!region || region->freed_at <= launch.number) {
      return fail("access outside any live array", thread, offset, nullptr);
    }
    if (!region->holds(offset, size)) return fail("access out of bounds", thread, offset, region);
    if (region->device != launch.device && region->device != Region::HOST) {
      return fail("access to another device's memory", thread, offset, region);
    }
    if (launch.counts_traffic) count(*region, address, offset);
    return touch(*region, offset, thread, stored);
  }

 private:
  Warp& warp;
  Launch& launch;
  const Instruction& in;
  const Use use;
  const int size;
  const Lanes& addresses;
  u64 sectors[WARP];
  int n_sectors = 0;

  [[gnu::always_inline]] u8* touch(Region& region, u64 offset, u32 thread, const void* stored) {
    u8* data = region.data + offset;
    bool is_shared = &region == &launch.shared;
    if (region.device != Region::HOST) {
      u8* is_written = &region.is_written[offset];
      if (use != Use::WRITE && launch.kernel.is_own && !(is_written[0] && is_written[size - 1])) {
        fail(is_shared ? "uninitialised shared read" : "uninitialised read", thread, offset, &region);
      }
      if (use != Use::READ) memset(is_written, true, size);
    }
    if (launch.kernel.is_own) {
      bool keeps_value = stored && memcmp(data, stored, size) == 0;
      RaceCheck check(use, in.is_atomic, is_shared);
      if (auto race = check.visit(region, offset, size, thread, keeps_value)) {
        std::string memory = is_shared ? " in shared memory" : " in global memory";
        fail((race + memory).c_str(), thread, offset, &region);
      }
    }
    return data;
  }

  void count(Region& region, u64 address, u64 offset) {
    Counters& counters = launch.counters;
    counters.global_atomics += use == Use::ATOMIC;
    u64 sector = address / SECTOR_BYTES;
    if (std::find(sectors, sectors + n_sectors, sector) != sectors + n_sectors) return;
    sectors[n_sectors++] = sector;
    if (region.device == Region::HOST) {
      counters.host_bytes += SECTOR_BYTES;
      return;
    }
    if (!region.sector_launches.data()) {
      region.sector_launches = Buffer<u32>(2 * (region.size / SECTOR_BYTES + 1));
    }
    auto first_use = [&](int slot) {
      u32& last = region.sector_launches[2 * (offset / SECTOR_BYTES) + slot];
      return std::exchange(last, u32(launch.number)) != u32(launch.number) ? SECTOR_BYTES : 0;
    };
    if (use != Use::WRITE) counters.bytes_read += first_use(0);
    if (use != Use::READ) counters.bytes_written += first_use(1);
  }

  [[gnu::cold, gnu::noinline]] u8* fail(const char* what, u32 thread, u64 offset, Region* region) {
    static u8 harmless[64];
    std::string detail = ", thread " + std::to_string(thread) + ", byte " + std::to_string(offset);
    launch.fail(what, in, region ? detail + " of " + std::to_string(region->size) : detail);
    return harmless;
  }
};

// The operands are the values, then the address.
template <class T, int length>
void load(Warp& warp, const Instruction& in) {
  int address = in.operands[length];
  Accessor accessor(warp, in, Use::READ, address, length * sizeof(T));
  T values[length];
  if (address < 0 && warp[address][0] >> WINDOW_BITS == CONSTANT) {  // a parameter
    memcpy(values, accessor.locate(0), sizeof values);
    for (int i = 0; i < length; i++) {
      Lanes copies;
      copies.fill(values[i]);
      warp.write(in.operands[i], copies);
    }
    return;
  }
  for (int lane : each(warp.active)) {
    memcpy(values, accessor.locate(lane), sizeof values);
    for (int i = 0; i < length; i++) warp.registers[in.operands[i]][lane] = values[i];
  }
}

// The operands are the address, then the values.
template <class T, int length>
void store(Warp& warp, const Instruction& in) {
  Accessor accessor(warp, in, Use::WRITE, in.operands[0], length * sizeof(T));
  for (int lane : each(warp.active)) {
    T values[length];
    for (int i = 0; i < length; i++) values[i] = warp[in.operands[i + 1]][lane];
    memcpy(accessor.locate(lane, values), values, sizeof values);
  }
}

// The operands are the old value, the address and one or two arguments.
inline void run_atomic(Warp& warp, const Instruction& in, int size, u64 (*update)(u64, u64, u64)) {
  Accessor accessor(warp, in, Use::ATOMIC, in.operands[1], size);
  const Lanes &first = warp[in.operands[2]], &last = warp[in.operands[in.n_operands - 1]];
  // Hardware promises no order among the lanes, so the first of them varies.
  int start = (warp.launch.number + warp.launch.block_index) % WARP;
  for (int turn : each(std::rotr(warp.active, start))) {
    int lane = (turn + start) % WARP;
    u8* cell = accessor.locate(lane);
    u64 old = 0;
    size == 4 ? memcpy(&old, cell, 4) : memcpy(&old, cell, 8);
    u64 updated = update(old, first[lane], last[lane]);
    size == 4 ? memcpy(cell, &updated, 4) : memcpy(cell, &updated, 8);
    warp.registers[in.operands[0]][lane] = old;
  }
}

template <class Types, class Update>
Handler atomic(const Opcode& op, Update) {
  return Types::pick(op.type(), []<class T>() -> Handler {
    return [](Warp& warp, const Instruction& in) {
      run_atomic(warp, in, sizeof(T), [](u64 old, u64 a, u64 b) {
        return to_bits<T>(Update{}(from_bits<T>(old), from_bits<T>(a), from_bits<T>(b)));
      });
    };
  });
}

inline Handler decode_atomic(Opcode& op) {
  using Summable = Among<u32, s32, u64, s64, float, double>;
  if (op.take("add")) return atomic<Summable>(op, [](auto old, auto a, auto) { return old + a; });
  auto apply = [&](auto update) { return atomic<Words>(op, update); };
  if (op.take("and")) return apply([](auto old, auto a, auto) { return old & a; });
  if (op.take("or")) return apply([](auto old, auto a, auto) { return old | a; });
  if (op.take("xor")) return apply([](auto old, auto a, auto) { return old ^ a; });
  if (op.take("min")) return apply([](auto old, auto a, auto) { return std::min(old, a); });
  if (op.take("max")) return apply([](auto old, auto a, auto) { return std::max(old, a); });
  if (op.take("exch")) return apply([](auto, auto a, auto) { return a; });
  if (op.take("cas")) return apply([](auto old, auto a, auto b) { return old == a ? b : old; });
  return nullptr;
}

// Only an address in shared memory differs from its generic form.
inline Handler decode_address_conversion(Opcode& op) {
  bool to_generic = !op.take("to");
  if (op.take("shared")) {
    if (to_generic) return lanewise([](u32 a) { return start_of(SHARED) + a; });
    return lanewise([](u32 a) { return a; });
  }
  op.take("global") || op.take("local") || op.take("const") || op.take("param");
  return lanewise([](u64 a) { return a; });
}

inline Handler decode_access(Opcode& op, Instruction& in) {
  if (op.take("shared")) in.window = SHARED;
  if (op.take("local")) in.window = LOCAL;
  in.is_atomic = op.take("volatile") | op.take("relaxed") | (op.name == "atom");
  for (auto generic_or_hint : {"global", "param", "const", "nc", "gpu", "cta", "ca", "cg", "cs"}) {
    op.take(generic_or_hint);
  }
  if (op.name == "atom") return decode_atomic(op);

  int length = op.take("v4") ? 4 : op.take("v2") ? 2 : 1;
  std::string type = op.type();
  if (type[0] == 'f' || op.name == "st") type[0] = 'u';
  if (op.name == "st") {
    return Among<u8, u16, u32, u64>::pick(type, [&]<class T>() {
      return length == 4 ? store<T, 4> : length == 2 ? store<T, 2> : store<T, 1>;
    });
  }
  return AllIntegers::pick(type, [&]<class T>() {
    return length == 4 ? load<T, 4> : length == 2 ? load<T, 2> : load<T, 1>;
  });
}
