#include "few_rows.h"

namespace jaxact::linear {
namespace {

using namespace matrix;

// Covers the rows with tiles: `f(rows, vectors, first)`. A step has four vectors of weights. A tile
// takes them in two halves if its sums would leave no registers for widening them.
template <Type T, bool TermsAreAdjacent, class F>
JAXACT_INLINE inline void for_each_tile_of(Index rows, F f) {
  auto tile = [&](auto size, Index first) JAXACT_INLINE {
    f(size, Constant<(size > kRows ? 2 : size > 2 ? kVectors : 4)>{}, first);
  };
  if constexpr (bits_of(T) == 4) {
    for_each_tile<4, 2, 1>(rows, tile);
  } else if constexpr (bits_of(T) == 8 && kVectors == 4 && !TermsAreAdjacent) {
    for_each_tile<8, kRows, 4, 2, 1>(rows, tile);  // A taller one widens each weight less often.
  } else {
    for_each_tile<kRows, 4, 2, 1>(rows, tile);
  }
}

// With weights stored as (out, in), a tile has this many columns.
constexpr int kDots = 4;

// The weights in one step of a tile, in either layout.
constexpr Index kStepWeights = 4 * kLanes;

enum Scaling { kPlain, kScaled, kShiftedAndScaled };

// The scales and the zero points that a tile is at.
struct Numbers {
  const float *scale, *zero;
};

// Each tile of rows takes one step for so many weights.
template <Type T, bool TermsAreAdjacent>
Stream stream_for(const FewRows& p, const Patch& next) {
  Index tiles = 0;
  for_each_tile_of<T, TermsAreAdjacent>(p.rows, [&](auto, auto, Index) { ++tiles; });
  const Index steps = p.patch.lines.size() * p.patch.terms.size() / kStepWeights * tiles;
  return {p.weights, next, steps, 1, bytes_of(T, kStepWeights)};
}

// Weights stored as (in, out): the vectors run along the columns.

template <Type T, Scaling S, int R, int V>
JAXACT_INLINE inline void tile_of_rows(const FewRows& p, Index row, Index column, Range terms,
                                       Numbers numbers, Stream* stream) {
  const Index pitch = bytes_of(T, p.weights.pitch), x_pitch = p.x_pitch, to_pitch = p.sums_pitch;
  const char* weights = p.weights.data + terms.start * pitch + bytes_of(T, column);
  const float* x = p.x + row * x_pitch + (terms.start - p.patch.terms.start);
  constexpr bool kInTurns = bits_of(T) == 4 && V == 4;
  Lanes sums[R][V] = {}, zero[V] = {};
  if constexpr (S == kShiftedAndScaled) {
    unroll<V>([&](int v) JAXACT_INLINE { zero[v] = load<kLanes>(numbers.zero + v * kLanes); });
    if constexpr (kInTurns) take_turns(zero);
  }
  for (const float* end = x + terms.size(); x != end; ++x, weights += pitch) {
    if (stream) stream->step<bytes_of(T, kStepWeights), Cache::kL1>();
    Lanes w[V];
    if constexpr (kInTurns) widen_in_turns<T>(weights, w);
    unroll<V>([&](int v) JAXACT_INLINE {
      if constexpr (!kInTurns) w[v] = widen_shrunk<T>(weights + bytes_of(T, v * kLanes));
      if constexpr (S == kShiftedAndScaled) w[v] -= zero[v];
    });
    unroll<R>([&](int r) JAXACT_INLINE {
      const Lanes own = splat<kLanes>(x[r * x_pitch]);
      unroll<V>([&](int v) JAXACT_INLINE { sums[r][v] += own * w[v]; });
    });
  }
  if constexpr (kInTurns) unroll<R>([&](int r) JAXACT_INLINE { undo_turns(sums[r]); });
  float* to = p.sums + row * to_pitch + (column - p.patch.lines.start);
  unroll<V>([&](int v) JAXACT_INLINE {
    Lanes scale = splat<kLanes>(kShrinkage<T>);
    if constexpr (S != kPlain) scale *= load<kLanes>(numbers.scale + v * kLanes);
    unroll<R>([&](int r) JAXACT_INLINE {
      float* sum = to + r * to_pitch + v * kLanes;
      store(sum, load<kLanes>(sum) + sums[r][v] * scale);
    });
  });
}

// A term's scales or zero points, by their columns.
class NumbersOfTerm {
 public:
  NumbersOfTerm(const BlockValues& values, Index term)
      : own_(values.of_term(term)), ahead_(values.term_stride), varies_(values.column_stride != 0) {
    if (!varies_) std::fill_n(same_, kStepWeights, *own_);
  }

  // For one tile. It also fetches those of the next block.
  JAXACT_INLINE const float* at(Index column) const {
    if (!varies_) return same_;
    for (Index i = 0; i < kStepWeights; i += kLineFloats)
      prefetch_to_l2(own_ + column + i + ahead_);
    return own_ + column;
  }

 private:
  alignas(kCacheLineBytes) float same_[kStepWeights];
  const float* own_;
  Index ahead_;
  bool varies_;
};

template <Type T, Scaling S>
void multiply_rows(const FewRows& p, const Patch& next) {
  Stream stream = stream_for<T, false>(p, next);
  auto multiply = [&](Range terms, auto numbers_at) JAXACT_INLINE {
    for (Index c = p.patch.lines.start; c < p.patch.lines.stop; c += kStepWeights) {
      const Numbers numbers = numbers_at(c);
      for_each_tile_of<T, false>(p.rows, [&](auto rows, auto vectors, Index r) JAXACT_INLINE {
        constexpr int R = decltype(rows)::value, V = decltype(vectors)::value;
        tile_of_rows<T, S, R, V>(p, r, c, terms, numbers, &stream);
        if constexpr (V < 4) {
          constexpr Index kHalf = S != kPlain ? V * kLanes : 0;
          const Numbers others{numbers.scale + kHalf, numbers.zero + kHalf};
          tile_of_rows<T, S, R, V>(p, r, c + V * kLanes, terms, others, nullptr);
        }
      });
    }
  };
  if constexpr (S != kPlain) {
    const Index stop = p.patch.terms.stop;
    for (Range terms = p.patch.terms; terms.size() > 0; terms = {terms.stop, stop}) {
      terms = p.scales->first_run(terms);
      const NumbersOfTerm scale(p.scales->scale, terms.start), zero(p.scales->zero, terms.start);
      multiply(terms, [&](Index c) JAXACT_INLINE { return Numbers{scale.at(c), zero.at(c)}; });
    }
  } else {
    multiply(p.patch.terms, [](Index) JAXACT_INLINE { return Numbers{}; });
  }
}

// Weights stored as (out, in): the vectors run along the terms.

// The terms that share their scales and zero points, in both operands that have blocks.
Index block_of(const Scales& scales) { return std::min(scales.scale.terms, scales.zero.terms); }

template <Type T, Scaling S, int R, int V>
JAXACT_INLINE inline void tile_of_dots(const FewRows& p, Index row, Index column, Stream* stream) {
  const Range terms = p.patch.terms;
  const Index pitch = bytes_of(T, p.weights.pitch), x_pitch = p.x_pitch;
  const char* weights = p.weights.data + column * pitch + bytes_of(T, terms.start);
  const float* x = p.x + row * x_pitch;
  Lanes sums[R][kDots] = {}, scale[V] = {}, zero[V] = {};
  auto add_until = [&](const float* end) JAXACT_INLINE {
    for (; x != end; x += kLanes, weights += bytes_of(T, kLanes)) {
      if (stream) stream->step<bytes_of(T, kStepWeights), Cache::kL1>();
      Lanes w[V];
      unroll<V>([&](int c) JAXACT_INLINE {
        w[c] = widen_shrunk<T>(weights + c * pitch);
        if constexpr (S == kShiftedAndScaled) w[c] -= zero[c];
        if constexpr (S != kPlain) w[c] *= scale[c];
      });
      unroll<R>([&](int r) JAXACT_INLINE {
        const Lanes own = load<kLanes>(x + r * x_pitch);
        unroll<V>([&](int c) JAXACT_INLINE { sums[r][c] += own * w[c]; });
      });
    }
  };
  if constexpr (S != kPlain) {
    const Scales s = *p.scales;
    Numbers at{s.scale.of_term(terms.start) + column * s.scale.column_stride,
               s.zero.of_term(terms.start) + column * s.zero.column_stride};
    const Index block = block_of(s);
    for (Index left = terms.size(), count = block - terms.start % block; left > 0;
         left -= count, count = block) {
      unroll<V>([&](int c) JAXACT_INLINE {
        scale[c] = splat<kLanes>(at.scale[c * s.scale.column_stride]);
        zero[c] = splat<kLanes>(at.zero[c * s.zero.column_stride]);
      });
      add_until(x + std::min(count, left));
      at = {at.scale + s.scale.term_stride, at.zero + s.zero.term_stride};
    }
  } else {
    add_until(x + terms.size());
  }
  unroll<R>([&](int r) JAXACT_INLINE {
    float* to = p.sums + (row + r) * p.sums_pitch + (column - p.patch.lines.start);
    const Floats<kDots> totals = sum_each(sums[r]) * kShrinkage<T>;
    store(to, load<V>(to) + load<V>(reinterpret_cast<const float*>(&totals)));
  });
}

// Fetches the scales or zero points of a later tile's columns.
JAXACT_INLINE inline void fetch_ahead(const BlockValues& values, Index column) {
  constexpr Index kColumnsAhead = 4 * kDots;
  const float* first = values.data + (column + kColumnsAhead) * values.column_stride;
  for (Index i = 0; i < kDots * values.column_stride; i += kLineFloats) prefetch_to_l2(first + i);
}

template <Type T, Scaling S>
void multiply_dots(const FewRows& p, const Patch& next) {
  Stream stream = stream_for<T, true>(p, next);
  // A tile's rows of x stay in the L1 cache, since they are larger than its weights.
  for_each_tile_of<T, true>(p.rows, [&](auto rows, auto vectors, Index r) JAXACT_INLINE {
    constexpr int R = decltype(rows)::value, V = decltype(vectors)::value;
    for (Index c = p.patch.lines.start; c < p.patch.lines.stop; c += kDots) {
      if (S != kPlain && r == 0) {
        fetch_ahead(p.scales->scale, c);
        fetch_ahead(p.scales->zero, c);
      }
      tile_of_dots<T, S, R, V>(p, r, c, &stream);
      if constexpr (V < kDots) tile_of_dots<T, S, R, V>(p, r, c + V, nullptr);
    }
  });
}

// Other weights seldom have scales, or zero points.
constexpr Scaling most_scaling(Type type) {
  if (bits_of(type) > 8) return kPlain;
  return type == Type::kF8E4M3FN || type == Type::kF8E5M2 ? kScaled : kShiftedAndScaled;
}

Scaling scaling_of(const Scales* scales) {
  return !scales ? kPlain : scales->has_zero_points ? kShiftedAndScaled : kScaled;
}

template <Type T, Scaling S = most_scaling(T)>
void multiply(const FewRows& p, const Patch& next) {
  if constexpr (S != kPlain) {
    if (scaling_of(p.scales) < S) return multiply<T, static_cast<Scaling>(S - 1)>(p, next);
  }
  (p.weights.terms_are_adjacent ? multiply_dots<T, S> : multiply_rows<T, S>)(p, next);
}

}  // namespace

bool reads_in_place(const Stored& weights, const Scales* scales) {
  if (!scales) return true;
  const Index block = block_of(*scales);
  auto suits = [&](const BlockValues& values) {
    if (values.columns != 1 && values.column_stride != 0) return false;
    if (!weights.terms_are_adjacent) return values.column_stride <= 1;
    return values.term_stride == 0 || (values.terms == block && block % kMostLanes == 0);
  };
  return scaling_of(scales) <= most_scaling(weights.type) && suits(scales->scale) &&
         suits(scales->zero);
}

Multiples in_place_multiples(const Stored& weights) {
  return weights.terms_are_adjacent ? Multiples{kDots, kLanes} : Multiples{kStepWeights, 1};
}

void multiply_in_place(const FewRows& p, const Patch& next) {
  with_matrix_type(p.weights.type, [&](auto type) { multiply<type>(p, next); });
}

}  // namespace jaxact::linear
