// Vectors of any width, on the vector extensions that GCC and Clang share.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "plan.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

// The sanitized build defines this away: instrumenting every inlined copy takes many minutes.
#ifndef JAXACT_INLINE
#define JAXACT_INLINE __attribute__((always_inline))
#endif

namespace jaxact {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Vector = typename VectorOf<T, N>::type;
template <int N>
using Floats = Vector<float, N>;
template <int N>
using Ints = Vector<int32_t, N>;
template <int N>
using Constant = std::integral_constant<int, N>;

template <class To, class From>
JAXACT_INLINE inline To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Subtracting zero, unlike adding it, changes no value, so it compiles to a bare broadcast.
template <int N, class T>
JAXACT_INLINE inline Vector<T, N> splat(T value) {
  return value - Vector<T, N>{};
}

template <int N, class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
JAXACT_INLINE inline Vector<T, N> load(const T* from) {
  Vector<T, N> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <int N>
JAXACT_INLINE inline Floats<N> load(const Bf16* from) {
  using Bits = Vector<uint32_t, N>;
  // GCC finds these instructions in the loop below too, but takes long over every copy of it.
#if defined(__AVX512F__)
  if constexpr (N == 16) {
    const __m512i wide = _mm512_maskz_cvtepu16_epi32(-1, bit_cast<__m256i>(load<N>(&from->bits)));
    return bit_cast<Floats<N>>(bit_cast<Bits>(wide) << 16);
  }
#elif defined(__AVX2__)
  if constexpr (N == 8) {
    const __m256i wide = _mm256_cvtepu16_epi32(bit_cast<__m128i>(load<N>(&from->bits)));
    return bit_cast<Floats<N>>(bit_cast<Bits>(wide) << 16);
  }
#endif
  Bits wide;
  for (int i = 0; i < N; ++i) wide[i] = from[i].bits;
  return bit_cast<Floats<N>>(wide << 16);
}

template <class T, class V, class = std::enable_if_t<std::is_arithmetic_v<T>>>
JAXACT_INLINE inline void store(T* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// Rounds to nearest, ties to even.
template <class V>
JAXACT_INLINE inline void store(Bf16* to, V v) {
  constexpr int N = sizeof(V) / sizeof(float);
  using Bits = Vector<uint32_t, N>;
  Bits bits = bit_cast<Bits>(v);
  bits = v == v ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  auto narrow = __builtin_convertvector(bits >> 16, Vector<uint16_t, N>);
  std::memcpy(to, &narrow, sizeof narrow);
}

// The first `count` lanes of a vector, which touch no memory beyond them. The others load as 0.

JAXACT_INLINE inline Floats<kLanes> load_first(const float* from, Constant<kLanes>) {
  return load<kLanes>(from);
}
JAXACT_INLINE inline void store_first(float* to, Floats<kLanes> v, Constant<kLanes>) {
  store(to, v);
}

JAXACT_INLINE inline Floats<kLanes> load_first(const float* from, Index count) {
#if defined(__AVX512F__) && !defined(JAXACT_LANES)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__) && !defined(JAXACT_LANES)
  return _mm256_maskload_ps(from,
                            bit_cast<__m256i>(Ints<8>{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)));
#else
  Floats<kLanes> v{};
  std::memcpy(&v, from, count * sizeof(float));
  return v;
#endif
}

JAXACT_INLINE inline void store_first(float* to, Floats<kLanes> v, Index count) {
#if defined(__AVX512F__) && !defined(JAXACT_LANES)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#else
  std::memcpy(to, &v, count * sizeof(float));
#endif
}

template <int N>
JAXACT_INLINE inline bool any_lane(Ints<N> mask) {
  int found = 0;
  for (int i = 0; i < N; ++i) found |= mask[i];
  return found;
}

// Ignores a NaN in `b`.
template <class V>
JAXACT_INLINE inline V maximum(V a, V b) {
  return b > a ? b : a;
}

// Copies lane `i` of each group of G lanes to the whole group.
template <int G, class V>
JAXACT_INLINE inline V spread_lane(V v, int i) {
  V result;
  for (size_t lane = 0; lane < sizeof(V) / sizeof(float); ++lane)
    result[lane] = v[lane / G * G + i];
  return result;
}

// Combines a vector's lanes as a tree.
template <class V, class F>
JAXACT_INLINE inline auto fold_lanes(V v, F combine) {
  using T = std::decay_t<decltype(v[0])>;
  constexpr int kHalf = sizeof(V) / sizeof(T) / 2;
  if constexpr (kHalf == 0) {
    return v[0];
  } else if constexpr (kHalf == 1) {
    return combine(v[0], v[1]);
  } else {
    Vector<T, kHalf> low, high;
    for (int i = 0; i < kHalf; ++i) {
      low[i] = v[i];
      high[i] = v[kHalf + i];
    }
    return fold_lanes(combine(low, high), combine);
  }
}

template <class V>
JAXACT_INLINE inline auto sum_lanes(V v) {
  return fold_lanes(v, [](auto a, auto b) JAXACT_INLINE { return a + b; });
}

template <class V>
JAXACT_INLINE inline auto greatest_lane(V v) {
  return fold_lanes(v, [](auto a, auto b) JAXACT_INLINE { return maximum(a, b); });
}

// Hides a pointer's origin, so that the compiler steps one register along a row instead of keeping
// (and spilling) an offset for each of its entries.
template <class T>
JAXACT_INLINE inline T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Calls `f(0)` to `f(N - 1)` as straight-line code, which keeps arrays of vectors in registers.
template <class F, int... I>
JAXACT_INLINE inline void unroll(F f, std::integer_sequence<int, I...>) {
  (f(I), ...);
}
template <int N, class F>
JAXACT_INLINE inline void unroll(F f) {
  unroll(f, std::make_integer_sequence<int, N>{});
}

// Adds each lane to its neighbour, first those of `a` and then those of `b`.
template <class V, int... I>
JAXACT_INLINE inline V add_neighbours(V a, V b, std::integer_sequence<int, I...>) {
  return V{(I % 4 < 2 ? a : b)[I / 4 * 4 + I % 2 * 2]...} +
         V{(I % 4 < 2 ? a : b)[I / 4 * 4 + I % 2 * 2 + 1]...};
}

// The sum of the lanes of each of four vectors.
JAXACT_INLINE inline Floats<4> sum_each(const Floats<kLanes> (&v)[4]) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>{};
  const Floats<kLanes> groups =
      add_neighbours(add_neighbours(v[0], v[1], kEach), add_neighbours(v[2], v[3], kEach), kEach);
  Floats<4> total{};
  unroll<kLanes / 4>([&](int g) JAXACT_INLINE {
    total += Floats<4>{groups[4 * g], groups[4 * g + 1], groups[4 * g + 2], groups[4 * g + 3]};
  });
  return total;
}
JAXACT_INLINE inline Floats<1> sum_each(const Floats<kLanes> (&v)[1]) {
  return splat<1>(sum_lanes(v[0]));
}

// Covers `count` items with tiles of the given sizes, largest first: `f(size, start)`.
template <int... Sizes, class F>
JAXACT_INLINE inline void for_each_tile(Index count, F f) {
  Index start = 0;
  auto cover = [&](auto size) JAXACT_INLINE {
    for (; start + size <= count; start += size) f(size, start);
  };
  (cover(Constant<Sizes>{}), ...);
}

// Copies values between float32 and bfloat16, or within one type. The two do not overlap.
template <class From, class To>
JAXACT_INLINE inline void convert(const From* from, Index count, To* to) {
  auto copy = [&](auto lanes) JAXACT_INLINE {
    constexpr int N = decltype(lanes)::value;
    for (Index i = 0; i < count - N; i += N) store(opaque(to + i), load<N>(from + i));
    store(to + count - N, load<N>(from + count - N));
  };
  if (count >= kLanes) return copy(Constant<kLanes>{});
  if (count >= 4) return copy(Constant<4>{});
  if (count >= 1) copy(Constant<1>{});
}

// Interleaves the lanes of two vectors, from lane `First` on.
template <int First, class V, int... I>
JAXACT_INLINE inline V zip(V a, V b, std::integer_sequence<int, I...>) {
  return V{(I % 2 ? b : a)[First + I / 2]...};
}

// Transposes R rows of C values; the pitches are those of the source's and the target's rows.
template <int R, int C, class T>
JAXACT_INLINE inline void transpose_block(const T* from, Index from_pitch, T* to, Index to_pitch) {
  if constexpr (R == C && R > 1) {
    // Each round moves one bit of the row's number into the lane's.
    constexpr auto kLaneNumbers = std::make_integer_sequence<int, R>{};
    Vector<T, R> rows[R], zipped[R];
    unroll<R>([&](int r) JAXACT_INLINE { rows[r] = load<R>(from + r * from_pitch); });
    unroll<__builtin_ctz(R)>([&](int) JAXACT_INLINE {
      unroll<R / 2>([&](int r) JAXACT_INLINE {
        zipped[2 * r] = zip<0>(rows[r], rows[r + R / 2], kLaneNumbers);
        zipped[2 * r + 1] = zip<R / 2>(rows[r], rows[r + R / 2], kLaneNumbers);
      });
      unroll<R>([&](int r) JAXACT_INLINE { rows[r] = zipped[r]; });
    });
    unroll<R>([&](int r) JAXACT_INLINE { store(to + r * to_pitch, rows[r]); });
  } else {
    unroll<R * C>([&](int i) JAXACT_INLINE {
      to[i % C * to_pitch + i / C] = from[i / C * from_pitch + i % C];
    });
  }
}

template <class T>
void transpose_matrix(const T* from, Index rows, Index columns, Index from_pitch, T* to,
                      Index to_pitch) {
  // Only AVX-512 interleaves whole vectors in one instruction. A last block overlaps the one
  // before.
  if (kLanes == 16 && rows >= kLanes && columns >= kLanes) {
    for (Index left = 0; left < columns; left += kLanes) {
      for (Index top = 0; top < rows; top += kLanes) {
        const Index r = std::min(top, rows - kLanes), c = std::min(left, columns - kLanes);
        transpose_block<kLanes, kLanes>(from + r * from_pitch + c, from_pitch,
                                        to + c * to_pitch + r, to_pitch);
      }
    }
    return;
  }
  for_each_tile<4, 1>(columns, [&](auto across, Index c) JAXACT_INLINE {
    for_each_tile<4, 1>(rows, [&](auto along, Index r) JAXACT_INLINE {
      transpose_block<decltype(along)::value, decltype(across)::value>(
          from + r * from_pitch + c, from_pitch, to + c * to_pitch + r, to_pitch);
    });
  });
}

// Calls `f` with the widest vector length that `count` values fill.
template <class F>
auto with_lanes(Index count, F f) {
  return count >= kLanes ? f(Constant<kLanes>{}) : count >= 4 ? f(Constant<4>{}) : f(Constant<1>{});
}

// Covers `count >= N` values with whole vectors, `f(start)`; the last may overlap the one before.
template <int N, class F>
JAXACT_INLINE inline void for_each_vector(Index count, F f) {
  for (Index start = 0; start < count; start += N) f(std::min(start, count - N));
}

// The same vectors in groups of `Most`, 2 or 1 adjacent ones: `f(vectors, start)`.
template <int N, int Most = 4, class F>
JAXACT_INLINE inline void for_each_vectors(Index count, F f) {
  Index start = 0;
  if constexpr (Most > 1) {
    for (; start + Most * N <= count; start += Most * N) f(Constant<Most>{}, start);
  }
  if constexpr (Most > 2) {
    if (start + 2 * N <= count) {
      f(Constant<2>{}, start);
      start += 2 * N;
    }
  }
  for (; start < count; start += N) f(Constant<1>{}, std::min(start, count - N));
}

// Where value `i` lands if `for_each_vector`'s vectors are stored one after another.
template <int N>
Index slot_of(Index count, Index i) {
  return i < count / N * N ? i : i + round_up(count, N) - count;
}

JAXACT_INLINE inline void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

// Prefetches memory in order, at the pace of a loop that does not read it in order. The hardware
// follows a tile's many short strides badly, and such a loop then runs at half the memory's speed.
class Lookahead {
 public:
  explicit Lookahead(double bytes_per_step)
      : pace_(std::min(bytes_per_step, kMostBytesPerStep) * kPartsOfByte) {}

  void seek(const void* address) {
    next_ = goal_ = reinterpret_cast<uintptr_t>(address) * kPartsOfByte;
  }

  JAXACT_INLINE void advance(Index steps) {
    uint64_t next = next_;
    for (goal_ += steps * pace_; next < goal_; next += kCacheLineBytes * kPartsOfByte) {
      prefetch_to_l2(reinterpret_cast<const void*>(next / kPartsOfByte));
    }
    next_ = next;
  }

 private:
  // A loop that moves faster than this skips most of the memory that it passes.
  static constexpr double kMostBytesPerStep = 256;
  // Addresses are kept in fixed point, since a step may be a fraction of a byte.
  static constexpr uint64_t kPartsOfByte = 16;

  uint64_t pace_, next_ = 0, goal_ = 0;
};

}  // namespace jaxact
