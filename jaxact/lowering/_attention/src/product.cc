#include "product.h"

namespace jaxact::attention {
namespace {

// The tiles are as large as the registers allow.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kMostVectors = 4, kMostSums = 24;
#else
constexpr int kMostVectors = 2, kMostSums = 12;
#endif

template <int R, int V, bool kHides>
JAXACT_INLINE inline void multiply_tile(const Product& p, Index row, Index column, bool adds) {
  using F = Floats<kLanes>;
  const Index a_row_stride = p.a_row_stride, a_depth_stride = p.a_depth_stride, b_pitch = p.b_pitch;
  const float *a = p.a + row * a_row_stride, *b = p.b + column;
  F sums[R][V] = {};
  for (Index k = p.depth; k > 0; --k, a += a_depth_stride, b += b_pitch) {
    F across[V];
    unroll<V>([&](int v) JAXACT_INLINE { across[v] = load<kLanes>(b + v * kLanes); });
    unroll<R>([&](int r) JAXACT_INLINE {
      const F factor = splat<kLanes>(a[r * a_row_stride]);
      unroll<V>([&](int v) JAXACT_INLINE {
        const F sum = sums[r][v] + factor * across[v];
        sums[r][v] = kHides ? (factor == 0 || across[v] == 0 ? sums[r][v] : sum) : sum;
      });
    });
  }
  const Index c_pitch = p.c_pitch;
  float* c = p.c + row * c_pitch + column;
  if (adds) {
    unroll<R * V>([&](int i) JAXACT_INLINE {
      sums[i / V][i % V] += load<kLanes>(c + i / V * c_pitch + i % V * kLanes);
    });
  }
  unroll<R * V>([&](int i) JAXACT_INLINE {
    store(c + i / V * c_pitch + i % V * kLanes, sums[i / V][i % V]);
  });
}

template <int V>
void multiply_strip(const Product& p, Index column, bool adds) {
  constexpr int kTallest = std::min(8, kMostSums / V);
  for_each_tile<kTallest, 4, 2, 1>(p.rows, [&](auto rows, Index row) JAXACT_INLINE {
    multiply_tile<decltype(rows)::value, V, false>(p, row, column, adds);
  });
}

void multiply(const Product& p, bool adds) {
  constexpr int kNextMost = kMostVectors - 1;
  for (Index column = 0; column < p.columns;) {
    const Index left = ceil_div(p.columns - column, kLanes);
    // A strip of one vector is the slowest, so none is left over where that can be helped.
    const Index vectors =
        left == kMostVectors + 1 ? kNextMost : std::min<Index>(left, kMostVectors);
    if (vectors == kMostVectors) {
      multiply_strip<kMostVectors>(p, column, adds);
    } else if (vectors == kNextMost) {
      multiply_strip<kNextMost>(p, column, adds);
    } else if (vectors == 2) {
      multiply_strip<2>(p, column, adds);
    } else {
      multiply_strip<1>(p, column, adds);
    }
    column += vectors * kLanes;
  }
}

}  // namespace

void assign(const Product& product) { multiply(product, false); }

void accumulate(const Product& product, bool finite) {
  if (finite) return multiply(product, true);
  for (Index column = 0; column < product.columns; column += kLanes) {
    for_each_tile<4, 1>(product.rows, [&](auto rows, Index row) JAXACT_INLINE {
      multiply_tile<decltype(rows)::value, 1, true>(product, row, column, true);
    });
  }
}

}  // namespace jaxact::attention
