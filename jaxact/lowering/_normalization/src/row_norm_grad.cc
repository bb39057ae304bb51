// The gradients of layer and RMS normalisation. With z the standardised row and g = dy * scale,
//
//   dx = (g - mean(g) - z * mean(g * z)) / spread,   dscale = sum(dy * z),   dbias = sum(dy),
//
// where the means are along a row and the sums are over the rows. RMS normalisation has no mean(g).

#include <array>

#include "row_norm.h"

namespace jaxact::normalization {
namespace {

template <class T>
struct Row {
  const T *dy, *x;
  const float* scale;
  Standardizer standardize;
  T* dx;
};

// sum(g) and sum(g * z).
template <class T>
JAXACT_INLINE inline Totals sum_cotangents(const Row<T>& row, const RowWalk& walk) {
  Sums<kLanes> sums{};
  for (Index start = 0; start < walk.length; start += kBurst * kLanes) {
    Floats<kLanes> plain{}, weighted{};
    auto add = [&](Index i, auto once) JAXACT_INLINE {
      __builtin_prefetch(row.dx + i, 1);
      const Floats<kLanes> g = load<kLanes>(row.dy + i) * load<kLanes>(row.scale + i);
      plain += once(g, 0);
      weighted += once(g * row.standardize(load<kLanes>(row.x + i)), 0);
    };
    walk.each(add, {start, start + kBurst * kLanes});
    sums.a += Doubles<kLanes>::from(plain);
    sums.b += Doubles<kLanes>::from(weighted);
  }
  return sums.totals();
}

// Writes dx, and adds the row's terms to the first `Parameters` of `dscale` and `dbias`. Those have
// their vectors one after another, as `slot_of` says.
template <int Parameters, class T>
JAXACT_INLINE inline void differentiate(const Row<T> row, const RowWalk& walk, bool centered,
                                        float* dscale, float* dbias) {
  const Totals totals = sum_cotangents(row, walk);
  const double inverse_length = 1.0 / walk.length;
  const float mean = centered ? totals.a * inverse_length : 0;
  const float projection = totals.b * inverse_length;
  const float inverse_spread = row.standardize.prescale * row.standardize.slope;
  Index slot = 0;
  walk.each([&](Index i, auto) JAXACT_INLINE {
    __builtin_prefetch(row.x + walk.length + i);
    __builtin_prefetch(row.dy + walk.length + i);
    const Floats<kLanes> dy = load<kLanes>(row.dy + i),
                         z = row.standardize(load<kLanes>(row.x + i));
    store(row.dx + i, (dy * load<kLanes>(row.scale + i) - mean - z * projection) * inverse_spread);
    if constexpr (Parameters >= 1) store(dscale + slot, load<kLanes>(dscale + slot) + dy * z);
    if constexpr (Parameters == 2) store(dbias + slot, load<kLanes>(dbias + slot) + dy);
    slot += kLanes;
  });
}

// The same for short rows. It turns `dy` into dx, and `terms` keeps a sum for each lane.
template <int Parameters>
void differentiate(Columns& dy, Columns& x, const Standardizers& standardize, const float* scale,
                   Index length, bool centered, Floats<kLanes>* terms) {
  Floats<kLanes> plain{}, weighted{};
  for (Index i = 0; i < length; ++i) {
    const Floats<kLanes> z = standardize(x[i]), g = dy[i] * scale[i];
    x.set(i, z);
    plain += g;
    weighted += g * z;
    if constexpr (Parameters >= 1) terms[i] += dy[i] * z;
    if constexpr (Parameters == 2) terms[length + i] += dy[i];
  }
  const Floats<kLanes> mean = centered ? plain / float(length) : Floats<kLanes>{};
  const Floats<kLanes> projection = weighted / float(length);
  const Floats<kLanes> inverse_spread = standardize.prescale * standardize.slope;
  for (Index i = 0; i < length; ++i) {
    dy.set(i, (dy[i] * scale[i] - mean - x[i] * projection) * inverse_spread);
  }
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
  constexpr Index kLeastRowsPerTask = 8, kManyRowsPerTask = 256, kFewSummingTasks = 32;
  const Index summing_tasks =
      std::max(std::min(ceil_div(shape.rows, kLeastRowsPerTask), kFewSummingTasks),
               shape.rows / kManyRowsPerTask);
  const Index tasks = task_count(Parameters == 0 ? shape.rows : summing_tasks, 2 * shape.elements);
  const Index sums = Parameters * length, burst_rows = rows_per_burst(length);
  const Index slots = round_up(length, kMostLanes);
  const auto bursts = plan.worker_scratch<float>(Parameters * slots);
  const auto partial = plan.shared_scratch<double>(product({tasks, sums}));

  // Both add the parameters' terms of a task's rows to `totals`.
  auto long_rows = [=](const Task& task, Range rows, double* totals) {
    float* burst = task[bursts];
    const RowWalk walk(length);
    for (Index first = rows.start; first < rows.stop; first += burst_rows) {
      std::fill_n(burst, Parameters * slots, 0.f);
      for (Index i = first; i < std::min(first + burst_rows, rows.stop); ++i) {
        const Row<T> row{
            .dy = task[dy] + i * length,
            .x = task[x] + i * length,
            .scale = task[scale],
            .standardize = {task[prescale][i], task[center][i], task[slope][i], task[intercept][i]},
            .dx = task[dx] + i * length,
        };
        differentiate<Parameters>(row, walk, shape.centered, burst,
                                  Parameters == 2 ? burst + slots : nullptr);
      }
      for (Index parameter = 0; parameter < Parameters; ++parameter) {
        const float* from = burst + parameter * slots;
        double* to = totals + parameter * length;
        const Index whole = length / kLanes * kLanes;
        for (Index i = 0; i < whole; ++i) to[i] += from[i];
        for (Index i = whole; i < length; ++i) to[i] += from[slot_of<kLanes>(length, i)];
      }
    }
  };
  auto short_rows = [=](const Task& task, Range rows, double* totals) {
    Columns cotangents, data;
    Floats<kLanes> burst[2 * kShortRow];
    for (Index first = rows.start; first < rows.stop; first += kBurst * kLanes) {
      std::fill_n(burst, sums, Floats<kLanes>{});
      for (Index i = first; i < std::min(first + kBurst * kLanes, rows.stop); i += kLanes) {
        const Index count = std::min<Index>(kLanes, rows.stop - i);
        auto saved = [&](Operand<float> operand) { return load_first(task[operand] + i, count); };
        cotangents.read(task[dy] + i * length, count, length);
        data.read(task[x] + i * length, count, length);
        differentiate<Parameters>(cotangents, data,
                                  {saved(prescale), saved(center), saved(slope), saved(intercept)},
                                  task[scale], length, shape.centered, burst);
        cotangents.write(task[dx] + i * length, count, length);
      }
      for (Index i = 0; i < sums; ++i) totals[i] += sum_lanes(burst[i]);
    }
  };
  plan.add_stage(tasks, [=](const Task& task) {
    double* totals = task[partial] + task.index * sums;
    std::fill_n(totals, sums, 0.0);
    if (length < kShortRow) return short_rows(task, task.share(shape.rows), totals);
    long_rows(task, task.share(shape.rows), totals);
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
}  // namespace jaxact::normalization
