// The register tiles of a matrix product. They multiply a few rows, read in place through a table
// of offsets, by a packed panel of columns.
#pragma once

#include "_native/src/simd.h"

namespace jaxact {

// The tile is kRows by kVectors, as many sums as leave registers for the operands.
#if defined(__aarch64__)
constexpr int kVectors = 4;
#else
constexpr int kVectors = kLanes == 16 ? 4 : 2;
#endif
constexpr int kRows = 6;
constexpr Index kColumns = kVectors * kLanes;
constexpr Index kMostColumns = 4 * kMostLanes;  // On any instruction set.
static_assert(kColumns <= kMostColumns);
using Lanes = Floats<kLanes>;

// Consecutive terms of the product: term i pairs `row[offsets[i]]` with panel row `first + i`.
struct Terms {
  const Index* offsets;
  Index first, count;
};

// Up to kColumns output channels of one group. Packed, its rows are whole vectors wide.
struct Panel {
  Index group, column, columns;
  Index start;  // The sum of the widths of the panels before it.
  Index width() const { return round_up(columns, kLanes); }
};

inline std::vector<Panel> make_panels(Index groups, Index per_group) {
  std::vector<Panel> panels;
  Index start = 0;
  for (Index group = 0; group < groups; ++group) {
    for (Index c = 0; c < per_group; c += kColumns) {
      panels.push_back({
          .group = group,
          .column = group * per_group + c,
          .columns = std::min(kColumns, per_group - c),
          .start = start,
      });
      start += panels.back().width();
    }
  }
  return panels;
}

// Copies a row of a panel. A call to memcpy would cost more than these few values.
JAXACT_INLINE inline void copy_columns(const float* from, Index count, float* to) {
  for_each_tile<kLanes, 4, 1>(count, [&](auto n, Index i) JAXACT_INLINE {
    store(to + i, load<decltype(n)::value>(from + i));
  });
}

JAXACT_INLINE inline void pack_row(const float* from, const Panel& panel, float* to) {
  store(to + panel.width() - kLanes, Lanes{});
  copy_columns(from, panel.columns, to);
}

// Fetches what the next block of rows reads and writes, a share before each tile of this one. It
// matters where few channels or a 1×1 window leave the product bound by memory.
struct Prefetcher {
  JAXACT_INLINE void step() {
    src.advance(src_share);
    dst.advance(dst_share);
  }

  Lookahead src{sizeof(float)}, dst{sizeof(float)};
  Index src_share = 0, dst_share = 0;
};

// A matrix product for one panel. Row r is read at `a + sources[r]` and its result goes to
// `c + targets[r]`, plus `bias` or, if that is null, plus what is there already.
struct Product {
  const float* a;
  const Index* sources;
  const Terms *terms, *terms_end;
  const float* packed;
  Index columns;
  const float* bias;
  float* c;
  const Index* targets;
  Prefetcher* ahead;
};

template <int R, int V>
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
        Lanes a = splat<kLanes>(rows[r][*offset]);
        unroll<V>([&](int v) JAXACT_INLINE { sums[r][v] += a * columns[v]; });
      });
    }
  }
  const Index columns = p.columns;
  const float* bias = p.bias;
  if (columns == V * kLanes) {
    unroll<R>([&](int r) JAXACT_INLINE {
      float* c = p.c + p.targets[first_row + r];
      const float* base = bias ? bias : c;
      unroll<V>([&](int v) JAXACT_INLINE {
        store(c + v * kLanes, sums[r][v] + load<kLanes>(base + v * kLanes));
      });
    });
    return;
  }
  float spilled[R][V * kLanes];
  unroll<R>([&](int r) JAXACT_INLINE {
    unroll<V>([&](int v) JAXACT_INLINE { store(spilled[r] + v * kLanes, sums[r][v]); });
  });
  for (int r = 0; r < R; ++r) {
    float* c = p.c + p.targets[first_row + r];
    const float* base = bias ? bias : c;
    for_each_tile<kLanes, 4, 1>(columns, [&](auto n, Index i) JAXACT_INLINE {
      constexpr int N = decltype(n)::value;
      store(c + i, load<N>(spilled[r] + i) + load<N>(base + i));
    });
  }
}

template <int V = kVectors>
void multiply(const Product& p, Index rows) {
  if constexpr (V > 1) {
    if (p.columns <= (V - 1) * kLanes) return multiply<V - 1>(p, rows);
  }
  // A single vector needs more rows to hide the latency of its additions.
  for_each_tile<V == 1 ? 8 : kRows, 4, 2, 1>(rows, [&](auto size, Index first) {
    p.ahead->step();
    multiply_tile<decltype(size)::value, V>(p, first);
  });
}

// With so few columns most lanes would idle, so the vectors run along the terms instead. A term is
// then kLanes adjacent values of a row, and a row of the panel is a vector for each column.
constexpr Index kFewColumns = std::min(kLanes / 2, 4);

template <int R, int C>
void multiply_narrow_tile(const Product& p, Index first_row) {
  const float* rows[R];
  Lanes sums[R][C] = {};
  unroll<R>([&](int r) JAXACT_INLINE { rows[r] = p.a + p.sources[first_row + r]; });
  for (const Terms* terms = p.terms; terms != p.terms_end; ++terms) {
    const float* b = p.packed + terms->first * C * kLanes;
    for (Index i = 0; i < terms->count; ++i, b += C * kLanes) {
      unroll<R>([&](int r) JAXACT_INLINE {
        const Lanes a = load<kLanes>(rows[r] + terms->offsets[i]);
        unroll<C>([&](int c) JAXACT_INLINE { sums[r][c] += a * load<kLanes>(b + c * kLanes); });
      });
    }
  }
  unroll<R * C>([&](int i) JAXACT_INLINE {
    float* c = p.c + p.targets[first_row + i / C];
    c[i % C] = sum_lanes<kLanes>(sums[i / C][i % C]) + (p.bias ? p.bias : c)[i % C];
  });
}

template <int C = kFewColumns>
void multiply_narrow(const Product& p, Index rows) {
  if constexpr (C > 1) {
    if (p.columns < C) return multiply_narrow<C - 1>(p, rows);
  }
  for_each_tile<C == 4 ? 3 : 4, 1>(rows, [&](auto size, Index first) {
    multiply_narrow_tile<decltype(size)::value, C>(p, first);
  });
}

}  // namespace jaxact
