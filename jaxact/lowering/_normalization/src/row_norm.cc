// Layer and RMS normalisation of contiguous rows.

#include "row_norm.h"

#include "prescale.h"

namespace jaxact {
namespace {

// The sum of `x - origin` and of its square. As in moments.cc, doubles and an origin within the row
// keep the variance from cancelling, overflowing or underflowing. Meanwhile fetches the row of y.
template <bool Centered, class T>
JAXACT_INLINE inline Totals sum_row(const T* x, Index length, double origin, T* y) {
  auto add = [&](auto width, auto& sums, Index i) JAXACT_INLINE {
    constexpr int N = decltype(width)::value;
    auto d = Doubles<N>::from(load<N>(x + i));
    if constexpr (Centered) {
      d = d - Doubles<N>::filled(origin);
      sums.a += d;
    }
    sums.b += d * d;
  };
  // Two sets of sums hide the latency of the additions.
  Sums<kLanes> even{}, odd{};
  Index i = 0;
  for (; i + 2 * kLanes <= length; i += 2 * kLanes) {
    for (Index k = i; k < i + 2 * kLanes; k += kLineFloats) __builtin_prefetch(y + k, 1);
    add(Constant<kLanes>{}, even, i);
    add(Constant<kLanes>{}, odd, i + kLanes);
  }
  if (i + kLanes <= length) {
    add(Constant<kLanes>{}, even, i);
    i += kLanes;
  }
  even.a += odd.a;
  even.b += odd.b;
  Totals totals = even.totals();
  for_each_part(i, length, [&](auto width, Index at) JAXACT_INLINE {
    Sums<decltype(width)::value> rest{};
    add(width, rest, at);
    totals += rest.totals();
  });
  return totals;
}

template <bool Centered, class T>
JAXACT_INLINE inline Standardizer measure(const T* x, Index length, double eps, T* y) {
  const double origin = Centered ? load<1>(x)[0] : 0;
  const Totals totals = sum_row<Centered>(x, length, origin, y);
  const double inverse_length = 1.0 / length, shift = totals.a * inverse_length;
  const double spread = std::sqrt(std::max(totals.b * inverse_length - shift * shift, 0.0) + eps);
  const float center = origin + shift;
  const double prescale = prescale_for(spread, center);
  // With eps = 0, a constant row has nothing to scale.
  const double slope = spread == 0 ? 0 : 1 / (spread * prescale);
  const double center_error = (origin - center + shift) * prescale;
  return {
      .prescale = static_cast<float>(prescale),
      .center = center,
      .slope = static_cast<float>(slope),
      .intercept = static_cast<float>(-center_error * slope),
  };
}

template <bool Centered, class T>
JAXACT_INLINE inline Standardizer normalize(const T* x, Index length, double eps,
                                            const float* scale, const float* bias, T* y) {
  const Standardizer standardize = measure<Centered>(x, length, eps, y);
  for_each_part(0, length, [&](auto width, Index i) JAXACT_INLINE {
    constexpr int N = decltype(width)::value;
    if constexpr (N == kLanes) __builtin_prefetch(x + length + i);
    const Floats<N> scaled = standardize(load<N>(x + i)) * load<N>(scale + i);
    if constexpr (Centered) {
      store(y + i, scaled + load<N>(bias + i));
    } else {
      store(y + i, scaled);
    }
  });
  return standardize;
}

template <bool Centered, class T>
void plan_rows(const RowShape& shape, bool save, Plan& plan) {
  const Index length = shape.length;
  const auto x = plan.operand<T>(shape.elements);
  const auto eps = plan.operand<float>(1);
  const auto scale = plan.operand<float>(length);
  const auto bias = Centered ? plan.operand<float>(length) : Operand<float>{};
  const auto y = plan.result<T>(shape.elements);
  auto saved = [&] { return save ? plan.result<float>(shape.rows) : Result<float>{}; };
  const auto prescale = saved(), center = saved(), slope = saved(), intercept = saved();

  plan.add_stage(task_count(shape.rows, shape.elements), [=](const Task& task) {
    const Range rows = task.share(shape.rows);
    for (Index row = rows.start; row < rows.stop; ++row) {
      const Standardizer standardizer =
          normalize<Centered>(task[x] + row * length, length, *task[eps], task[scale],
                              Centered ? task[bias] : nullptr, task[y] + row * length);
      if (!save) continue;
      task[prescale][row] = standardizer.prescale;
      task[center][row] = standardizer.center;
      task[slope][row] = standardizer.slope;
      task[intercept][row] = standardizer.intercept;
    }
  });
}

void plan_row_norm(Attributes& attributes, Plan& plan) {
  const RowShape shape(attributes);
  const bool save = attributes.flag("save");
  with_element_type(attributes, [&](auto element) {
    using T = decltype(element);
    (shape.centered ? plan_rows<true, T> : plan_rows<false, T>)(shape, save, plan);
  });
}

const Kernel kRowNorm("row_norm", plan_row_norm);

}  // namespace
}  // namespace jaxact
