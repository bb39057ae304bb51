// The loop around an activation's formula.
#pragma once

#include "values.h"

namespace jaxact {

using Formula = Values(const Values&);
inline constexpr Index kStep = kChains * kLanes;

// Sets `out` to the formula of x, times dy for a gradient. `count` is a multiple of kStep.
using Loop = void(const float* x, const float* dy, float* out, Index count);

template <Formula formula, bool Gradient>
void loop(const float* x, const float* dy, float* out, Index count) {
  for (Index i = 0; i < count; i += kStep) {
    Values values;
    unroll<kChains>([&](int c)
                        JAXACT_INLINE { values.vectors[c] = load<kLanes>(x + i + c * kLanes); });
    values = formula(values);
    unroll<kChains>([&](int c) JAXACT_INLINE {
      const Index at = i + c * kLanes;
      store(out + at, Gradient ? load<kLanes>(dy + at) * values.vectors[c] : values.vectors[c]);
    });
  }
}

// The loop of an activation's value, by the number that native.py gives it; or null.
Loop* value_loop(Index number);

// Applies a value's loop to any number of values.
void apply_in_place(Loop* run, float* values, Index count);

// (x) -> y, or for a gradient (dy, x) -> dx.
void plan_elementwise(Attributes& attributes, Plan& plan, Loop* run, bool gradient);

template <Formula value>
void plan_value(Attributes& attributes, Plan& plan) {
  plan_elementwise(attributes, plan, loop<value, false>, false);
}

template <Formula slope>
void plan_gradient(Attributes& attributes, Plan& plan) {
  plan_elementwise(attributes, plan, loop<slope, true>, true);
}

}  // namespace jaxact
