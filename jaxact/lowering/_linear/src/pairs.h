// Products of bfloat16 operands. Two adjacent terms share one 32-bit word, which the tables and the
// panels treat like a float, and which AVX512-BF16 multiplies in one instruction.
#pragma once

#include "_native/src/simd.h"

namespace jaxact::linear {

// How a product multiplies. A program may be loaded on another CPU than it was compiled for, so
// pairs also work without the instruction.
enum class Arithmetic { kFloats, kPairs, kEmulatedPairs };

#if defined(__AVX512F__) && !defined(JAXACT_LANES)
inline constexpr bool kMayMultiplyPairs = true;
inline bool multiplies_pairs() { return __builtin_cpu_supports("avx512bf16"); }
#else
inline constexpr bool kMayMultiplyPairs = false;
inline bool multiplies_pairs() { return false; }
#endif

inline Arithmetic arithmetic_for(bool bfloat16) {
  if (!bfloat16) return Arithmetic::kFloats;
  return multiplies_pairs() ? Arithmetic::kPairs : Arithmetic::kEmulatedPairs;
}

template <Arithmetic A>
using Known = std::integral_constant<Arithmetic, A>;

template <class F>
void with_arithmetic(Arithmetic arithmetic, F f) {
  if constexpr (kMayMultiplyPairs) {
    if (arithmetic == Arithmetic::kPairs) return f(Known<Arithmetic::kPairs>{});
  }
  if (arithmetic == Arithmetic::kFloats) return f(Known<Arithmetic::kFloats>{});
  f(Known<Arithmetic::kEmulatedPairs>{});
}

using Words = Vector<uint32_t, kLanes>;

// A word in every lane. As a float it may be subnormal, which arithmetic would flush.
JAXACT_INLINE inline Floats<kLanes> splat_word(const float* word) {
  uint32_t bits;
  std::memcpy(&bits, word, sizeof bits);
  return bit_cast<Floats<kLanes>>(splat<kLanes>(bits));
}

template <Arithmetic A>
JAXACT_INLINE inline void multiply_add(Floats<kLanes>& sum, Floats<kLanes> a, Floats<kLanes> b) {
  using Lanes = Floats<kLanes>;
  if constexpr (A == Arithmetic::kFloats) {
    sum += a * b;
  } else if constexpr (A == Arithmetic::kPairs) {
#if defined(__AVX512F__) && !defined(JAXACT_LANES)
    Lanes own = sum;
    asm("vdpbf16ps %2, %1, %0" : "+v"(own) : "v"(a), "v"(b));
    sum = own;
#endif
  } else {
    const Words x = bit_cast<Words>(a), y = bit_cast<Words>(b);
    sum += bit_cast<Lanes>(x & 0xffff0000) * bit_cast<Lanes>(y & 0xffff0000);
    sum += bit_cast<Lanes>(x << 16) * bit_cast<Lanes>(y << 16);
  }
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

}  // namespace jaxact::linear
