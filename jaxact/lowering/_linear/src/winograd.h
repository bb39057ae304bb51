// Winograd's F(2×2, 3×3), which gives a tile of 2×2 outputs from 16 products where the direct form
// takes 36. With d for the tile's 4×4 inputs and g for the kernel,
//
//   y = Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A
//
// Summed over the input channels, each of the 16 points is a matrix product of tiles by channels.
// The matrices hold only 0, ±1 and ±1/2, so small integers stay exact.
#pragma once

#include <array>
#include <optional>

#include "_native/src/windows.h"
#include "panels.h"

namespace jaxact::linear::winograd {

inline constexpr int kPoints = 16;
// A step takes so many tiles, by so many channels on either side. Its three arrays of points then
// stay in the L2 cache, and one point's panel in the L1 cache.
inline constexpr Index kTiles = 8 * kRows, kChannels = 64;
static_assert(kChannels % kColumns == 0);
// A step may take a few more, to finish the batch or a row of a channels-first image.
inline constexpr Index kMostTiles = 64;

// The distances between two points. The further line spreads them over the cache's sets.
inline constexpr Index kTilePoint = kMostTiles * kChannels + kLineFloats;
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

// What a later step reads or writes: some `parts` of so many rows, each `step` after the one
// before. One point's product fetches one part.
struct Fetch {
  Stream stream(Index part) const {
    const Stored matrix{reinterpret_cast<const char*>(data + part * step), Type::kF32, pitch, true};
    return Stream(matrix, {{0, rows}, {0, length}}, 1, kStreamBytes, kStreamBytes);
  }

  const float* data;
  Index parts, step, rows, length, pitch;
};

// Multiplies each point's rows by its panels, and sets or adds to `sums`, whose rows are kChannels
// long.
struct PointProducts {
  struct Points {
    int a, packed, sums;
  };

  void operator()(Index rows, Index columns, bool adds) const {
    for (int i = 0; i < kPoints; ++i) {
      std::optional<Stream> stream;
      if (i < first_fetch.parts) {
        stream = first_fetch.stream(i);
      } else if (kPoints - 1 - i < last_fetch.parts) {
        stream = last_fetch.stream(kPoints - 1 - i);
      }
      multiply_pair({i, i, i}, rows, columns, adds, stream ? &*stream : nullptr);
    }
  }

  void multiply_pair(Points at, Index rows, Index columns, bool adds,
                     Stream* stream = nullptr) const {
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
              .next_panels = stream,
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
  // For the first and the last points.
  Fetch first_fetch = {}, last_fetch = {};
};

}  // namespace jaxact::linear::winograd
