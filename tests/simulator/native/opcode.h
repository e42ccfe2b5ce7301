// Opcodes, and the means to turn a function of one lane's values into an instruction's handler.
#pragma once

#include <bit>
#include <sstream>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "machine.h"

// Such as "cvt.rn.f32.s64". Decoding takes its modifiers away, so that none is ignored unnoticed.
struct Opcode {
  std::string name;
  std::vector<std::string> modifiers, types;

  explicit Opcode(const std::string& text) {
    std::istringstream parts(text);
    getline(parts, name, '.');
    for (std::string part; getline(parts, part, '.');) {
      bool is_type = part == "pred" || (strchr("bsuf", part[0]) && isdigit(part[1]));
      (is_type ? types : modifiers).push_back(part);
    }
  }

  bool take(const char* modifier) { return std::erase(modifiers, modifier) > 0; }
  std::string type() const { return types.empty() ? "" : types.back(); }
  bool is_float() const { return type()[0] == 'f'; }
};

template <class T>
using Unsigned = std::make_unsigned_t<T>;

template <class T>
constexpr u32 BITS = 8 * sizeof(T);

inline u32 flushed(u32 bits, u32 subnormal_mask) {
  return bits & 0x7f800000 ? bits : bits & subnormal_mask;
}

template <class T>
T from_bits(u64 bits, u32 subnormal_mask = ~0u) {
  if constexpr (std::is_same_v<T, double>) return std::bit_cast<T>(bits);
  else if constexpr (std::is_same_v<T, float>) return std::bit_cast<T>(flushed(bits, subnormal_mask));
  else if constexpr (std::is_same_v<T, _Float16>) return std::bit_cast<T>(u16(bits));
  else return T(bits);
}

template <class T>
u64 to_bits(T value, u32 subnormal_mask = ~0u) {
  if constexpr (std::is_same_v<T, double>) return std::bit_cast<u64>(value);
  else if constexpr (std::is_same_v<T, float>) return flushed(std::bit_cast<u32>(value), subnormal_mask);
  else if constexpr (std::is_same_v<T, _Float16>) return std::bit_cast<u16>(value);
  else return u64(value);
}

// Inactive lanes are computed too, which lets the loop vectorise, so `method` must never trap.
template <auto method, class Function, class... Arguments>
void run_lanewise(Warp& warp, const Instruction& in) {
  [&]<size_t... i>(std::index_sequence<i...>) {
    const u64* sources[] = {warp[in.operands[i + 1]].data()...};
    u32 mask = in.subnormal_mask;
    Lanes results;
    for (int lane = 0; lane < WARP; lane++) {
      auto result = (Function{}.*method)(from_bits<Arguments>(sources[i][lane], mask)...);
      results[lane] = to_bits(result, mask);
    }
    warp.write(in.operands[0], results);
  }(std::index_sequence_for<Arguments...>{});
}

template <auto method, class Function, class Result, class... Arguments>
Handler handler_of(Result (Function::*)(Arguments...) const) {
  return run_lanewise<method, Function, Arguments...>;
}

// The handler that applies a lambda in each lane. Its signature gives the operands' types.
template <class Function>
Handler lanewise(Function) {
  return handler_of<&Function::operator()>(&Function::operator());
}

template <class T>
bool is_named(const std::string& type) {
  char letter = std::is_integral_v<T> ? (std::is_signed_v<T> ? 's' : 'u') : 'f';
  return (type[0] == 'b' ? 'u' : type[0]) == letter && type.substr(1) == std::to_string(BITS<T>);
}

template <class... Types>
struct Among {
  // Calls `make<T>()` for the type of that name.
  template <class Make>
  static Handler pick(const std::string& type, Make make) {
    Handler handler = nullptr;
    ((is_named<Types>(type) && (handler = make.template operator()<Types>())) || ...);
    if (!handler) throw std::invalid_argument(type);
    return handler;
  }

  // As `lanewise`, for a lambda that is a template of the opcode's type.
  template <class Function>
  static Handler apply(const Opcode& opcode, Function) {
    return pick(opcode.type(), []<class T>() {
      constexpr auto method = &Function::template operator()<T>;
      return handler_of<method>(method);
    });
  }
};

using Floats = Among<float, double>;
using Words = Among<u32, s32, u64, s64>;
using Integers = Among<u16, s16, u32, s32, u64, s64>;
using AllIntegers = Among<u8, s8, u16, s16, u32, s32, u64, s64>;
using Numbers = Among<u16, s16, u32, s32, u64, s64, float, double>;
