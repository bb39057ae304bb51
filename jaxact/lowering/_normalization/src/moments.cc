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

  // In vectors, since the divisions and the root would take longer than a short sum.
  void finish(Range outputs, const Totals* totals) const {
    for_each_tile<kLanes / 2, 1>(outputs.size(), [&](auto lanes, Index i) {
      finish_some<decltype(lanes)::value>(outputs.start + i, totals + i);
    });
  }

  template <int N>
  void finish_some(Index output, const Totals* totals) const {
    using Reals = Vector<double, N>;
    auto rounded = [](Reals v) { return __builtin_convertvector(v, Floats<N>); };
    Reals first, sum, squares, spread;
    for (int i = 0; i < N; ++i)
      first[i] = origin(output + i), sum[i] = totals[i].a, squares[i] = totals[i].b;
    const double n = reduction.rows * reduction.inner;
    const Reals shift = centered ? sum / n : Reals{};
    const Reals variance = maximum(squares / n - shift * shift, Reals{});
    for (int i = 0; i < N; ++i) spread[i] = std::sqrt(variance[i]);
    const Reals middle = __builtin_convertvector(rounded(first + shift), Reals);
    const Reals factor = prescale_for(maximum(spread, splat<N>(least_spread)), middle);
    store(prescale + output, rounded(factor));
    store(center + output, rounded(middle));
    store(mean + output, rounded((first - middle + shift) * factor));
    // An infinite entry makes all its companions NaN, as it does when they are centered.
    const Reals scaled = variance * factor * factor;
    store(var + output,
          rounded(centered ? (variance == double{kInfinity} ? splat<N>(double{NAN}) : scaled)
                           : scaled));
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
