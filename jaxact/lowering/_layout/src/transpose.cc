// Swaps the last two axes of [batch][rows][columns], which moves images between the two layouts.

#include "_native/src/simd.h"

namespace jaxact::layout {
namespace {

constexpr Index kTile = 64;  // A tile and its transpose fit in the L1 cache.

struct Matrix {
  const float* from;
  float* to;
  Index rows, columns;
};

// Transposes the tile at (`top`, `left`), and meanwhile fetches the one `down` and `right` of it.
void transpose_tile(const Matrix m, Index top, Index left, Index down, Index right) {
  const Index height = std::min(kTile, m.rows - top), width = std::min(kTile, m.columns - left);
  const float* from = m.from + top * m.columns + left;
  float* to = m.to + left * m.rows + top;
  for (Index i = 0; i < std::max(height, width); ++i) {
    for (Index j = 0; j < kTile; j += kLineFloats) {
      if (i < height && j < width) prefetch_to_l2(from + (i + down) * m.columns + right + j);
      if (i < width && j < height) prefetch_to_l2(to + (i + right) * m.rows + down + j);
    }
  }
  transpose_matrix(from, height, width, m.columns, to, m.rows);
}

// With so few rows or columns, the compiler vectorises a plain loop along the other axis.
constexpr int kFew = 4;

template <int Few = kFew>
void interleave(const Matrix m, Range part) {
  if constexpr (Few > 1) {
    if (std::min(m.rows, m.columns) < Few) return interleave<Few - 1>(m, part);
  }
  const float* __restrict from = m.from;
  float* __restrict to = m.to;
  if (m.rows == Few) {
    for (Index i = part.start; i < part.stop; ++i) {
      unroll<Few>([&](int j) JAXACT_INLINE { to[i * Few + j] = from[j * m.columns + i]; });
    }
  } else {
    for (Index i = part.start; i < part.stop; ++i) {
      unroll<Few>([&](int j) JAXACT_INLINE { to[j * m.rows + i] = from[i * Few + j]; });
    }
  }
}

void plan_transpose(Attributes& attributes, Plan& plan) {
  const Index batch = attributes.integer("batch");
  const Index rows = attributes.integer("rows"), columns = attributes.integer("columns");
  const Index elements = product({batch, rows, columns});
  const auto x = plan.operand<float>(elements);
  const auto y = plan.result<float>(elements);
  // A band spans the short axis, so that one side of it is contiguous.
  const bool tall = rows > columns;
  const bool is_thin = std::min(rows, columns) <= kFew;
  const Index length = std::max(rows, columns), width = is_thin ? kTile * kTile / kFew : kTile;
  const Index per_matrix = ceil_div(length, width), bands = batch * per_matrix;

  plan.add_stage(costly_task_count(bands, elements), [=](const Task& task) {
    const Range own = task.share(bands);
    for (Index band = own.start; band < own.stop; ++band) {
      const Index offset = band / per_matrix * rows * columns, start = band % per_matrix * width;
      const Matrix m{task[x] + offset, task[y] + offset, rows, columns};
      if (is_thin) {
        interleave(m, {start, std::min(length, start + width)});
      } else if (tall) {
        for (Index left = 0; left < columns; left += kTile)
          transpose_tile(m, start, left, kTile, 0);
      } else {
        for (Index top = 0; top < rows; top += kTile) transpose_tile(m, top, start, 0, kTile);
      }
    }
  });
}

const Kernel kTranspose("transpose", plan_transpose);

}  // namespace
}  // namespace jaxact::layout
