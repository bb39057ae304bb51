// What the direct and Winograd's form of the gradient by the kernel have in common.
#pragma once

#include <optional>

#include "_native/src/sums.h"

namespace jaxact::linear {

struct KernelGradientBuffers {
  Operand<float> x, dy;
  Result<float> gradient;
};

KernelGradientBuffers plan_direct_kernel_gradient(Attributes& attributes, Plan& plan);

// An array that is summed in shares, and then added up in the first. That is the result, if one is
// given. The others are in scratch space.
class SharedSums {
 public:
  SharedSums(std::optional<Result<float>> result, Index count, Index most_shares, Plan& plan)
      : result_(result),
        count_(count),
        copies_(plan.shared_scratch<float>(product({most_shares - result.has_value(), count}))) {}

  float* of(const Task& task, Index share) const {
    if (!result_) return task[copies_] + share * count_;
    return share == 0 ? task[*result_] : task[copies_] + (share - 1) * count_;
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
        store(of(task, 0) + own.start + i, total.rounded());
      });
    });
  }

 private:
  std::optional<Result<float>> result_;
  Index count_;
  SharedScratch<float> copies_;
};

}  // namespace jaxact::linear
