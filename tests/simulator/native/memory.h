// The simulated address space, and what is remembered about each byte in order to check accesses.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

constexpr int SECTOR_BYTES = 32;
constexpr u8 POISON = 0xA5;
// Larger allocations are left untouched, so that a test can use a few pages of a vast array.
constexpr u64 MAX_POISONED_BYTES = 64 << 20;

// Zeros. A long buffer takes memory only where it is written.
template <class T>
class Buffer {
 public:
  explicit Buffer(u64 length = 0) : items(nullptr, Release{length * sizeof(T)}) {
    u64 bytes = length * sizeof(T);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (bytes > MAX_HEAP_BYTES) {
      items.reset((T*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0));
    } else if (bytes > 0) {
      items.reset((T*)calloc(bytes, 1));
    }
  }
  T* data() const { return items.get(); }
  T& operator[](u64 index) const { return items.get()[index]; }

 private:
  static constexpr u64 MAX_HEAP_BYTES = 1 << 20;
  struct Release {
    u64 bytes;
    void operator()(T* items) const {
      if (bytes > MAX_HEAP_BYTES) {
        munmap(items, bytes);
      } else {
        free(items);
      }
    }
  };
  std::unique_ptr<T, Release> items;
};

// Who touched a cell last, and when by the clock of races.h.
struct Access {
  u64 time : 50;
  u64 thread : 10;
  u64 is_atomic : 1;
  u64 by_several_lanes : 1;
  u64 by_several_warps : 1;
};

struct History {
  Access write, read;
};

// An allocation, or one of a block's own memories.
struct Region {
  static constexpr int HOST = -1;
  static constexpr u64 NEVER = ~0ull;

  u8* data = nullptr;
  u64 size = 0;
  int device = HOST;
  u64 freed_at = NEVER;  // the number of the first work that was queued after it was freed
  Buffer<u8> storage;    // empty for memory that the host registered
  Buffer<u8> is_written;

  // One for each cell of 2^cell_bits bytes: the size of the narrowest access so far.
  Buffer<History> histories;
  int cell_bits = 0;
  u64 last_access_time = 0;

  // The last launch that read, and the last that wrote, each sector.
  Buffer<u32> sector_launches;

  Region() = default;

  Region(u64 size, int device) : size(size), device(device), storage(size), is_written(size) {
    data = storage.data();
    if (size <= MAX_POISONED_BYTES) memset(data, POISON, size);
  }

  bool holds(u64 offset, u64 bytes) const { return offset <= size && bytes <= size - offset; }
};

// An address is a window's number and an offset. Each device allocation has a window of its own,
// never used again, so no overrun or stale pointer can land in another array. The host cannot
// dereference such an address. Pinned memory has its host address, below all windows.
constexpr int WINDOW_BITS = 38;
constexpr u64 WINDOW_BYTES = 1ull << WINDOW_BITS;
enum Window : u64 { SHARED = 1 << 12, LOCAL, CONSTANT, FIRST_ALLOCATION };

constexpr u64 start_of(u64 window) { return window << WINDOW_BITS; }

class AddressSpace {
 public:
  u64 allocate(u64 size, int device) {
    allocations.push_back(std::make_unique<Region>(size, device));
    return start_of(FIRST_ALLOCATION + allocations.size() - 1);
  }

  u64 allocate_pinned(u64 size) {
    auto region = std::make_unique<Region>(size, Region::HOST);
    u64 address = (u64)region->data;
    pinned[address] = std::move(region);
    return address;
  }

  void pin(u64 address, u64 size) {
    auto& region = pinned[address] = std::make_unique<Region>();
    region->data = (u8*)address;
    region->size = size;
  }

  void release(u64 address) {
    if (address < start_of(SHARED)) {
      pinned.erase(address);
    } else {
      allocations[(address >> WINDOW_BITS) - FIRST_ALLOCATION].reset();
    }
  }

  // The allocation that an address belongs to, or null. The offset may lie past its end.
  Region* find(u64 address, u64& offset) const {
    u64 index = (address >> WINDOW_BITS) - FIRST_ALLOCATION;
    if (index < allocations.size()) {
      offset = address % WINDOW_BYTES;
      return allocations[index].get();
    }
    auto after = pinned.upper_bound(address);
    if (after == pinned.begin()) return nullptr;
    auto& [start, region] = *std::prev(after);
    offset = address - start;
    return offset < region->size ? region.get() : nullptr;
  }

 private:
  std::vector<std::unique_ptr<Region>> allocations;
  std::map<u64, std::unique_ptr<Region>> pinned;
};

inline AddressSpace address_space;
