// The row of each entry of a compressed sparse matrix: how many rows have started by then, less 1.

#include "_native/src/plan.h"

namespace jaxact::sparse {
namespace {

void plan_entry_rows(Attributes& attributes, Plan& plan) {
  const Index count = attributes.integer("starts", 1, INT32_MAX);
  const Index entries = attributes.integer("entries", 1, INT32_MAX);
  const auto starts = plan.operand<int32_t>(count);
  const auto rows = plan.result<int32_t>(entries);

  plan.add_stage(task_count(std::min(entries, plan.threads), entries), [=](const Task& task) {
    const Range own = task.share(entries);
    int32_t* to = task[rows];
    std::fill(to + own.start, to + own.stop, 0);
    int32_t row = -1;
    for (const int32_t *start = task[starts], *end = start + count; start != end; ++start) {
      if (*start >= own.start && *start < own.stop) ++to[*start];
      row += *start >= 0 && *start < own.start;
    }
    for (Index e = own.start; e < own.stop; ++e) to[e] = row += to[e];
  });
}

const Kernel kEntryRows("entry_rows", plan_entry_rows);

}  // namespace
}  // namespace jaxact::sparse
