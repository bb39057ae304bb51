// Long sums of floats, whose totals are doubles.
#pragma once

#include "simd.h"

namespace jaxact {

// A long sum adds this many vectors in float32 before they join a double. That bounds its rounding
// error whatever its length, and converts seldom.
inline constexpr Index kBurst = 16;

// A sum that stays in float32 is taken in runs of this many terms, which are then added up. Each
// term that is added in turn can move a sum by 1e-8 of its size, all in one direction.
inline constexpr Index kLongestRun = 256;

// Sums down many columns at once take shorter bursts of rows, so that the next burst can be fetched
// without evicting this one.
inline Index rows_per_burst(Index columns) {
  constexpr Index kValuesPerBurst = 1024, kLeastRows = 4;
  return std::clamp(kValuesPerBurst / columns, kLeastRows, kBurst);
}

// A vector of N floats widened to doubles, in halves that each fill one register.
template <int N>
struct Doubles {
  static constexpr int kHalf = (N + 1) / 2;
  Vector<double, kHalf> low, high;

  JAXACT_INLINE static Doubles from(Floats<N> v) {
    if constexpr (N == 1) {
      return {splat<1>(double{v[0]}), splat<1>(0.0)};
    } else {
      return bit_cast<Doubles>(__builtin_convertvector(v, Vector<double, N>));
    }
  }
  JAXACT_INLINE static Doubles filled(double value) {
    return {splat<kHalf>(value), splat<kHalf>(N == 1 ? 0 : value)};
  }
  JAXACT_INLINE Doubles operator-(const Doubles& b) const { return {low - b.low, high - b.high}; }
  JAXACT_INLINE Doubles operator*(const Doubles& b) const { return {low * b.low, high * b.high}; }
  JAXACT_INLINE void operator+=(const Doubles& b) {
    low += b.low;
    high += b.high;
  }
  JAXACT_INLINE double operator[](int i) const { return i < kHalf ? low[i] : high[i - kHalf]; }
  JAXACT_INLINE Floats<N> rounded() const {
    if constexpr (N == 1) {
      return splat<1>(static_cast<float>(low[0]));
    } else {
      return __builtin_convertvector(bit_cast<Vector<double, N>>(*this), Floats<N>);
    }
  }
  JAXACT_INLINE double sum() const { return sum_lanes(low + high); }
};

// Two sums that are taken together, and below them the same for each lane of a vector.
struct Totals {
  void operator+=(const Totals& other) {
    a += other.a;
    b += other.b;
  }

  double a, b;
};

template <int N>
struct Sums {
  Totals totals() const { return {a.sum(), b.sum()}; }

  Doubles<N> a, b;
};

}  // namespace jaxact
