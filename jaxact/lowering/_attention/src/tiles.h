// The scores, one tile at a time: a block of keys against a panel of rows.
//
// A tile is stored [key][row], so each lane of a vector has a row of its own and a softmax needs no
// reduction across lanes. The query heads that share a key head are rows of the same panels.
#pragma once

#include "bounds.h"
#include "product.h"

namespace jaxact::attention {

inline constexpr Index kTileValues = kSide * kSide;
// A block of keys is copied once for a chunk of up to this many panels.
inline constexpr Index kMostPanels = 8;

// Hands out adjacent parts of a worker's scratch space.
struct Arena {
  float* take(Index count) { return std::exchange(next, next + count); }

  float* next;
};

// Some of the rows that share a key head. All of those are called a unit.
struct Chunk {
  Index unit = 0;
  Range rows{0, 0};
};

// How units are split.
struct Chunks {
  // They shrink until there are `wanted` in all. Each copies every block that it sees, which costs
  // more than a chunk that somewhat outgrows the cache.
  Chunks(const Problem& p, Index wanted, Index floats_per_row)
      : units(p.examples * p.key_heads), unit_rows(p.queries * p.group) {
    const Index most = std::min(units * ceil_div(unit_rows, kSide) / wanted,
                                kL2Floats * 3 / 2 / product({kSide, floats_per_row}));
    per_unit = ceil_div(unit_rows, kSide * std::clamp<Index>(most, 1, kMostPanels));
    panels = ceil_div(unit_rows, kSide * per_unit);
  }

  // Under a causal mask the last rows take longest, so they go first.
  Chunk at(Index unit, Index turn) const {
    if (unit >= units || turn >= per_unit) return {};
    const Index start = (per_unit - 1 - turn) * panels * kSide;
    return {unit, {start, std::min(start + panels * kSide, unit_rows)}};
  }

  Index units, unit_rows, panels, per_unit;
};

// These add a chunk's part of an array that is laid out like the query, or like the key.
void fetch_rows(const Problem& p, Chunk chunk, const void* data, Type type, Index width,
                Fetches& fetches);
void fetch_keys(const Problem& p, Index unit, Range keys, const void* data, Type type, Index width,
                Fetches& fetches);

// The work of all products of one pass, in the units of `task_count`.
inline Index work_of(const Problem& p) {
  constexpr Index kProductsPerValue = 16;
  return product({p.rows, p.keys, ceil_div(p.width + p.value_width, kProductsPerValue) + 1});
}

struct Panel {
  // Takes the first kSide of a unit's `wanted` rows.
  void select(const Problem& p, const Task& task, const Bounds& bounds, Index unit, Range wanted);

  // Reads `queries`, by way of `by_row`. Says whether all are finite.
  bool read_queries(const Problem& p, const Task& task, Arena& arena, float* by_row);

  // Copies an operand's rows times `factor`, and their transpose. Says whether all are finite.
  bool read(const FloatOperand& operand, const Task& task, Index width, float factor, float* by_row,
            float* transposed) const;

  // Writes `transposed` times each row's factor to the rows of a result, by way of `by_row`.
  void write(float* transposed, const float* factors, Index width, float* by_row,
             float* result) const;

  Row rows[kSide];
  Index count, lanes;  // The rows, and the same rounded up to whole vectors.
  Range any_row_sees, every_row_sees;
  bool rows_share_terms;
  float* queries;     // Scaled, as [width][row].
  float tops[kSide];  // Each row's largest score, or that so far.

  // These are there if the problem has `Bounds`.
  const float* key_sizes;
  const Extremes* biases[kSide];
  float query_sizes[kSide];  // The sum of the sizes of each query's entries.
};

// The keys and values of one block, in float32.
class Block {
 public:
  Block(const Problem& p, Arena& arena)
      : key(arena.take(kSide * pitch_for(p.width))),
        value(arena.take(kSide * pitch_for(p.value_width))) {}
  static Index floats(const Problem& p) {
    return product({kSide, pitch_for(p.width) + pitch_for(p.value_width)});
  }

  void read(const Problem& p, const Task& task, Index unit, Range wanted);

  // Adds the block after this one, or else what the `next` chunk starts with. Says if it is the
  // last.
  bool fetch_next(const Problem& p, const Task& task, Index unit, Range seen, Chunk next,
                  Fetches& fetches) const;

  float *const key, *const value;
  Range keys{0, 0};
  bool finite = true;
};

class Tile {
 public:
  explicit Tile(Arena& arena)
      : scores(arena.take(kTileValues)),
        by_row(arena.take(kTileValues)),
        cap_slopes(arena.take(kTileValues)),
        factors(arena.take(kTileValues)) {}
  static constexpr Index kFloats = 4 * kTileValues;

  // Takes those of the `offered` keys, from one block, that the panel may see. False if it sees
  // none.
  bool select(const Problem& p, const Panel& panel, Range offered);

  bool has_low_bias() const { return has_low_bias_; }

  // Whether all its scores are sure to be too far below the panel's tops for any weight.
  bool has_no_weight(const Problem& p, const Panel& panel) const;

  // Computes `scores`, with -inf for the pairs ruled out, and with a soft cap `cap_slopes` if
  // asked.
  void score(const Problem& p, const Panel& panel, const Block& block, bool with_slopes,
             Fetches& fetches);

  // Computes the `factors` by which dropout multiplies the weights.
  void draw(const Problem& p, const Panel& panel);

  // Multiplies one tile by another. A 0 in either gives 0, and so hides a NaN.
  void multiply(const Panel& panel, float* values, const float* by) const;

  float* const scores;
  float* const by_row;  // Room for a tile's transpose.
  float* const cap_slopes;
  float* const factors;
  Range keys{0, 0};

  // Calls `f` with the offset of each vector.
  template <class Visit>
  JAXACT_INLINE void for_each_vector(const Panel& panel, Visit f) const {
    const Index end = keys.size() * kSide, lanes = panel.lanes;
    for (Index first = 0; first < end; first += kSide) {
      for (Index at = first; at < first + lanes; at += kLanes) f(at);
    }
  }

 private:
  bool look_at_bias(const Panel& panel);
  bool look_at_mask(const Problem& p, const Panel& panel);
  void fetch_next_terms(const Problem& p, const Panel& panel, Fetches& fetches) const;
  void apply_cap(const Problem& p, const Panel& panel, bool with_slopes);
  void add_terms(const Problem& p, const Panel& panel);
  void apply_ranges(const Panel& panel);
  void transpose_rows(const Panel& panel, float* to);  // Those in `by_row`.

  bool has_terms_ = false, has_low_bias_ = false;
};

// The blocks in which a range of keys lies: `visit(keys)`.
template <class Visit>
void for_each_block(Range keys, Visit visit) {
  for (Index start = keys.start / kSide * kSide; start < keys.stop; start += kSide) {
    visit(overlap(keys, {start, start + kSide}));
  }
}

}  // namespace jaxact::attention
