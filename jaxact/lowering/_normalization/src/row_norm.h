// What the kernels of layer and RMS normalisation share. They take one row at a time through two
// loops, of which the second finds it in the cache, so each row is read from memory once.
// Short rows are taken a vector of them at a time.
#pragma once

#include "_native/src/short_rows.h"
#include "_native/src/sums.h"

namespace jaxact::normalization {

inline constexpr Index kShortRow = kMostLanes;  // Rows are short below this length.
using Columns = ShortRows<kShortRow>;

struct RowShape {
  explicit RowShape(Attributes& attributes)
      : rows(attributes.integer("rows")),
        length(attributes.integer("length")),
        elements(product({rows, length})),
        centered(attributes.flag("centered")) {}

  Index rows, length, elements;
  bool centered;  // Layer normalisation subtracts the mean, and RMS normalisation does not.
};

// The map that takes a row to mean 0 and variance 1. The forward pass saves it for the gradient.
template <class Number>
struct StandardizerOf {
  template <class V>
  JAXACT_INLINE V operator()(V x) const {
    return (x * prescale - center * prescale) * slope + intercept;
  }

  Number prescale, center, slope, intercept;
};
using Standardizer = StandardizerOf<float>;
using Standardizers = StandardizerOf<Floats<kLanes>>;  // Of the rows in `Columns`.

// Covers a row of at least kLanes values with whole vectors. The last may overlap the one before.
struct RowWalk {
  explicit RowWalk(Index length) : length(length), last((length - 1) / kLanes * kLanes) {
    for (int i = 0; i < kLanes; ++i) is_fresh[i] = -(length - kLanes + i >= last);
  }

  // Calls `f(index, once)`, where `once(vector, absent)` replaces the lanes that were seen before.
  template <class F>
  JAXACT_INLINE void each(F f, Range part) const {
    for (Index i = part.start; i < std::min(part.stop, last); i += kLanes) {
      f(i, [](Floats<kLanes> v, float) JAXACT_INLINE { return v; });
    }
    if (part.stop <= last) return;
    f(length - kLanes, [&](Floats<kLanes> v, float absent)
                           JAXACT_INLINE { return is_fresh ? v : splat<kLanes>(absent); });
  }
  template <class F>
  JAXACT_INLINE void each(F f) const {
    each(f, {0, length});
  }

  Index length, last;
  Ints<kLanes> is_fresh;
};

}  // namespace jaxact::normalization
