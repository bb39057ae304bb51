// What the direct and Winograd's form of the gradient by the kernel have in common.
#pragma once

#include "_native/src/sums.h"

namespace jaxact::linear {

struct KernelGradientBuffers {
  Operand<float> x, dy;
  Result<float> gradient;
};

KernelGradientBuffers plan_direct_kernel_gradient(Attributes& attributes, Plan& plan);

// A result that is summed in shares. The first sums into the result, and the others into copies.
class SharedSums {
 public:
  SharedSums(Result<float> result, Index count, Index most_shares, Plan& plan)
      : result_(result),
        count_(count),
        copies_(plan.shared_scratch<float>(product({most_shares - 1, count}))) {}

  float* of(const Task& task, Index share) const {
    return share == 0 ? task[result_] : task[copies_] + (share - 1) * count_;
  }

  void add_up(Index shares, Plan& plan) const {
    if (shares == 1) return;
    plan.add_stage(task_count(count_, (shares - 1) * count_), [=, *this](const Task& task) {
      const Range own = task.share(count_);
      for_each_tile<kLanes, 1>(own.size(), [&](auto lanes, Index i) {
        constexpr int N = decltype(lanes)::value;
        Doubles<N> total{};
        for (Index share = 0; share < shares; ++share) {
          total += Doubles<N>::from(load<N>(of(task, share) + own.start + i));
        }
        store(task[result_] + own.start + i, total.rounded());
      });
    });
  }

 private:
  Result<float> result_;
  Index count_;
  SharedScratch<float> copies_;
};

}  // namespace jaxact::linear
