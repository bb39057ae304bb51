// `dots[e] = x[sources[e]] @ y[targets[e]]`, which is the gradient by the edges' weights.

#include "rows.h"

namespace jaxact::sparse {
namespace {

constexpr int kAtOnce = 4;

Floats<kAtOnce> dot_products(const float* const (&a)[kAtOnce], const float* const (&b)[kAtOnce],
                             Index width) {
  Floats<kLanes> sums[kAtOnce] = {};
  auto add = [&](Index c, auto lanes) JAXACT_INLINE {
    unroll<kAtOnce>([&](int i) JAXACT_INLINE {
      sums[i] += load_first(a[i] + c, lanes) * load_first(b[i] + c, lanes);
    });
  };
  Index c = 0;
  for (; c + kLanes <= width; c += kLanes) add(c, Constant<kLanes>{});
  if (c < width) add(c, width - c);
  return sum_each(sums);
}

void plan_edge_dots(Attributes& attributes, Plan& plan) {
  const Index edges = attributes.integer("edges"), width = attributes.integer("width");
  const auto rows = read_rows(attributes);
  const auto fills = read_fills(attributes);
  const RowsOperand x(rows.first, width, fills.first, plan);
  const RowsOperand y(rows.second, width, fills.second, plan);
  const auto sources = plan.operand<int32_t>(edges), targets = plan.operand<int32_t>(edges);
  const auto dots = plan.result<float>(edges);

  plan.add_stage(task_count(edges, work_of(edges, width)), [=](const Task& task) {
    const Range own = task.share(edges);
    const Rows left = x.in(task), right = y.in(task);
    for (Index e = own.start; e < own.stop; e += kAtOnce) {
      const float *a[kAtOnce], *b[kAtOnce];
      unroll<kAtOnce>([&](int i) JAXACT_INLINE {
        const Index edge = std::min(e + i, edges - 1);
        a[i] = left.filled, b[i] = right.filled;  // Zeros, if the edge is skipped.
        left.with_row(task[sources][edge], [&](const float* source) JAXACT_INLINE {
          right.with_row(task[targets][edge],
                         [&](const float* target) JAXACT_INLINE { a[i] = source, b[i] = target; });
        });
      });
      const Floats<kAtOnce> found = dot_products(a, b, width);
      for (Index i = 0; i < std::min<Index>(kAtOnce, own.stop - e); ++i) {
        task[dots][e + i] = found[i];
      }
    }
  });
}

const Kernel kEdgeDots("edge_dots", plan_edge_dots);

}  // namespace
}  // namespace jaxact::sparse
