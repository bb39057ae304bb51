// Turns the plan for one example into the plan for all examples of a `vmap`.
#pragma once

#include <array>

#include "plan.h"

namespace jaxact {

inline constexpr size_t kMostBuffers = 16;

// Each result gets a leading axis of `examples`, and so does each operand whose flag in `mapped` is
// set. An example's tasks are those of a call on it alone, so its results are the same too.
inline Plan map_plan(Plan one, Index examples, const Index* mapped) {
  require(one.operands.size() <= kMostBuffers && one.results.size() <= kMostBuffers,
          "too many buffers");
  std::array<Index, kMostBuffers> operand_steps{}, result_steps{};
  Index values = 0;
  auto add_axis = [&](Plan::Buffer& buffer) {
    const Index bytes = bytes_of(buffer.type, buffer.elements);
    buffer.elements = product({buffer.elements, examples});
    values += buffer.elements;
    return bytes;
  };
  Plan all;
  all.operands = one.operands;
  all.results = one.results;
  const size_t operands = all.operands.size(), results = all.results.size();
  for (size_t i = 0; i < operands; ++i)
    operand_steps[i] = mapped[i] ? add_axis(all.operands[i]) : 0;
  for (size_t i = 0; i < results; ++i) result_steps[i] = add_axis(all.results[i]);
  const Index shared_step = one.shared_bytes;
  all.shared_bytes = product({shared_step, examples});
  all.worker_bytes = one.worker_bytes;

  for (const Plan::Stage& stage : one.stages) {
    const Index items = product({examples, stage.tasks});
    // An example that is one task may be tiny, so those are grouped by the size of their data.
    const Index tasks =
        stage.tasks > 1 ? std::min(items, kMostTasks) : task_count(items, 4 * values);
    auto run = [=](const Task& task) {
      std::array<void*, kMostBuffers> from, to;
      const Range own = task.share(items);
      for (Index item = own.start; item < own.stop; ++item) {
        const Index example = item / stage.tasks;
        for (size_t i = 0; i < operands; ++i) {
          from[i] = static_cast<char*>(task.operands[i]) + example * operand_steps[i];
        }
        for (size_t i = 0; i < results; ++i) {
          to[i] = static_cast<char*>(task.results[i]) + example * result_steps[i];
        }
        stage.run({
            .index = item % stage.tasks,
            .count = stage.tasks,
            .operands = from.data(),
            .results = to.data(),
            .shared_scratch = task.shared_scratch + example * shared_step,
            .worker_scratch = task.worker_scratch,
        });
      }
    };
    all.add_stage(tasks, run, stage.order);
  }
  all.most_workers = std::min(product({one.most_workers, examples}), kMostTasks);
  return all;
}

}  // namespace jaxact
