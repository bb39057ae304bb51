// The mean and the variance, in one pass in double precision.
//
// The sums are taken relative to the first entry. That entry lies within sqrt(n) standard
// deviations of the mean, so the variance loses at most log2(n) of a double's 53 bits.

#include "_native/src/reduce.h"
#include "prescale.h"

namespace jaxact::normalization {
namespace {

template <class T>
struct Moments {
  float origin(Index output) const {
    return centered ? load<1>(x + reduction.first_element(output))[0] : 0;
  }

  Constants constants(Index output) const { return {origin(output), 0}; }

  template <int N>
  JAXACT_INLINE void add(Sums<N>& sums, Floats<N> origin, Floats<N>, Index offset, Index stride,
                         Index count) const {
    const auto shift = Doubles<N>::from(origin);
    for (Index i = 0; i < count; ++i) {
      const auto d = Doubles<N>::from(load<N>(x + offset + i * stride)) - shift;
      sums.a += d;
      sums.b += d * d;
    }
  }

  JAXACT_INLINE void prefetch(Index offset) const { __builtin_prefetch(x + offset); }

  void finish(Index output, Totals totals) const {
    const double n = reduction.rows * reduction.inner, first = origin(output);
    const double shift = centered ? totals.a / n : 0;
    const double variance = std::max(totals.b / n - shift * shift, 0.0);
    const float middle = first + shift;
    const double factor = prescale_for<double>(std::max(std::sqrt(variance), least_spread), middle);
    prescale[output] = factor;
    center[output] = middle;
    mean[output] = (first - middle + shift) * factor;
    // An infinite entry makes all its companions NaN, as it does when they are centered.
    var[output] = std::isinf(variance) && centered ? NAN : variance * factor * factor;
  }

  Reduction reduction;
  bool centered;
  double least_spread;
  const T* x;
  float *prescale, *center, *mean, *var;
};

void plan_moments(Attributes& attributes, Plan& plan) {
  const Reduction reduction(attributes);
  const bool centered = attributes.flag("centered");
  with_element_type(attributes, [&](auto element) {
    using T = decltype(element);
    const auto x = plan.operand<T>(reduction.elements);
    const auto least_spread = plan.operand<float>(1);
    const auto prescale = plan.result<float>(reduction.outputs);
    const auto center = plan.result<float>(reduction.outputs);
    const auto mean = plan.result<float>(reduction.outputs);
    const auto var = plan.result<float>(reduction.outputs);
    reduce(plan, reduction, [=](const Task& task) {
      return Moments<T>{
          .reduction = reduction,
          .centered = centered,
          .least_spread = *task[least_spread],
          .x = task[x],
          .prescale = task[prescale],
          .center = task[center],
          .mean = task[mean],
          .var = task[var],
      };
    });
  });
}

const Kernel kMoments("moments", plan_moments);

}  // namespace
}  // namespace jaxact::normalization
