// Runs the tasks of a plan on any number of threads.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <thread>

#include "plan.h"

namespace jaxact {

// The memory of one call.
struct Memory {
  std::vector<void*> operands, results;
  char* scratch;  // What is shared, then each worker's.
  Index workers;  // How many the scratch space has room for.
  std::unique_ptr<char[]> owned_scratch;
};

// Under AddressSanitizer, a task that allocates ends the process.
#ifdef __SANITIZE_ADDRESS__
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, size_t),
                                                         void (*)(const volatile void*));

class NoAllocation {
 public:
  NoAllocation() { active_ = true; }
  ~NoAllocation() { active_ = false; }

 private:
  static void on_malloc(const volatile void*, size_t) {
    if (active_) __builtin_trap();
  }

  __attribute__((tls_model("initial-exec"))) static inline thread_local bool active_ = false;
  static inline const int installed_ =
      __sanitizer_install_malloc_and_free_hooks(on_malloc, [](const volatile void*) {});
};
#else
struct NoAllocation {
  NoAllocation() {}
};
#endif

// One worker is enough to finish a job. No worker waits for another to be scheduled, which would
// deadlock once every thread of the pool did so. Between stages a worker yields only until the
// tasks that are already running have ended.
class Job {
 public:
  Job(std::shared_ptr<const Plan> plan, Memory memory)
      : plan_(std::move(plan)), memory_(std::move(memory)) {
    for (const Plan::Stage& stage : plan_->stages) {
      total_ += stage.tasks;
      widest_ = std::max(widest_, stage.tasks);
    }
  }

  Index workers() const { return std::min(memory_.workers, widest_); }

  // Takes tasks until none is left. Returns true to the one worker that ends the last.
  bool work(Index worker) noexcept {
    const Plan::Stage* stage = plan_->stages.data();
    Index stage_start = 0;
    for (Index task; (task = next_.fetch_add(1, std::memory_order_relaxed)) < total_;) {
      for (; task >= stage_start + stage->tasks; ++stage) stage_start += stage->tasks;
      while (done_.load(std::memory_order_acquire) < stage_start) std::this_thread::yield();
      if (!failed_.load(std::memory_order_relaxed)) run(*stage, task - stage_start, worker);
      if (done_.fetch_add(1, std::memory_order_acq_rel) + 1 == total_) return true;
    }
    return false;
  }

  // Once the job has ended: the first exception of a task, or null.
  std::exception_ptr failure() const { return failure_; }

 private:
  void run(const Plan::Stage& stage, Index index, Index worker) noexcept {
    try {
      [[maybe_unused]] const NoAllocation guard;
      stage.run({
          .index = index,
          .count = stage.tasks,
          .operands = memory_.operands.data(),
          .results = memory_.results.data(),
          .shared_scratch = memory_.scratch,
          .worker_scratch = memory_.scratch + plan_->shared_bytes + worker * plan_->worker_bytes,
      });
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  const std::shared_ptr<const Plan> plan_;
  const Memory memory_;
  Index total_ = 0, widest_ = 1;
  std::atomic<Index> next_{0}, done_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
};

}  // namespace jaxact
