// Rows that are too short to fill the vectors are taken kLanes at a time and transposed, so that
// each lane has a row of its own.
#pragma once

#include "simd.h"

namespace jaxact {

// Up to kLanes rows as columns: vector `i` has entry `i` of each.
template <Index Longest>
class ShortRows {
  static_assert(Longest % kLanes == 0);

 public:
  JAXACT_INLINE Floats<kLanes> operator[](Index i) const {
    return load<kLanes>(values + i * kLanes);
  }
  JAXACT_INLINE void set(Index i, Floats<kLanes> column) { store(values + i * kLanes, column); }

  // The lanes from `count` on get zeros.
  template <class T>
  void read(const T* rows, Index count, Index length) {
    alignas(kCacheLineBytes) float line[kValues + 2 * kLanes];
    convert(rows, count * length, line);
    for (Index i = count * length; i < (length + 1) * kLanes; i += kLanes) {
      store(opaque(line + i), Floats<kLanes>{});
    }
    for_each_block(length, [&](auto side, Index row, Index column) JAXACT_INLINE {
      constexpr int N = decltype(side)::value;
      transpose_block<N, N>(line + row * length + column, length, values + column * kLanes + row,
                            kLanes);
    });
  }

  template <class T>
  void write(T* rows, Index count, Index length) const {
    alignas(kCacheLineBytes) float line[kValues + kLanes];
    for_each_block(length, [&](auto side, Index row, Index column) JAXACT_INLINE {
      constexpr int N = decltype(side)::value;
      transpose_block<N, N>(values + column * kLanes + row, kLanes, line + row * length + column,
                            length);
    });
    convert(line, count * length, rows);
  }

  static constexpr Index kValues = Longest * kLanes;
  alignas(kCacheLineBytes) float values[kValues];

 private:
  // Calls `f(side, row, column)` for square blocks. The last ones reach into the next row, so they
  // come first, and what they write there is then overwritten.
  template <class F>
  JAXACT_INLINE static void for_each_block(Index length, F f) {
    auto cover = [&](auto side) JAXACT_INLINE {
      for (Index column = round_up(length, side) - side; column >= 0; column -= side) {
        for (Index row = 0; row < kLanes; row += side) f(side, row, column);
      }
    };
    // Only AVX-512 interleaves whole vectors in one instruction.
    if (kLanes == 16 && length > 12) return cover(Constant<kLanes>{});
    cover(Constant<4>{});
  }
};

}  // namespace jaxact
