// The scales and zero points of narrow weights, which stand for `(stored - zero point) * scale`.
#pragma once

#include "_native/src/stored.h"

namespace jaxact::linear {

// A number for each block of the weights, which has so many terms by so many columns.
struct BlockValues {
  // Those for a term: that of column c is at `c / columns * column_stride`.
  const float* of_term(Index term) const { return data + term / terms * term_stride; }

  // Where the block that holds a term ends.
  Index end_of_block(Index term) const { return (term / terms + 1) * terms; }

  // Writes a term's number for each of some columns.
  void spread(Index term, Range wanted, float* to) const {
    const float* from = of_term(term) + wanted.start / columns * column_stride;
    if (columns == 1 && column_stride == 1) return convert(from, wanted.size(), to);
    for (Index c = wanted.start, stop = (c / columns + 1) * columns; c < wanted.stop;
         stop += columns, from += column_stride) {
      for (const Index end = std::min(stop, wanted.stop); c < end; ++c) *to++ = *from;
    }
  }

  const float* data;
  Index terms, columns;
  Index term_stride, column_stride;
};

struct Scales {
  // The terms from the first of these on that share their scales and zero points.
  Range first_run(Range terms) const {
    const Index end = std::min(scale.end_of_block(terms.start), zero.end_of_block(terms.start));
    return {terms.start, std::min(terms.stop, end)};
  }

  BlockValues scale, zero;
  bool has_zero_points;  // If not, `zero` is one 0.
};

}  // namespace jaxact::linear
