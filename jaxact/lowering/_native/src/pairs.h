// For products of bfloat16 operands, two adjacent terms share one 32-bit word. Tiles and panels
// treat it like a float, and AVX512-BF16 multiplies it in one instruction.
#pragma once

#include "widen.h"

namespace jaxact::matrix {

// A word in every lane. As a float it may be subnormal, which arithmetic would flush.
JAXACT_INLINE inline Lanes splat_word(const float* word) {
  uint32_t bits;
  std::memcpy(&bits, word, sizeof bits);
  return bit_cast<Lanes>(splat<kLanes>(bits));
}

// Writes `count` words, each of one value from `first` and one from `second`, or 0 if that is null.
JAXACT_INLINE inline void pair_up(const Bf16* first, const Bf16* second, Index count, float* to) {
  for_each_tile<kLanes, 4, 1>(count, [&](auto lanes, Index i) JAXACT_INLINE {
    constexpr int N = decltype(lanes)::value;
    using Bits = Vector<uint32_t, N>;
    const Bits high = second ? bit_cast<Bits>(load<N>(second + i)) : Bits{};
    store(to + i, bit_cast<Bits>(load<N>(first + i)) >> 16 | high);
  });
}

}  // namespace jaxact::matrix
