// The loop around an activation's formula.
#pragma once

#include "values.h"

namespace jaxact {

using Formula = Values(const Values&);
inline constexpr Index kStep = kUnrolled * kLanes;

// Sets `out` to the formula of x, times dy for a gradient. `count` is a multiple of kStep.
using Loop = void(const float* x, const float* dy, float* out, Index count);

// What a loop makes of its formula. A flat piece of a piecewise linear activation stops even an
// infinite or NaN cotangent.
enum class Use { kValue, kSlope, kPiecewiseSlope };

template <Formula formula, Use use>
void loop(const float* x, const float* dy, float* out, Index count) {
  for (Index i = 0; i < count; i += kStep) {
    Values values;
    unroll<kUnrolled>([&](int c)
                          JAXACT_INLINE { values.vectors[c] = load<kLanes>(x + i + c * kLanes); });
    values = formula(values);
    unroll<kUnrolled>([&](int c) JAXACT_INLINE {
      const Index at = i + c * kLanes;
      const Floats<kLanes> f = values.vectors[c], zero{};
      if constexpr (use == Use::kValue) {
        store(out + at, f);
      } else {
        const Floats<kLanes> product = load<kLanes>(dy + at) * f;
        store(out + at, use == Use::kSlope ? product : f == 0 ? zero : product);
      }
    });
  }
}

// The loops of an activation, by the number that native.py gives it; or null.
Loop* value_loop(Index number);
Loop* gradient_loop(Index number);

// Applies a loop to any number of values. A value's loop ignores `dy`.
void apply(Loop* run, const float* x, const float* dy, float* out, Index count);

// (x) -> y, or for a gradient (dy, x) -> dx.
void plan_elementwise(Attributes& attributes, Plan& plan, Loop* run, bool gradient);

template <Formula value>
void plan_value(Attributes& attributes, Plan& plan) {
  plan_elementwise(attributes, plan, loop<value, Use::kValue>, false);
}

template <Formula slope, Use use>
void plan_gradient(Attributes& attributes, Plan& plan) {
  plan_elementwise(attributes, plan, loop<slope, use>, true);
}

}  // namespace jaxact
