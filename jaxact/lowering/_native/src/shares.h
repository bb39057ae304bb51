// Decides which of a stage's tasks a worker runs next.
#pragma once

#include <atomic>

#include "plan.h"

namespace jaxact {

// Each worker has a share of adjacent tasks, and helps with the others' once its own are taken. So
// from one stage or call to the next, a core tends to read the part of an array that it wrote.
class Shares {
 public:
  Shares(const Plan& plan, Index workers)
      : plan_(plan), workers_(workers), taken_(workers > 1 ? plan.stages.size() * workers : 0) {}

  // The task for one of a stage's turns, which count from 0. Each turn is to be taken once.
  Index take(size_t stage, Index turn, Index worker) {
    if (workers_ == 1 || plan_.stages[stage].order == Order::kAsListed) return turn;
    for (Index share = worker;; share = (share + 1) % workers_) {
      const Range tasks = split_range(plan_.stages[stage].tasks, workers_, share);
      std::atomic<Index>& taken = taken_[stage * workers_ + share];
      if (taken.load(std::memory_order_relaxed) >= tasks.size()) continue;
      const Index task = tasks.start + taken.fetch_add(1, std::memory_order_relaxed);
      if (task < tasks.stop) return task;
    }
  }

 private:
  const Plan& plan_;
  const Index workers_;
  std::vector<std::atomic<Index>> taken_;  // By stage and share.
};

}  // namespace jaxact
