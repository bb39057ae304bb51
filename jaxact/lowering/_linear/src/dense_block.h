// One block of a dense layer's product: some rows by some columns, summed over some terms.
#pragma once

#include "few_rows.h"

namespace jaxact::linear {

struct Factors {
  matrix::Stored x, weights;
  const Scales* scales;  // Or null.
};

// How a product is computed. It sets the order of the sums, so all blocks have the same.
struct Method {
  const matrix::Tile* tile;
  bool is_in_place;  // Whether few_rows.h takes all that it can of the weights.
  Index pass_words;  // Up to kPassWords.
};

inline constexpr Index kBlockRows = 48 * matrix::kRows;  // The most that a block may have.
// And the most of a row of weights that are read in place.
inline constexpr Index kLongRowBytes = 16 << 10;
// A tile sums up to this many words before it adds them to the block. That bounds the rounding
// error too.
inline constexpr Index kPassWords = 256;

// The words of scratch space for the packed rows of x, and for one packed panel.
Index packed_x_words(Index rows, Index terms);
inline Index packed_panel_words(Index terms) {
  return std::min(terms, kPassWords) * matrix::kMostColumns;
}

struct DenseBlock {
  Range rows, columns, terms;
  const float* bias;  // For its columns, or null.
  float* sums;
  Index sums_pitch;
  float *packed_x, *packed_panel;
};

// Sets the block's sums to its part of the product, plus any bias.
void compute_block(const Factors& factors, Method method, const DenseBlock& block);

}  // namespace jaxact::linear
