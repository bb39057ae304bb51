// The one small matrix product of which attention is made, on the matrix core's tiles.
#pragma once

#include "_native/src/simd.h"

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

void assign(const Product& product);

// Adds the product to c. A weight of 0 must hide its value, which takes a slower loop unless all
// values are `finite`.
void accumulate(const Product& product, bool finite);

}  // namespace jaxact::attention
