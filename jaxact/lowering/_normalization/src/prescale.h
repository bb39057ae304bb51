// The power of two by which a normalisation multiplies its data; portable.py explains it.
#pragma once

#include <cmath>

#include "_native/src/simd.h"

namespace jaxact::normalization {

// The inverse of the least power of two above `spread`, limited so that it is a normal float32 and
// that its product with `center` is finite.
// `Real` is a double, or a vector of them.
template <class Real>
JAXACT_INLINE inline Real prescale_for(Real spread, Real center) {
  using Bits = std::conditional_t<std::is_same_v<Real, double>, int64_t, decltype(spread < center)>;
  constexpr double kHeadroom = 0x1p-120, kLeast = 0x1p-127, kLargest = 0x1p125;
  constexpr int64_t kExponent = int64_t{0x7ff} << 52, kExponentOfHalf = int64_t{1022} << 52;
  constexpr int64_t kExponentOfOne = int64_t{1023} << 52;
  Real size = maximum(spread, maximum(center, -center) * kHeadroom);
  size = size < kLargest ? maximum(size, Real{} + kLeast) : Real{} + kLargest;
  return bit_cast<Real>(kExponentOfOne + kExponentOfHalf - (bit_cast<Bits>(size) & kExponent));
}

}  // namespace jaxact::normalization
