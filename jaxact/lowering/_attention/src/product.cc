#include "product.h"

#include "_native/src/tiles.h"

namespace jaxact::attention {
namespace {

void multiply(const Product& p, bool adds, Fetches& fetches) {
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
        .next_panels = fetches.current(),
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

void Fetches::add(const void* data, Type type, Index pitch, Range rows, Range columns) {
  constexpr Index kPace = kCacheLineBytes / 2;  // For each term of a tile.
  if (rows.size() <= 0) return;
  const matrix::Stored stored{static_cast<const char*>(data), type, pitch, true};
  // Rows that do not start on a line may reach into one more.
  const bool is_aligned = bytes_of(type, columns.size()) % kCacheLineBytes == 0;
  if (!is_aligned) columns.stop += kCacheLineBytes / bytes_of(type, 1) - 1;
  done_ = std::max(done_, added_ + 1 - kMost);
  streams_[added_++ % kMost].emplace(stored, matrix::Patch{rows, columns}, 1, kPace, kPace);
}

matrix::Stream* Fetches::current() {
  while (done_ < added_ && !streams_[done_ % kMost]->wants(0)) ++done_;
  return done_ < added_ ? &*streams_[done_ % kMost] : nullptr;
}

void assign(const Product& product, Fetches& fetches) { multiply(product, false, fetches); }

void accumulate(const Product& product, bool finite, Fetches& fetches) {
  if (finite) return multiply(product, true, fetches);
  for (Index row = 0; row < product.rows; ++row) {
    for (Index column = 0; column < product.columns; column += kLanes) {
      add_nonzero_terms(product, row, column);
    }
  }
}

}  // namespace jaxact::attention
