// The sums of some adjacent columns of one row, in registers.
#pragma once

#include "rows.h"

namespace jaxact::sparse {

// V vectors of N lanes. The last may overlap the one before, and then has the same sums there.
template <int N, int V>
class Strip {
 public:
  static constexpr Index kFloats = N * V;

  explicit Strip(Range columns) : first_(columns.start), last_(columns.stop - N) {}

  JAXACT_INLINE void clear() {
    unroll<V>([&](int v) JAXACT_INLINE { sums_[v] = Floats<N>{}; });
  }
  JAXACT_INLINE void read(const float* row) {
    unroll<V>([&](int v) JAXACT_INLINE { sums_[v] = load<N>(row + column(v)); });
  }
  JAXACT_INLINE void add(const float* row, float weight) {
    unroll<V>([&](int v) JAXACT_INLINE { sums_[v] += weight * load<N>(row + column(v)); });
  }
  JAXACT_INLINE void write(float* row) const {
    unroll<V>([&](int v) JAXACT_INLINE { store(row + column(v), sums_[v]); });
  }
  JAXACT_INLINE void fetch(const Rows& rows, Index row) const { rows.fetch(row, first_, kFloats); }

 private:
  JAXACT_INLINE Index column(int v) const { return v == V - 1 ? last_ : first_ + v * N; }

  Index first_, last_;
  Floats<N> sums_[V];
};

// Calls `f` with the smallest strip of vectors of N lanes that covers the columns.
template <int N, int V, class F>
void with_strip(Range columns, F& f) {
  if constexpr (V > 1) {
    if (columns.size() <= (V - 1) * N) return with_strip<N, V - 1>(columns, f);
  }
  f(Strip<N, V>(columns));
}

// Covers a row with strips that do not overlap.
template <class F>
void for_each_strip(Index width, F f) {
  constexpr int kMost = 8;
  if (width < 4) return with_strip<1, 3>({0, width}, f);
  if constexpr (kLanes > 4) {
    if (width < 8) return with_strip<4, 2>({0, width}, f);
  }
  if constexpr (kLanes > 8) {
    if (width < kLanes) return with_strip<8, kLanes / 8>({0, width}, f);
  }
  const Index vectors = ceil_div(width, kLanes), strips = ceil_div(vectors, kMost);
  for (Index i = 0; i < strips; ++i) {
    const Range own = split_range(vectors, strips, i);
    with_strip<kLanes, kMost>({own.start * kLanes, std::min(width, own.stop * kLanes)}, f);
  }
}

}  // namespace jaxact::sparse
