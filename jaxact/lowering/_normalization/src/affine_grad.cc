// The gradient of the affine map by its slope, sum(dy * (x - center) * prescale), and by its
// intercept, sum(dy).

#include "_native/src/reduce.h"

namespace jaxact::normalization {
namespace {

template <class T>
struct AffineGradient {
  Constants constants(Index output) const {
    return {prescale[output], center[output] * prescale[output]};
  }

  template <int N>
  JAXACT_INLINE void add(Sums<N>& sums, Floats<N> factor, Floats<N> shift, Index offset,
                         Index stride, Index count) const {
    Floats<N> weighted{}, plain{};
    for (Index i = 0; i < count; ++i, offset += stride) {
      const Floats<N> cotangent = load<N>(dy + offset);
      weighted += cotangent * (load<N>(x + offset) * factor - shift);
      plain += cotangent;
    }
    sums.a += Doubles<N>::from(weighted);
    sums.b += Doubles<N>::from(plain);
  }

  JAXACT_INLINE void prefetch(Index offset) const {
    __builtin_prefetch(x + offset);
    __builtin_prefetch(dy + offset);
  }

  void finish(Range outputs, const Totals* totals) const {
    for (Index i = outputs.start; i < outputs.stop; ++i, ++totals) {
      dslope[i] = totals->a;
      dintercept[i] = totals->b;
    }
  }

  const T *dy, *x;
  const float *prescale, *center;
  float *dslope, *dintercept;
};

void plan_affine_grad(Attributes& attributes, Plan& plan) {
  const Reduction reduction(attributes);
  with_element_type(attributes, [&](auto element) {
    using T = decltype(element);
    const auto dy = plan.operand<T>(reduction.elements);
    const auto x = plan.operand<T>(reduction.elements);
    const auto prescale = plan.operand<float>(reduction.outputs);
    const auto center = plan.operand<float>(reduction.outputs);
    const auto dslope = plan.result<float>(reduction.outputs);
    const auto dintercept = plan.result<float>(reduction.outputs);
    reduce(plan, reduction, [=](const Task& task) {
      return AffineGradient<T>{
          .dy = task[dy],
          .x = task[x],
          .prescale = task[prescale],
          .center = task[center],
          .dslope = task[dslope],
          .dintercept = task[dintercept],
      };
    });
  });
}

const Kernel kAffineGrad("affine_grad", plan_affine_grad);

}  // namespace
}  // namespace jaxact::normalization
