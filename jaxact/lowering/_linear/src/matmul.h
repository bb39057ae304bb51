// A matrix product of rows, read in place through a table of offsets, by a packed panel of columns.
#pragma once

#include "_activations/src/epilogue.h"
#include "pairs.h"

namespace jaxact::linear {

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
inline constexpr float kZeros[kMostColumns] = {};

// Consecutive terms of the product: term i pairs `row[offsets[i]]` with panel row `first + i`.
struct Terms {
  const Index* offsets;
  Index first, count;
  Index skipped = 0;  // Of a narrow product: the first lanes, which an earlier term has too.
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
  Arithmetic arithmetic = Arithmetic::kFloats;
  // For the last pass over an output. Its channels count from the panel's first.
  Epilogue epilogue = {};
};

void multiply(const Product& p, Index rows);

// With so few columns most lanes would idle, so the vectors run along the terms instead. A term is
// then kLanes adjacent values of a row, and a row of the panel is a vector for each column.
constexpr Index kFewColumns = std::min(kLanes / 2, 4);

void multiply_narrow(const Product& p, Index rows);

}  // namespace jaxact::linear
