// The matrix core: a table of register tiles, which multiply rows by a packed panel of columns.
// Dense, convolution, Winograd's form and attention bring their work into this form.
#pragma once

#include "_activations/src/epilogue.h"
#include "packers.h"

namespace jaxact::matrix {

// A tile is kRows by kVectors, as many sums as leave registers for the operands.
#if defined(__aarch64__)
constexpr int kVectors = 4;
#else
constexpr int kVectors = kLanes == 16 ? 4 : 2;
#endif
constexpr int kRows = 6;
constexpr Index kColumns = kVectors * kLanes;
constexpr Index kMostColumns = 4 * kMostLanes;  // On any instruction set.
static_assert(kColumns <= kMostColumns);
inline constexpr float kZeros[kMostColumns] = {};

// Fewer vectors leave registers for more rows, and need them to hide the latency of their
// additions.
constexpr int rows_of_tile(int vectors) { return 8 * vectors <= kRows * kVectors ? 8 : kRows; }

// Half a row of a float32 panel, so that two tiles can fetch all of another.
constexpr int kStreamBytes = std::max(kColumns * 2, kCacheLineBytes);

// With so few columns most lanes would idle, so the vectors run along the terms instead. A term is
// then kLanes adjacent words of a row, and a row of the panel is a vector for each column.
constexpr Index kFewColumns = std::min(kLanes / 2, 4);

// A run of terms: term i pairs `row[offset + i * step]` with panel row `first + i`.
struct Terms {
  // Takes in the run that follows, if the two make one.
  bool extend(const Terms& next) {
    const Index own = count == 1 ? next.offset - offset : step;
    const bool follows = next.first == first + count && next.offset == offset + count * own &&
                         (next.count == 1 || next.step == own) && skipped + next.skipped == 0;
    if (follows) *this = {offset, own, first, count + next.count};
    return follows;
  }

  Index offset, step, first, count;
  Index skipped = 0;  // With few columns: the first lanes, which an earlier term has too.
};

// Where the rows start: evenly spaced, or as a table says.
struct Offsets {
  Index operator[](Index row) const { return table ? table[row] : row * pitch; }

  Index pitch = 0;
  const Index* table = nullptr;
};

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

// A product for one panel, of up to kColumns. Row r is read at `a + sources[r]` and its result goes
// to `c + targets[r]`, plus `bias` or, if that is null, plus what is there already.
struct Product {
  const float* a;
  Offsets sources;
  const Terms *terms, *terms_end;
  const float* panel;
  Index panel_pitch;  // Each row has room for whole vectors.
  Index rows, columns;
  const float* bias;
  float* c;
  Offsets targets;
  Prefetcher* next_rows = nullptr;  // Takes a step for each tile.
  Stream* next_panels = nullptr;    // Takes one of up to kStreamBytes for each term of a tile.
  // For the last pass over an output. Its channels count from the panel's first.
  Epilogue epilogue = {};
};

// A row of the table. All have float32 sums.
struct Tile {
  Type operands;
  Index terms_per_word;
  Index rows, columns;  // Of the largest. Smaller ones take what is left over, and round alike.
  Feature needs;
  Packer* pack;
  void (*multiply)(const Product&);
  void (*multiply_few_columns)(const Product&);
};

// The best that this CPU has for float32 or bfloat16 operands.
const Tile& tile_for(Type operands);

}  // namespace jaxact::matrix
