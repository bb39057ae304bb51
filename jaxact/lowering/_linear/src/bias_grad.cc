// The gradient of a bias: the sum of the cotangent over all axes but the last.

#include "_native/src/reduce.h"

namespace jaxact::linear {
namespace {

template <class T>
struct BiasGradient {
  Constants constants(Index) const { return {}; }

  template <int N>
  JAXACT_INLINE void add(Sums<N>& sums, Floats<N>, Floats<N>, Index offset, Index stride,
                         Index count) const {
    Floats<N> burst{};
    for (Index i = 0; i < count; ++i) burst += load<N>(dy + offset + i * stride);
    sums.a += Doubles<N>::from(burst);
  }

  JAXACT_INLINE void prefetch(Index offset) const { __builtin_prefetch(dy + offset); }

  void finish(Range outputs, const Totals* totals) const {
    for (Index i = outputs.start; i < outputs.stop; ++i, ++totals) dbias[i] = totals->a;
  }

  const T* dy;
  float* dbias;
};

void plan_bias_grad(Attributes& attributes, Plan& plan) {
  const Reduction reduction(attributes);
  with_element_type(attributes, [&](auto element) {
    using T = decltype(element);
    const auto dy = plan.operand<T>(reduction.elements);
    const auto dbias = plan.result<float>(reduction.outputs);
    reduce(plan, reduction,
           [=](const Task& task) { return BiasGradient<T>{task[dy], task[dbias]}; });
  });
}

const Kernel kBiasGrad("bias_grad", plan_bias_grad);

}  // namespace
}  // namespace jaxact::linear
