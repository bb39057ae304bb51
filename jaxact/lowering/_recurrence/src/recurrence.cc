// A whole recurrent loop. Its rows never meet, so each task takes some of them through all the
// steps, and no thread waits for another. The weights are packed once.

#include <memory>

#include "instructions.h"

namespace jaxact::recurrence {
namespace {

using Code = std::vector<Instruction>;

// So many rows read the weights seldom enough, and their registers stay in the L2 cache.
constexpr Index kMostRows = 8 * matrix::kRows;
// So many multiply-adds repay waking a thread.
constexpr double kWorkPerTask = 0x1p21;

class Recurrence {
 public:
  Recurrence(Attributes& attributes, Plan& plan)
      : tables_(attributes, plan),
        is_reversed_(attributes.flag("reversed")),
        before_(read_code(attributes, "before")),
        each_step_(read_code(attributes, "each_step")),
        after_(read_code(attributes, "after")),
        tasks_(count_tasks(plan.threads)),
        registers_(plan.worker_scratch<float>(
            product({ceil_div(tables_.rows, tasks_), tables_.row_floats}))) {}

  Index tasks() const { return tasks_; }
  Index packing_tasks() const { return tables_.packs ? task_count(tasks_, weights()) : 0; }

  void pack(const Task& task) const {
    for (const Weights& w : tables_.matrices) {
      const matrix::Stored stored{reinterpret_cast<const char*>(task[w.stored]), Type::kF32,
                                  w.terms_are_adjacent ? w.terms : w.columns, w.terms_are_adjacent};
      const Range own = task.share(w.panels());
      for (Index panel = own.start; panel < own.stop; ++panel) {
        matrix::pack_floats(stored, {w.columns_of(panel), {0, w.terms}},
                            {w.packed_panel(task, panel), matrix::kColumns, false});
      }
    }
  }

  void compute(const Task& task) const {
    const Range own = task.share(tables_.rows);
    Frame frame{task, task[registers_], own, own, 0};
    // Subnormal numbers in the padding might be slow.
    std::fill_n(frame.registers, own.size() * tables_.row_floats, 0.f);
    run(before_, frame);
    for (Index i = 0; i < tables_.steps; ++i) {
      frame.step = is_reversed_ ? tables_.steps - 1 - i : i;
      run(each_step_, frame);
    }
    run(after_, frame);
  }

 private:
  Code read_code(Attributes& attributes, const std::string& name) const {
    Code code;
    read_table(attributes, name, kInstructionWords,
               [&](const Index* words) { code.push_back(decode(words, tables_)); });
    return code;
  }

  Index weights() const {
    Index count = 0;
    for (const Weights& w : tables_.matrices) count += w.terms * w.columns;
    return count;
  }

  // Each busy thread gets as many as the others.
  Index count_tasks(Index threads) const {
    const double work = static_cast<double>(weights()) * tables_.rows * tables_.steps;
    const Index busy = std::clamp<double>(work / kWorkPerTask, 1, threads);
    return std::min(tables_.rows, round_up(ceil_div(tables_.rows, kMostRows), busy));
  }

  // What lies between two products is done for a few rows at a time, within the L1 cache.
  void run(const Code& code, const Frame& all) const {
    const Index few = std::max<Index>(2 * kL1Floats / std::max<Index>(tables_.row_floats, 1), 1);
    for (auto first = code.begin(); first != code.end();) {
      const auto next = std::find_if(first, code.end(), [](auto& one) { return one.is_product; });
      for (Index row = all.rows.start; first != next && row < all.rows.stop; row += few) {
        Frame frame = all;
        frame.rows = {row, std::min(row + few, all.rows.stop)};
        for (auto one = first; one != next; ++one) one->run(frame);
      }
      if (next == code.end()) return;
      next->run(all);
      first = next + 1;
    }
  }

  const Tables tables_;
  const bool is_reversed_;
  const Code before_, each_step_, after_;
  const Index tasks_;
  const WorkerScratch<float> registers_;
};

const Kernel kRecurrence("recurrence", [](Attributes& attributes, Plan& plan) {
  const auto loop = std::make_shared<const Recurrence>(attributes, plan);
  if (loop->packing_tasks() > 0) {
    plan.add_stage(loop->packing_tasks(), [=](const Task& task) { loop->pack(task); });
  }
  plan.add_stage(loop->tasks(), [=](const Task& task) { loop->compute(task); });
});

}  // namespace
}  // namespace jaxact::recurrence
