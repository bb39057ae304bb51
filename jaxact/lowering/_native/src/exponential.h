// The arithmetic of a softmax, on whole vectors.
#pragma once

#include "simd.h"

namespace jaxact {

using F = Floats<kLanes>;

// A row's maximum is raised to this, so that a row of nothing but -inf has no weights.
inline constexpr float kLeastTop = std::numeric_limits<float>::lowest();

// A row has at most one probability above this, whose derivative is taken in a form of its own.
inline constexpr float kDominant = 0.625f;

// `x - top`, where `top` is the row's maximum. +inf gives 0.
JAXACT_INLINE inline F below(F x, F top) { return x >= top ? F{} : x - top; }

// The logarithm of the least normal float32.
inline constexpr float kUnderflow = -87.34f;

// exp(x) for x <= 0, to about 1 ULP; 0 where it would be subnormal. NaN stays NaN.
JAXACT_INLINE inline F exp_nonpositive(F x) {
  // Adding 1.5 * 2**23 + 127 rounds to an integer n and leaves the exponent of 2**n in the low
  // bits.
  constexpr float kRounder = 0x1.8000fep23f;
  const F shifted = x * 0x1.715476p0f + kRounder, n = shifted - kRounder;
  const F r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
  // Taylor's series: the first term left out is below 2**-27 for |r| <= log(2) / 2.
  F p = r * (1.f / 5040) + 1.f / 720;
  for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) p = p * r + coefficient;
  const F power = bit_cast<F>(bit_cast<Vector<uint32_t, kLanes>>(shifted) << 23);
  return x < kUnderflow ? F{} : p * power;
}

// log(1 + x) for a finite x >= 0, to about 1 ULP. NaN stays NaN.
JAXACT_INLINE inline F log_of_one_plus(F x) {
  // 1 + x = 2**n * (1 + f), where 1 + f is within a factor of sqrt(2) of 1.
  using I = Ints<kLanes>;
  constexpr int32_t kRootHalf = 0x3f3504f3, kOne = 0x3f800000;
  const F sum = 1 + x;
  const I n = x == x ? (bit_cast<I>(sum) - kRootHalf) >> 23 : I{};
  const F scale = bit_cast<F>(kOne - (n << 23));
  const F f = (sum * scale - 1) + (x - (sum - 1)) * scale;
  // log(1 + f) = 2 * atanh(s) = f - s * (f - rest), by its series.
  const F s = f / (2 + f), z = s * s;
  const F rest = z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9))));
  const F power = __builtin_convertvector(n, F);
  return power * 0x1.62e4p-1f + (f - (s * (f - rest) - power * 0x1.7f7d1cp-20f));
}

}  // namespace jaxact
