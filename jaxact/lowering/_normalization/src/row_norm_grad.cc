// The gradients of layer and RMS normalisation. With z the standardised row and g = dy * scale,
//
//   dx = (g - mean(g) - z * mean(g * z)) / spread,   dscale = sum(dy * z),   dbias = sum(dy),
//
// where the means are along a row and the sums are over the rows. RMS normalisation has no mean(g).

#include <array>

#include "row_norm.h"

namespace jaxact {
namespace {

template <class T>
struct Row {
  const T *dy, *x;
  const float* scale;
  Standardizer standardize;
  Index length;
  T* dx;
};

// sum(g) and sum(g * z).
template <class T>
JAXACT_INLINE inline Totals sum_cotangents(const Row<T>& row) {
  auto add = [&](auto width, Index i, auto& plain, auto& weighted) JAXACT_INLINE {
    constexpr int N = decltype(width)::value;
    const Floats<N> g = load<N>(row.dy + i) * load<N>(row.scale + i);
    plain += g;
    weighted += g * row.standardize(load<N>(row.x + i));
  };
  Sums<kLanes> sums{};
  const Index whole = row.length / kLanes * kLanes;
  for (Index i = 0; i < whole;) {
    Floats<kLanes> plain{}, weighted{};
    for (const Index stop = std::min(whole, i + kBurst * kLanes); i < stop; i += kLanes) {
      __builtin_prefetch(row.dx + i, 1);
      add(Constant<kLanes>{}, i, plain, weighted);
    }
    sums.a += Doubles<kLanes>::from(plain);
    sums.b += Doubles<kLanes>::from(weighted);
  }
  Totals totals = sums.totals();
  for_each_part(whole, row.length, [&](auto width, Index i) JAXACT_INLINE {
    constexpr int N = decltype(width)::value;
    Floats<N> plain{}, weighted{};
    add(width, i, plain, weighted);
    totals += {sum_lanes(plain), sum_lanes(weighted)};
  });
  return totals;
}

// Writes dx, and adds the row's terms to the first `Parameters` of `dscale` and `dbias`.
template <int Parameters, class T>
JAXACT_INLINE inline void differentiate(const Row<T> row, bool centered, float* dscale,
                                        float* dbias) {
  const Totals totals = sum_cotangents(row);
  const double inverse_length = 1.0 / row.length;
  const float mean = centered ? totals.a * inverse_length : 0;
  const float projection = totals.b * inverse_length;
  const float inverse_spread = row.standardize.prescale * row.standardize.slope;
  for_each_part(0, row.length, [&](auto width, Index i) JAXACT_INLINE {
    constexpr int N = decltype(width)::value;
    if constexpr (N == kLanes) {
      __builtin_prefetch(row.x + row.length + i);
      __builtin_prefetch(row.dy + row.length + i);
    }
    const Floats<N> dy = load<N>(row.dy + i), z = row.standardize(load<N>(row.x + i));
    store(row.dx + i, (dy * load<N>(row.scale + i) - mean - z * projection) * inverse_spread);
    if constexpr (Parameters >= 1) store(dscale + i, load<N>(dscale + i) + dy * z);
    if constexpr (Parameters == 2) store(dbias + i, load<N>(dbias + i) + dy);
  });
}

// `Parameters` is the number of parameters that get a gradient: none, the scale, or also the bias.
template <int Parameters, class T>
void plan_rows(const RowShape& shape, Plan& plan) {
  const Index length = shape.length;
  const auto dy = plan.operand<T>(shape.elements);
  const auto x = plan.operand<T>(shape.elements);
  const auto scale = plan.operand<float>(length);
  const auto prescale = plan.operand<float>(shape.rows);
  const auto center = plan.operand<float>(shape.rows);
  const auto slope = plan.operand<float>(shape.rows);
  const auto intercept = plan.operand<float>(shape.rows);
  const auto dx = plan.result<T>(shape.elements);

  // Each task has totals of its own, so that the order of additions does not depend on the threads.
  // They are to stay small beside the data.
  constexpr Index kLeastRowsPerTask = 8, kMostSummingTasks = 32;
  const Index most_tasks =
      Parameters == 0 ? shape.rows
                      : std::min(ceil_div(shape.rows, kLeastRowsPerTask), kMostSummingTasks);
  const Index tasks = task_count(most_tasks, 2 * shape.elements);
  const Index sums = Parameters * length, burst_rows = rows_per_burst(length);
  const auto bursts = plan.worker_scratch<float>(sums);
  const auto partial = plan.shared_scratch<double>(product({tasks, sums}));

  plan.add_stage(tasks, [=](const Task& task) {
    float* burst = task[bursts];
    double* totals = task[partial] + task.index * sums;
    std::fill_n(burst, sums, 0.f);
    std::fill_n(totals, sums, 0.0);
    const Range rows = task.share(shape.rows);
    for (Index first = rows.start; first < rows.stop; first += burst_rows) {
      for (Index i = first; i < std::min(first + burst_rows, rows.stop); ++i) {
        const Row<T> row{
            .dy = task[dy] + i * length,
            .x = task[x] + i * length,
            .scale = task[scale],
            .standardize = {task[prescale][i], task[center][i], task[slope][i], task[intercept][i]},
            .length = length,
            .dx = task[dx] + i * length,
        };
        differentiate<Parameters>(row, shape.centered, burst,
                                  Parameters == 2 ? burst + length : nullptr);
      }
      for (Index i = 0; i < sums; ++i) totals[i] += std::exchange(burst[i], 0.f);
    }
  });

  for (Index parameter = 0; parameter < Parameters; ++parameter) {
    const auto gradient = plan.result<float>(length);
    plan.add_stage(task_count(length, tasks * length), [=](const Task& task) {
      const Range columns = task.share(length);
      double* totals = task[partial] + parameter * length;
      for (Index other = 1; other < tasks; ++other) {
        for (Index i = columns.start; i < columns.stop; ++i) totals[i] += totals[other * sums + i];
      }
      std::copy(totals + columns.start, totals + columns.stop, task[gradient] + columns.start);
    });
  }
}

void plan_row_norm_grad(Attributes& attributes, Plan& plan) {
  const RowShape shape(attributes);
  const Index parameters = attributes.integer("parameters", 0, 2);
  with_element_type(attributes, [&](auto element) {
    using T = decltype(element);
    constexpr std::array planners{plan_rows<0, T>, plan_rows<1, T>, plan_rows<2, T>};
    planners[parameters](shape, plan);
  });
}

const Kernel kRowNormGrad("row_norm_grad", plan_row_norm_grad);

}  // namespace
}  // namespace jaxact
