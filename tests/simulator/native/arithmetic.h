// The instructions that compute within a lane, as the PTX manual defines them.
// Each decoder returns null for an opcode that is not its own.
#pragma once

#include <cmath>
#include <limits>

#include "opcode.h"

template <class T>
using Wider = std::conditional_t<sizeof(T) == 8,
                                 std::conditional_t<std::is_signed_v<T>, __int128, __uint128_t>,
                                 std::conditional_t<std::is_signed_v<T>, s64, u64>>;

// Approximate instructions are computed exactly. The package's own kernels round theirs properly.
inline Handler decode_float(Opcode& op) {
  const std::string& name = op.name;
  op.take("approx");
  op.take("full");
  auto apply = [&](auto function) { return Floats::apply(op, function); };
  if (name == "add") return apply([]<class T>(T a, T b) { return a + b; });
  if (name == "sub") return apply([]<class T>(T a, T b) { return a - b; });
  if (name == "mul") return apply([]<class T>(T a, T b) { return a * b; });
  if (name == "div") return apply([]<class T>(T a, T b) { return a / b; });
  if (name == "fma") return apply([]<class T>(T a, T b, T c) { return std::fma(a, b, c); });
  if (name == "neg") return apply([]<class T>(T a) { return -a; });
  if (name == "abs") return apply([]<class T>(T a) { return std::abs(a); });
  if (name == "rcp") return apply([]<class T>(T a) { return 1 / a; });
  if (name == "sqrt") return apply([]<class T>(T a) { return std::sqrt(a); });
  if (name == "rsqrt") return apply([]<class T>(T a) { return 1 / std::sqrt(a); });
  if (name == "ex2") return apply([]<class T>(T a) { return std::exp2(a); });
  if (name == "lg2") return apply([]<class T>(T a) { return std::log2(a); });
  if (name == "copysign") return apply([]<class T>(T a, T b) { return std::copysign(b, a); });
  if (name == "min") {
    return apply([]<class T>(T a, T b) {
      return b != b || a < b || (a == b && std::signbit(a)) ? a : b;
    });
  }
  if (name == "max") {
    return apply([]<class T>(T a, T b) {
      return b != b || a > b || (a == b && std::signbit(b)) ? a : b;
    });
  }
  if (name == "testp") {
    if (op.take("finite")) return apply([]<class T>(T a) { return std::isfinite(a); });
    if (op.take("infinite")) return apply([]<class T>(T a) { return std::isinf(a); });
    if (op.take("notanumber")) return apply([]<class T>(T a) { return std::isnan(a); });
  }
  return nullptr;
}

inline Handler decode_integer(Opcode& op, Instruction& in, Kernel& kernel) {
  const std::string& name = op.name;
  auto apply = [&](auto function) { return Integers::apply(op, function); };
  if (name == "add") return apply([]<class T>(T a, T b) { return T(a + b); });
  if (name == "sub") return apply([]<class T>(T a, T b) { return T(a - b); });
  if (name == "neg") return apply([]<class T>(T a) { return T(-a); });
  if (name == "abs") return apply([]<class T>(T a) { return T(a < 0 ? -a : a); });
  if (name == "min") return apply([]<class T>(T a, T b) { return a < b ? a : b; });
  if (name == "max") return apply([]<class T>(T a, T b) { return a > b ? a : b; });
  if (name == "div") {
    return apply([]<class T>(T a, T b) {
      return T(b == 0 ? -1 : std::is_signed_v<T> && b == T(-1) ? -a : a / b);
    });
  }
  if (name == "rem") {
    return apply([]<class T>(T a, T b) {
      return T(b == 0 ? -1 : std::is_signed_v<T> && b == T(-1) ? 0 : a % b);
    });
  }
  if (name == "mul") in.operands[in.n_operands++] = kernel.add_constant(0);
  if (name == "mul" || name == "mad") {
    if (op.take("lo")) return apply([]<class T>(T a, T b, T c) { return T(a * b + c); });
    if (op.take("hi")) {
      return apply([]<class T>(T a, T b, T c) { return T((Wider<T>(a) * b >> BITS<T>) + c); });
    }
    if (op.take("wide")) return apply([]<class T>(T a, T b, u64 c) { return u64(a) * u64(b) + c; });
  }
  return nullptr;
}

inline u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; i++) {
    u32 selector = selectors >> 4 * i;
    u32 byte = bytes >> 8 * (selector & 7) & 255;
    result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

template <class T>
T extract_bits(T value, u8 start, u8 length) {
  if (length == 0) return 0;
  if (start >= BITS<T>) return value < 0 ? -1 : 0;
  u32 end = std::min<u32>(start + length, BITS<T>);
  return T(value << (BITS<T> - end)) >> (BITS<T> - end + start);
}

template <class T>
T insert_bits(T field, T base, u8 start, u8 length) {
  if (start >= BITS<T>) return base;
  u64 mask = (length >= 64 ? ~0ull : (1ull << length) - 1) << start;
  return (base & ~mask) | (u64(field) << start & mask);
}

template <class T>
T reverse_bits(T value) {
  u64 result = 0;
  for (u32 i = 0; i < BITS<T>; i++) result = result << 1 | (value >> i & 1);
  return result;
}

inline Handler decode_bitwise(Opcode& op) {
  const std::string& name = op.name;
  // Whoever reads a register looks only at its own type's bits, so these need no type.
  if (name == "and") return lanewise([](u64 a, u64 b) { return a & b; });
  if (name == "or") return lanewise([](u64 a, u64 b) { return a | b; });
  if (name == "xor") return lanewise([](u64 a, u64 b) { return a ^ b; });
  if (name == "not") return lanewise([](u64 a) { return ~a; });
  if (name == "shl") {
    return Integers::apply(op, []<class T>(T a, u32 n) { return T(n < BITS<T> ? a << n : 0); });
  }
  if (name == "shr") {
    return Integers::apply(op, []<class T>(T a, u32 n) {
      return T(n < BITS<T> ? a >> n : -(a < 0));
    });
  }
  if (name == "shf" && op.take("wrap")) {
    if (op.take("l")) {
      return lanewise([](u32 a, u32 b, u32 n) { return u32((u64(b) << 32 | a) << n % 32 >> 32); });
    }
    if (op.take("r")) {
      return lanewise([](u32 a, u32 b, u32 n) { return u32((u64(b) << 32 | a) >> n % 32); });
    }
  }
  if (name == "prmt") return lanewise([](u32 a, u32 b, u32 c) { return permute_bytes(a, b, c); });
  auto apply = [&](auto function) { return Words::apply(op, function); };
  if (name == "popc") return apply([]<class T>(T a) { return std::popcount(Unsigned<T>(a)); });
  if (name == "clz") return apply([]<class T>(T a) { return std::countl_zero(Unsigned<T>(a)); });
  if (name == "brev") return apply([]<class T>(T a) { return reverse_bits(a); });
  if (name == "bfe") return apply([]<class T>(T a, u8 b, u8 c) { return extract_bits(a, b, c); });
  if (name == "bfi") {
    return apply([]<class T>(T a, T b, u8 c, u8 d) { return insert_bits(a, b, c, d); });
  }
  if (name == "bfind" && op.type()[0] == 'u') {
    if (op.take("shiftamt")) {
      return apply([]<class T>(T a) { return a ? std::countl_zero(Unsigned<T>(a)) : -1; });
    }
    return apply([]<class T>(T a) { return int(std::bit_width(Unsigned<T>(a))) - 1; });
  }
  return nullptr;
}

// A comparison is the set of the outcomes for which it holds.
inline Handler decode_comparison(Opcode& op, Instruction& in, Kernel& kernel) {
  enum : u64 { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
  const std::pair<std::string, u64> comparisons[] = {
      {"lt", LESS}, {"le", LESS | EQUAL}, {"gt", GREATER}, {"ge", GREATER | EQUAL},
      {"lo", LESS}, {"ls", LESS | EQUAL}, {"hi", GREATER}, {"hs", GREATER | EQUAL},
      {"eq", EQUAL}, {"ne", LESS | GREATER}, {"num", LESS | EQUAL | GREATER}, {"nan", UNORDERED},
  };
  if (in.n_operands != 3) return nullptr;
  u64 holds = 0;
  for (auto& [name, outcomes] : comparisons) {
    if (op.take(name.c_str())) holds = outcomes;
    if (op.take((name + "u").c_str())) holds = outcomes | UNORDERED;
  }
  in.operands[in.n_operands++] = kernel.add_constant(holds);
  return Numbers::apply(op, []<class T>(T a, T b, u64 holds) {
    return holds >> (u64(a == b) + 2 * u64(a > b) + 3 * u64((a != a) | (b != b))) & 1;
  });
}

// Conversions to an integer saturate.
template <class To, class From>
To float_to_integer(From value) {
  using Limits = std::numeric_limits<To>;
  if (value != value) return sizeof(To) == 8 || sizeof(From) == 8 ? 1ull << (BITS<To> - 1) : 0;
  double whole = std::nearbyint(double(value));
  if (whole >= double(Limits::max())) return Limits::max();
  return whole <= double(Limits::min()) ? Limits::min() : To(whole);
}

inline Handler decode_conversion(Opcode& op, Instruction& in) {
  using AllFloats = Among<_Float16, float, double>;
  static std::string to;  // a template lambda cannot capture it
  to = op.types.at(0);
  bool to_whole = false;
  for (auto [name, mode] : {std::pair{"rni", FE_TONEAREST}, {"rzi", FE_TOWARDZERO},
                            {"rmi", FE_DOWNWARD}, {"rpi", FE_UPWARD}}) {
    if (op.take(name)) to_whole = true, in.rounding = mode;
  }
  if (!op.is_float()) {
    return AllIntegers::pick(op.type(), []<class From>() {
      auto cast = []<class To>() { return lanewise([](From a) { return To(a); }); };
      return to[0] == 'f' ? AllFloats::pick(to, cast) : AllIntegers::pick(to, cast);
    });
  }
  if (to[0] != 'f') {
    return AllFloats::pick(op.type(), []<class From>() {
      return AllIntegers::pick(to, []<class To>() {
        return lanewise([](From a) { return float_to_integer<To>(a); });
      });
    });
  }
  if (to_whole) return Floats::apply(op, []<class T>(T a) { return std::nearbyint(a); });
  if (to == op.type() && op.take("sat")) {
    return Floats::apply(op, []<class T>(T a) { return a > 1 ? T(1) : a > 0 ? a : T(0); });
  }
  return AllFloats::pick(op.type(), []<class From>() {
    return AllFloats::pick(to, []<class To>() { return lanewise([](From a) { return To(a); }); });
  });
}

// `mov` between one register and a vector of narrower ones. ptx.py names the direction.
inline Handler decode_packing(Opcode& op) {
  return Integers::pick(op.type(), [&]<class T>() -> Handler {
    if (op.name == "pack") {
      return [](Warp& warp, const Instruction& in) {
        u32 width = BITS<T> / (in.n_operands - 1);
        Lanes whole = {};
        for (int i = 1; i < in.n_operands; i++) {
          const Lanes& part = warp[in.operands[i]];
          for (int lane = 0; lane < WARP; lane++) {
            whole[lane] |= (part[lane] & ~(~0ull << width)) << (i - 1) * width;
          }
        }
        warp.write(in.operands[0], whole);
      };
    }
    return [](Warp& warp, const Instruction& in) {
      int n_parts = in.n_operands - 1;
      u32 width = BITS<T> / n_parts;
      Lanes whole = warp[in.operands[n_parts]], part;
      for (int i = 0; i < n_parts; i++) {
        for (int lane = 0; lane < WARP; lane++) {
          part[lane] = whole[lane] >> i * width & ~(~0ull << width);
        }
        warp.write(in.operands[i], part);
      }
    };
  });
}

inline Handler decode_arithmetic(Opcode& op, Instruction& in, Kernel& kernel) {
  if (op.take("ftz")) in.subnormal_mask = 0x80000000;
  for (auto [name, mode] : {std::pair{"rn", FE_TONEAREST}, {"rz", FE_TOWARDZERO},
                            {"rm", FE_DOWNWARD}, {"rp", FE_UPWARD}}) {
    if (op.take(name)) in.rounding = mode;
  }
  if (op.name == "mov") return lanewise([](u64 a) { return a; });
  if (op.name == "selp") return lanewise([](u64 a, u64 b, u64 test) { return test & 1 ? a : b; });
  if (op.name == "pack" || op.name == "unpack") return decode_packing(op);

  // Signs are free. A division or a root is a reciprocal's estimate and about eight more.
  if (std::ranges::count(op.types, "f64") && op.name != "abs" && op.name != "neg") {
    in.fp64_operations = op.name == "div" || op.name == "rcp" || op.name == "sqrt" ? 9 : 1;
  }
  if (op.name == "cvt") return decode_conversion(op, in);
  if (op.name == "setp") return decode_comparison(op, in, kernel);
  if (op.is_float()) return decode_float(op);
  Handler handler = decode_bitwise(op);
  return handler ? handler : decode_integer(op, in, kernel);
}
