// The tiles for a product with so few rows that packing the weights would take longer than using
// them. They read the weights where they are, and widen them in registers.
#pragma once

#include "_native/src/tiles.h"
#include "scales.h"

namespace jaxact::linear {

// The product of some float32 rows with one patch of the weights, which is added to `sums`.
struct FewRows {
  const float* x;  // At the patch's first term.
  Index x_pitch, rows;
  matrix::Stored weights;
  matrix::Patch patch;
  const Scales* scales;  // Or null.
  float* sums;           // At the patch's first column.
  Index sums_pitch;
};

// Whether these tiles take such weights at all.
bool reads_in_place(const matrix::Stored& weights, const Scales* scales);

// What the sides of a patch must be multiples of.
struct Multiples {
  Index columns, terms;
};
Multiples in_place_multiples(const matrix::Stored& weights);

// Meanwhile it fetches the patch `next`.
void multiply_in_place(const FewRows& product, const matrix::Patch& next);

}  // namespace jaxact::linear
