// What the kernels of layer and RMS normalisation share. They take one row at a time through two
// loops, of which the second finds it in the cache, so each row is read from memory once.
#pragma once

#include "_native/src/sums.h"

namespace jaxact {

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
struct Standardizer {
  template <class V>
  JAXACT_INLINE V operator()(V x) const {
    return (x * prescale - center * prescale) * slope + intercept;
  }

  float prescale, center, slope, intercept;
};

// Covers a row from `start` on with vectors that do not overlap: `f(width, index)`.
template <class F>
JAXACT_INLINE inline void for_each_part(Index start, Index length, F f) {
  for_each_tile<kLanes, 4, 1>(length - start,
                              [&](auto width, Index i) JAXACT_INLINE { f(width, start + i); });
}

}  // namespace jaxact
