// Runs the tasks of a plan on any number of threads.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <thread>

#include "scratch.h"
#include "shares.h"

namespace jaxact {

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
// deadlock once every thread of the pool did so. It waits only for tasks that are already running.
class Job {
 public:
  Job(std::shared_ptr<const Plan> plan, Memory memory)
      : plan_(std::move(plan)),
        memory_(std::move(memory)),
        workers_(std::min(memory_.workers, widest_stage(*plan_))),
        shares_(*plan_, workers_) {
    for (const Plan::Stage& stage : plan_->stages) total_ += stage.tasks;
  }

  Index workers() const { return workers_; }

  // Takes tasks until none is left. Worker 0 is the caller, and must come. Returns true to the one
  // worker that is to report the job's end.
  bool work(Index worker) noexcept {
    const bool ended_last_task = take_turns(worker);
    if (worker > 0) return ended_last_task && is_second_to_arrive();
    if (ended_last_task) return true;
    linger();
    return is_second_to_arrive();
  }

  // Once the job has ended: the first exception of a task, or null.
  std::exception_ptr failure() const { return failure_; }

 private:
  static Index widest_stage(const Plan& plan) {
    Index widest = 1;
    for (const Plan::Stage& stage : plan.stages) widest = std::max(widest, stage.tasks);
    return widest;
  }

  // Returns true to the worker that ends the last task.
  bool take_turns(Index worker) noexcept {
    const std::vector<Plan::Stage>& stages = plan_->stages;
    size_t stage = 0;
    Index stage_start = 0;
    for (Index turn; (turn = next_.fetch_add(1, std::memory_order_relaxed)) < total_;) {
      for (; turn >= stage_start + stages[stage].tasks; ++stage) stage_start += stages[stage].tasks;
      while (done_.load(std::memory_order_acquire) < stage_start) std::this_thread::yield();
      if (!failed_.load(std::memory_order_relaxed)) {
        run(stages[stage], shares_.take(stage, turn - stage_start, worker), worker);
      }
      if (done_.fetch_add(1, std::memory_order_acq_rel) + 1 == total_) return true;
    }
    return false;
  }

  // The program goes on in the thread that reports the end. If that is the caller's, no thread has
  // to be woken and each keeps its share. So it waits for about as long as waking one would take.
  void linger() const {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point limit = Clock::now() + std::chrono::microseconds(20);
    while (!one_has_arrived_.load(std::memory_order_relaxed) && Clock::now() < limit) continue;
  }

  // Of two: the caller, and the helper that ends the last task.
  bool is_second_to_arrive() { return one_has_arrived_.exchange(true, std::memory_order_acq_rel); }

  void run(const Plan::Stage& stage, Index index, Index worker) noexcept {
    try {
      const Task task{
          .index = index,
          .count = stage.tasks,
          .operands = memory_.operands.data(),
          .results = memory_.results.data(),
          .shared_scratch = memory_.scratch,
          .worker_scratch = worker_scratch(*plan_, memory_, worker),
      };
      [[maybe_unused]] const NoAllocation guard;
      stage.run(task);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  const std::shared_ptr<const Plan> plan_;
  const Memory memory_;
  const Index workers_;
  Shares shares_;
  Index total_ = 0;
  std::atomic<Index> next_{0}, done_{0};
  std::atomic<bool> one_has_arrived_{false}, failed_{false};
  std::exception_ptr failure_;
};

}  // namespace jaxact
