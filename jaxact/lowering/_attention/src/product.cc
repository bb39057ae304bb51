#include "product.h"

#include "_native/src/tiles.h"

namespace jaxact::attention {
namespace {

void multiply(const Product& p, bool adds) {
  using matrix::kVectors;
  const matrix::Tile& tile = matrix::tile_for(Type::kF32);
  const matrix::Terms terms{.offset = 0, .step = p.a_depth_stride, .first = 0, .count = p.depth};
  for (Index column = 0; column < p.columns;) {
    const Index left = ceil_div(p.columns - column, kLanes);
    // A panel of one vector is the slowest, so none is left over where that can be helped.
    const Index vectors = left == kVectors + 1 ? kVectors - 1 : std::min<Index>(left, kVectors);
    tile.multiply({
        .a = p.a,
        .sources = {p.a_row_stride},
        .terms = &terms,
        .terms_end = &terms + 1,
        .panel = p.b + column,
        .panel_pitch = p.b_pitch,
        .rows = p.rows,
        .columns = vectors * kLanes,
        .bias = adds ? nullptr : matrix::kZeros,
        .c = p.c + column,
        .targets = {p.c_pitch},
    });
    column += vectors * kLanes;
  }
}

// Adds one vector of a row of c, without the terms in which either factor is 0.
void add_nonzero_terms(const Product& p, Index row, Index column) {
  Floats<kLanes> sum{};
  for (Index k = 0; k < p.depth; ++k) {
    const auto a = splat<kLanes>(p.a[row * p.a_row_stride + k * p.a_depth_stride]);
    const auto b = load<kLanes>(p.b + k * p.b_pitch + column);
    sum = a == 0 || b == 0 ? sum : sum + a * b;
  }
  float* c = p.c + row * p.c_pitch + column;
  store(c, sum + load<kLanes>(c));
}

}  // namespace

void assign(const Product& product) { multiply(product, false); }

void accumulate(const Product& product, bool finite) {
  if (finite) return multiply(product, true);
  for (Index row = 0; row < product.rows; ++row) {
    for (Index column = 0; column < product.columns; column += kLanes) {
      add_nonzero_terms(product, row, column);
    }
  }
}

}  // namespace jaxact::attention
