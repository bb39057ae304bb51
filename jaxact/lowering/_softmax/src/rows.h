// The ways to walk the rows of a softmax. Each hands a callback cursors, which load and store one
// vector, and gives a row's maximum and sums in every lane that the row has.
#pragma once

#include <array>

#include "_native/src/exponential.h"
#include "_native/src/sums.h"

namespace jaxact::softmax {

template <size_t K>
using Several = std::array<F, K>;

// A longer row has enough vectors to repay reducing across their lanes.
constexpr Index kLongestShortRow = 64;

struct Cursor {
  template <class T>
  JAXACT_INLINE F get(const T* from, float) const {
    return load<kLanes>(from + offset);
  }
  template <class T>
  JAXACT_INLINE void put(T* to, F v) const {
    store(to + offset, v);
  }
  JAXACT_INLINE F only_fresh(F v) const { return v; }
  // Fetches the same place of the next row while this one keeps the arithmetic units busy.
  template <class... T>
  JAXACT_INLINE void prefetch(const T*... rows) const {
    if (ahead > 0) (prefetch_to_l2(rows + offset + ahead), ...);
  }
  Index offset, ahead = 0;
};

// The last vector of a row, which overlaps the one before. Lanes already seen read as `absent`.
struct TailCursor {
  template <class T>
  JAXACT_INLINE F get(const T* from, float absent) const {
    return fresh ? load<kLanes>(from + offset) : splat<kLanes>(absent);
  }
  template <class T>
  JAXACT_INLINE void put(T* to, F v) const {
    store(to + offset, fresh ? v : load<kLanes>(to + offset));
  }
  JAXACT_INLINE F only_fresh(F v) const { return fresh ? v : F{}; }
  template <class... T>
  JAXACT_INLINE void prefetch(const T*...) const {}
  Index offset;
  Ints<kLanes> fresh;
};

// One long row, with the lanes along it.
struct LongRow {
  explicit LongRow(Index length)
      : whole(length / kLanes * kLanes), tail{length - kLanes, Ints<kLanes>{}} {
    for (int i = 0; i < kLanes; ++i) tail.fresh[i] = -(tail.offset + i >= whole);
  }

  template <class Visit>
  JAXACT_INLINE void each(Visit visit) const {
    for (Index i = 0; i < whole; i += kLanes) visit(Cursor{i, whole});
    if (tail.fresh[kLanes - 1]) visit(tail);
  }

  template <class T>
  JAXACT_INLINE F max(const T* x) const {
    F even = load<kLanes>(x + tail.offset), odd = splat<kLanes>(-kInfinity);
    even = maximum(odd, maximum(even, load<kLanes>(x + whole - kLanes)));
    for (Index i = 0; i + kLanes < whole; i += 2 * kLanes) {
      even = maximum(even, load<kLanes>(x + i));
      odd = maximum(odd, load<kLanes>(x + i + kLanes));
    }
    return splat<kLanes>(greatest_lane(maximum(even, odd)));
  }

  // Sums bursts of vectors in float32 and the bursts in double, whatever the row's length.
  template <size_t K, class Term>
  JAXACT_INLINE Several<K> sum(Term term) const {
    Doubles<kLanes> totals[K] = {};
    Several<K> burst{};
    if (tail.fresh[kLanes - 1]) burst = term(tail);
    for (Index i = 0; i < whole; burst = {}) {
      for (Index stop = std::min(whole, i + kBurst * kLanes); i < stop; i += kLanes) {
        const Several<K> terms = term(Cursor{i, whole});
        unroll<K>([&](int k) JAXACT_INLINE { burst[k] += terms[k]; });
      }
      unroll<K>([&](int k) JAXACT_INLINE { totals[k] += Doubles<kLanes>::from(burst[k]); });
    }
    unroll<K>([&](int k)
                  JAXACT_INLINE { burst[k] = splat<kLanes>(static_cast<float>(totals[k].sum())); });
    return burst;
  }

  Index extent() const { return tail.offset + kLanes; }

  Index whole;
  TailCursor tail;
};

// Rows that lie side by side, so that each lane has one of its own.
struct Columns {
  template <class Visit>
  JAXACT_INLINE void each(Visit visit) const {
    for (Index i = 0; i < length; ++i) visit(Cursor{i * stride});
  }

  template <class T>
  JAXACT_INLINE F max(const T* x) const {
    F top = splat<kLanes>(-kInfinity);
    each([&](Cursor at) JAXACT_INLINE { top = maximum(top, at.get(x, 0)); });
    return top;
  }

  template <size_t K, class Term>
  JAXACT_INLINE Several<K> sum(Term term) const {
    Doubles<kLanes> totals[K] = {};
    Several<K> burst{};
    for (Index i = 0; i < length; burst = {}) {
      for (Index stop = std::min(length, i + kBurst); i < stop; ++i) {
        const Several<K> terms = term(Cursor{i * stride, ahead});
        unroll<K>([&](int k) JAXACT_INLINE { burst[k] += terms[k]; });
      }
      if (length <= kBurst) return burst;
      unroll<K>([&](int k) JAXACT_INLINE { totals[k] += Doubles<kLanes>::from(burst[k]); });
    }
    unroll<K>([&](int k) JAXACT_INLINE { burst[k] = totals[k].rounded(); });
    return burst;
  }

  Index extent() const { return (length - 1) * stride + kLanes; }

  Index length, stride;
  Index ahead = 0;  // How far to prefetch beside each entry.
};

}  // namespace jaxact::softmax
