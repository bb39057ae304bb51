// The one small matrix product of which attention is made, on the matrix core's tiles.
#pragma once

#include <optional>

#include "_native/src/stored.h"

namespace jaxact::attention {

// c[i][j] = the sum over k of a[i][k] * b[k][j]. Entries of `a` are read one at a time, so it may
// be transposed. The rows of `b` and `c` have room for whole vectors.
struct Product {
  const float* a;
  Index a_row_stride, a_depth_stride;
  const float* b;
  Index b_pitch;
  float* c;
  Index c_pitch;
  Index rows, columns, depth;
};

// Rows that are needed soon. Those of one head lie too far apart for the hardware to fetch them in
// time, so the products do, a line at a time between their multiply-adds.
class Fetches {
 public:
  // Some `rows` of an array whose rows are `pitch` values long, and in each the `columns`.
  void add(const void* data, Type type, Index pitch, Range rows, Range columns);

  // The first that is not done, or null.
  matrix::Stream* current();

 private:
  static constexpr Index kMost = 16;

  std::optional<matrix::Stream> streams_[kMost];
  Index added_ = 0, done_ = 0;
};

void assign(const Product& product, Fetches& fetches);

// Adds the product to c. A weight of 0 must hide its value, which takes a slower loop unless all
// values are `finite`.
void accumulate(const Product& product, bool finite, Fetches& fetches);

}  // namespace jaxact::attention
