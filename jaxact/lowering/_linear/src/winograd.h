// Winograd's F(2×2, 3×3), which gives a tile of 2×2 outputs from 16 products where the direct form
// takes 36. With d for the tile's 4×4 inputs and g for the kernel,
//
//   y = Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A
//
// Summed over the input channels, each of the 16 points is a matrix product of tiles by channels.
// The matrices hold only 0, ±1 and ±1/2, so small integers stay exact.
#pragma once

#include <array>

#include "_native/src/windows.h"
#include "panels.h"

namespace jaxact::linear::winograd {

inline constexpr int kPoints = 16;
// A step takes so many tiles, by so many channels on either side. Its three arrays of points then
// stay in the L2 cache, and one point's panel in the L1 cache.
inline constexpr Index kTiles = 8 * kRows, kChannels = 64;
static_assert(kChannels % kColumns == 0);

// The distances between two points. The further line spreads them over the cache's sets.
inline constexpr Index kTilePoint = kTiles * kChannels + kLineFloats;
inline constexpr Index kKernelPoint = kChannels * kChannels + kLineFloats;

template <int N>
using Line = std::array<Lanes, N>;

// Each transform along one axis, and the transposes that the kernel's gradient needs.

JAXACT_INLINE inline Line<4> input_points(Line<4> d) {
  return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
}
JAXACT_INLINE inline Line<4> kernel_points(Line<3> g) {
  const Lanes ends = (g[0] + g[2]) * 0.5f, middle = g[1] * 0.5f;
  return {g[0], ends + middle, ends - middle, g[2]};
}
JAXACT_INLINE inline Line<2> outputs_of(Line<4> m) {
  return {m[0] + (m[1] + m[2]), (m[1] - m[2]) - m[3]};
}
JAXACT_INLINE inline Line<4> cotangent_points(Line<2> y) {
  return {y[0], y[0] + y[1], y[0] - y[1], -y[1]};
}
JAXACT_INLINE inline Line<3> taps_of(Line<4> m) {
  const Lanes middle = (m[1] + m[2]) * 0.5f;
  return {m[0] + middle, (m[1] - m[2]) * 0.5f, middle + m[3]};
}

// Applies a transform along both axes. `get(i)` and `put(i, value)` count entries row by row.
template <int From, int To, Line<To> along(Line<From>), class Get, class Put>
JAXACT_INLINE inline void transform(Get get, Put put) {
  Line<To> rows[From];
  unroll<From>([&](int y) JAXACT_INLINE {
    Line<From> row;
    unroll<From>([&](int x) JAXACT_INLINE { row[x] = get(y * From + x); });
    rows[y] = along(row);
  });
  unroll<To>([&](int x) JAXACT_INLINE {
    Line<From> column;
    unroll<From>([&](int y) JAXACT_INLINE { column[y] = rows[y][x]; });
    const Line<To> result = along(column);
    unroll<To>([&](int y) JAXACT_INLINE { put(y * To + x, result[y]); });
  });
}

// Calls `f(channel, lanes)` for the vectors of `count` channels. The last may not be full.
template <class F>
JAXACT_INLINE inline void for_each_lanes(Index count, F f) {
  Index c = 0;
  for (; c + kLanes <= count; c += kLanes) f(c, Constant<kLanes>{});
  if (c < count) f(c, count - c);
}

// Where a channel is in a point of `rows` rows that is packed as panels, for `count` channels.
struct Packing {
  JAXACT_INLINE Index operator()(Index row, Index channel) const {
    const Index start = channel / kColumns * kColumns;
    return start * rows + row * std::min(kColumns, width - start) + channel - start;
  }

  Packing(Index rows, Index count) : rows(rows), width(round_up(count, kLanes)) {}

  Index rows, width;
};

// The output pixels from (y, x) on, in image n.
struct Corner {
  Index n, y, x;
};

// A 3×3 convolution with stride 1. The transpose of one is another, with its kernel flipped.
struct Layer {
  Layer(Attributes& attributes, bool transposed) : Layer(Geometry(attributes), transposed) {
    require(attributes.integer("groups") == 1, "Winograd's form takes no groups");
    in = attributes.integer("read_per_group");
    out = attributes.integer("written_per_group");
  }

  Index src_elements() const { return product({batch, src_height, src_width, in}); }
  Index dst_elements() const { return product({batch, height, width, out}); }
  Index weights() const { return product({9, in, out}); }

  Corner corner(Index tile) const {
    return {tile / (down * across), tile / across % down * 2, tile % across * 2};
  }
  void advance(Corner& at) const {
    if ((at.x += 2) < width) return;
    at.x = 0;
    if ((at.y += 2) < height) return;
    at = {at.n + 1, 0, 0};
  }

  // Where tap (dy, dx) of an output reads, or -1 in the padding.
  JAXACT_INLINE Index source(Corner at, Index dy, Index dx) const {
    const Index y = at.y + dy - top, x = at.x + dx - left;
    if (y < 0 || y >= src_height || x < 0 || x >= src_width) return -1;
    return ((at.n * src_height + y) * src_width + x) * in;
  }
  // Where a tile's output `i` is, or -1 past the image's edge.
  JAXACT_INLINE Index target(Corner at, int i) const {
    const Index y = at.y + i / 2, x = at.x + i % 2;
    return y < height && x < width ? ((at.n * height + y) * width + x) * out : -1;
  }

  // Block `i` of the tiles, which are split evenly in whole register tiles.
  Range block(Index i) const {
    const Range own = split_range(ceil_div(tiles, kRows), blocks, i);
    return {own.start * kRows, std::min(own.stop * kRows, tiles)};
  }

  // Writes the points of some tiles' inputs as [point][tile][channel].
  template <Line<4> along(Line<4>) = input_points>
  void transform_inputs(const float* x, Range block, Range channels, float* points) const {
    Corner at = corner(block.start);
    for (Index t = 0; t < block.size(); ++t, advance(at), points += kChannels) {
      const float* pixels[kPoints];
      unroll<kPoints>([&](int i) JAXACT_INLINE {
        const Index offset = source(at, i / 4, i % 4);
        pixels[i] = offset < 0 ? kZeros : x + offset + channels.start;
      });
      for_each_lanes(channels.size(), [&](Index c, auto lanes) JAXACT_INLINE {
        transform<4, 4, along>(
            [&](int i) JAXACT_INLINE { return load_first(pixels[i] + c, lanes); },
            [&](int i, Lanes v) JAXACT_INLINE { store(points + i * kTilePoint + c, v); });
      });
    }
  }

  Index batch, src_height, src_width, height, width, top, left;
  Index down, across, tiles, blocks;
  Index in, out;  // As read and as written.

 private:
  Layer(const Geometry& g, bool transposed)
      : batch(g.batch),
        src_height((transposed ? g.outputs : g.inputs)[1]),
        src_width((transposed ? g.outputs : g.inputs)[2]),
        height((transposed ? g.inputs : g.outputs)[1]),
        width((transposed ? g.inputs : g.outputs)[2]),
        top(transposed ? 2 - g.low_padding[1] : g.low_padding[1]),
        left(transposed ? 2 - g.low_padding[2] : g.low_padding[2]),
        down(ceil_div(height, 2)),
        across(ceil_div(width, 2)),
        tiles(product({batch, down, across})),
        blocks(ceil_div(tiles, kTiles)) {
    bool fits = g.inputs[0] == 1 && g.outputs[0] == 1 && g.window[0] == 1;
    for (int axis : {1, 2}) {
      fits &= g.window[axis] == 3 && g.stride[axis] == 1 && g.dilation[axis] == 1;
    }
    require(fits, "Winograd's form needs a 3x3 window with stride 1");
  }
};

// Part `i` of `count` channels.
inline Range channel_part(Index count, Index i) {
  return {i * kChannels, std::min(count, (i + 1) * kChannels)};
}

// Multiplies each point's rows by its panels, and sets or adds to `sums`, whose rows are kChannels
// long.
struct PointProducts {
  struct Points {
    int a, packed, sums;
  };

  void operator()(Index rows, Index columns, bool adds) const {
    for (int i = 0; i < kPoints; ++i) multiply_pair({i, i, i}, rows, columns, adds);
  }

  void multiply_pair(Points at, Index rows, Index columns, bool adds) const {
    for (Index c = 0; c < columns; c += kColumns) {
      const Index width = round_up(std::min(kColumns, columns - c), kLanes);
      tile_for(Type::kF32)
          .multiply({
              .a = a + at.a * kTilePoint,
              .sources = sources,
              .terms = &terms,
              .terms_end = &terms + 1,
              .panel = packed + at.packed * packed_point + c * packed_rows,
              .panel_pitch = width,
              .rows = rows,
              .columns = width,
              .bias = adds ? nullptr : kZeros,
              .c = sums + at.sums * sums_point + c,
              .targets = {kChannels},
          });
    }
  }

  const float* a;
  Offsets sources;
  Terms terms;
  const float* packed;
  Index packed_point, packed_rows;
  float* sums;
  Index sums_point;
};

}  // namespace jaxact::linear::winograd
