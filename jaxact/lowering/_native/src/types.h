// The types of the numbers in a buffer.
#pragma once

#include <type_traits>

#include "index.h"

namespace jaxact {

// matrix_types.py has the same numbers, for the attributes that name a type.
enum class Type {
  kF32,
  kBF16,
  kF16,
  kF8E4M3FN,
  kF8E5M2,
  kS8,
  kU8,
  kS4,  // Two to a byte, the low half first.
  kU4,
  kS32,
  kBool,
  kF64,
};

constexpr Index bits_of(Type type) {
  switch (type) {
    case Type::kF64:
      return 64;
    case Type::kF32:
    case Type::kS32:
      return 32;
    case Type::kBF16:
    case Type::kF16:
      return 16;
    case Type::kS4:
    case Type::kU4:
      return 4;
    default:
      return 8;
  }
}

// Those of `count` values, which fill whole bytes.
constexpr Index bytes_of(Type type, Index count) { return count * bits_of(type) >> 3; }

struct Bf16 {
  uint16_t bits;
};

// Any byte but 0 is true.
using Bool = uint8_t;

template <class T>
constexpr Type type_of() {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, Bf16> || std::is_same_v<T, int32_t> ||
                std::is_same_v<T, Bool> || std::is_same_v<T, double>);
  if (std::is_same_v<T, Bool>) return Type::kBool;
  if (std::is_same_v<T, double>) return Type::kF64;
  if (std::is_same_v<T, float>) return Type::kF32;
  return std::is_same_v<T, Bf16> ? Type::kBF16 : Type::kS32;
}

}  // namespace jaxact
