// `edge_sum` for edges that are sorted by their targets, given where each target's edges start.

#include "strip.h"

namespace jaxact::sparse {
namespace {

struct Edges {
  // A row's edges. Starts that are out of range or out of order never lead outside the lists.
  JAXACT_INLINE Range of_row(Index row) const {
    return {std::max<Index>(starts[row], 0), std::min<Index>(starts[row + 1], count)};
  }

  const int32_t *sources, *starts;
  const float* weights;
  Index count;
};

// The next rows' loads would wait for the end of each row, which the CPU cannot predict. So they
// are fetched early, unless x is in the cache anyway.
template <bool Fetches, class Sums>
void sum_rows(Sums sums, const Rows x, const Edges edges, Range rows, float* y) {
  for (Index row = rows.start; row < rows.stop; ++row) {
    sums.clear();
    const Range own = edges.of_row(row);
    for (Index e = own.start; e < own.stop; ++e) {
      if (Fetches) sums.fetch(x, edges.sources[std::min(e + kEdgesAhead, edges.count - 1)]);
      x.with_row(edges.sources[e],
                 [&](const float* from) JAXACT_INLINE { sums.add(from, edges.weights[e]); });
    }
    sums.write(y + row * x.width);
  }
}

// The first row of a task. Each gets about as many edges and rows together.
Index first_row(const Edges& edges, Index rows, Index tasks, Index task) {
  if (task == tasks) return rows;
  const Index work = split_point(edges.count + rows, tasks, task);
  Range left{0, task == 0 ? 0 : rows};
  while (left.size() > 0) {
    const Index middle = left.start + left.size() / 2;
    left = edges.starts[middle] + middle < work ? Range{middle + 1, left.stop}
                                                : Range{left.start, middle};
  }
  return left.start;
}

void plan_row_sum(Attributes& attributes, Plan& plan) {
  const Index count = attributes.integer("edges"), width = attributes.integer("width");
  const auto counts = read_rows(attributes);
  const Index rows = counts.second;
  const RowsOperand x(counts.first, width, read_fills(attributes).first, plan);
  const auto sources = plan.operand<int32_t>(count), starts = plan.operand<int32_t>(rows + 1);
  const auto weights = plan.operand<float>(count);
  const auto y = plan.result<float>(product({rows, width}));
  const bool is_cached = counts.first * width <= kL2Floats;

  const Index most = std::min(rows, 8 * plan.threads);
  plan.add_stage(task_count(most, work_of(count + rows, width)), [=](const Task& task) {
    const Edges edges{task[sources], task[starts], task[weights], count};
    const Rows from = x.in(task);
    const Index stop = first_row(edges, rows, task.count, task.index + 1);
    // A few rows at a time, so that all strips find their edges in the cache.
    constexpr Index kRows = 64;
    for (Index row = first_row(edges, rows, task.count, task.index); row < stop; row += kRows) {
      const Range own{row, std::min(stop, row + kRows)};
      for_each_strip(width, [&](auto sums) {
        (is_cached ? sum_rows<false, decltype(sums)>
                   : sum_rows<true, decltype(sums)>)(sums, from, edges, own, task[y]);
      });
    }
  });
}

const Kernel kRowSum("row_sum", plan_row_sum);

}  // namespace
}  // namespace jaxact::sparse
