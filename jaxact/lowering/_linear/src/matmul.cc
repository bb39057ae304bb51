// The register tiles of a matrix product.

#include "matmul.h"

namespace jaxact::linear {
namespace {

template <Arithmetic A, int R, int V>
void multiply_tile(const Product& p, Index first_row) {
  const float* rows[R];
  Lanes sums[R][V] = {};
  unroll<R>([&](int r) JAXACT_INLINE { rows[r] = p.a + p.sources[first_row + r]; });
  for (const Terms* terms = p.terms; terms != p.terms_end; ++terms) {
    const float* b = p.packed + terms->first * V * kLanes;
    const Index *offset = terms->offsets, *end = offset + terms->count;
#pragma GCC unroll 2
    for (; offset != end; ++offset, b += V * kLanes) {
      Lanes columns[V];
      unroll<V>([&](int v) JAXACT_INLINE { columns[v] = load<kLanes>(b + v * kLanes); });
      unroll<R>([&](int r) JAXACT_INLINE {
        const Lanes a = splat_word(rows[r] + *offset);
        unroll<V>([&](int v) JAXACT_INLINE { multiply_add<A>(sums[r][v], a, columns[v]); });
      });
    }
  }
  float* results[R];
  unroll<R>([&](int r) JAXACT_INLINE { results[r] = p.c + p.targets[first_row + r]; });
  const float* bias = p.bias;
  const Epilogue epilogue = p.epilogue;
  const Index last_lanes = p.columns - (V - 1) * kLanes;
  auto finish = [&](int v, auto lanes) JAXACT_INLINE {
    const Index c = v * kLanes;
    unroll<R>([&](int r) JAXACT_INLINE {
      sums[r][v] += load_first((bias ? bias : results[r]) + c, lanes);
    });
    if (epilogue) {
      const Lanes scale = load_first(epilogue.scale + c, lanes);
      const Lanes shift = load_first(epilogue.shift + c, lanes);
      unroll<R>([&](int r)
                    JAXACT_INLINE { sums[r][v] = epilogue.clamp(sums[r][v] * scale + shift); });
    }
  };
  unroll<V - 1>([&](int v) JAXACT_INLINE { finish(v, Constant<kLanes>{}); });
  auto write = [&](auto lanes) JAXACT_INLINE {
    finish(V - 1, lanes);
    unroll<R>([&](int r) JAXACT_INLINE {
      unroll<V - 1>([&](int v) JAXACT_INLINE { store(results[r] + v * kLanes, sums[r][v]); });
      store_first(results[r] + (V - 1) * kLanes, sums[r][V - 1], lanes);
    });
  };
  if (last_lanes == kLanes) {
    write(Constant<kLanes>{});
  } else {
    write(last_lanes);
  }
}

template <Arithmetic A, int V = kVectors>
void multiply_rows(const Product& p, Index rows) {
  if constexpr (V > 1) {
    if (p.columns <= (V - 1) * kLanes) return multiply_rows<A, V - 1>(p, rows);
  }
  auto tile = [&](auto size, Index first) {
    p.ahead->step();
    multiply_tile<A, decltype(size)::value, V>(p, first);
  };
  if constexpr (A == Arithmetic::kEmulatedPairs) {
    for_each_tile<2, 1>(rows, tile);
  } else {
    // A single vector needs more rows to hide the latency of its additions.
    for_each_tile<V == 1 ? 8 : kRows, 4, 2, 1>(rows, tile);
  }
}

template <Arithmetic A, int R, int C>
void multiply_narrow_tile(const Product& p, Index first_row) {
  const float* rows[R];
  Lanes sums[R][C] = {};
  unroll<R>([&](int r) JAXACT_INLINE { rows[r] = p.a + p.sources[first_row + r]; });
  for (const Terms* terms = p.terms; terms != p.terms_end; ++terms) {
    const float* b = p.packed + terms->first * C * kLanes;
    auto add = [&](auto keep) JAXACT_INLINE {
      for (Index i = 0; i < terms->count; ++i, b += C * kLanes) {
        unroll<R>([&](int r) JAXACT_INLINE {
          const Lanes a = keep(load<kLanes>(rows[r] + terms->offsets[i]));
          unroll<C>([&](int c) JAXACT_INLINE {
            multiply_add<A>(sums[r][c], a, load<kLanes>(b + c * kLanes));
          });
        });
      }
    };
    if (terms->skipped == 0) {
      add([](Lanes a) JAXACT_INLINE { return a; });
    } else {
      Words mask;
      for (int lane = 0; lane < kLanes; ++lane) mask[lane] = lane < terms->skipped ? 0 : ~0u;
      add([&](Lanes a) JAXACT_INLINE { return bit_cast<Lanes>(bit_cast<Words>(a) & mask); });
    }
  }
  unroll<R * C>([&](int i) JAXACT_INLINE {
    float* c = p.c + p.targets[first_row + i / C];
    const float sum = sum_lanes(sums[i / C][i % C]) + (p.bias ? p.bias : c)[i % C];
    c[i % C] = p.epilogue ? p.epilogue(splat<1>(sum), i % C)[0] : sum;
  });
}

template <Arithmetic A, int C = kFewColumns>
void multiply_narrow_rows(const Product& p, Index rows) {
  if constexpr (C > 1) {
    if (p.columns < C) return multiply_narrow_rows<A, C - 1>(p, rows);
  }
  for_each_tile<C == 4 ? 3 : 4, 1>(rows, [&](auto size, Index first) {
    multiply_narrow_tile<A, decltype(size)::value, C>(p, first);
  });
}

}  // namespace

void multiply(const Product& p, Index rows) {
  with_arithmetic(p.arithmetic, [&](auto known) { multiply_rows<known>(p, rows); });
}

void multiply_narrow(const Product& p, Index rows) {
  with_arithmetic(p.arithmetic, [&](auto known) { multiply_narrow_rows<known>(p, rows); });
}

}  // namespace jaxact::linear
