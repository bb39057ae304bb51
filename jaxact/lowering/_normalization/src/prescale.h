// The power of two by which a normalisation multiplies its data; portable.py explains it.
#pragma once

#include <cmath>

#include "_native/src/simd.h"

namespace jaxact {

// The inverse of the least power of two above `spread`, limited so that it is a normal float32 and
// that its product with `center` is finite.
inline double prescale_for(double spread, float center) {
  constexpr double kHeadroom = 0x1p-120;
  constexpr int64_t kMantissaBits = 52, kExponentMask = 0x7ff, kBias = 1023, kLargestExponent = 126;
  const int64_t bits = bit_cast<int64_t>(std::max(spread, std::abs(center) * kHeadroom));
  const int64_t above = (bits >> kMantissaBits & kExponentMask) - kBias + 1;
  const int64_t exponent = std::clamp(above, -kLargestExponent, kLargestExponent);
  return bit_cast<double>((kBias - exponent) << kMantissaBits);
}

}  // namespace jaxact
