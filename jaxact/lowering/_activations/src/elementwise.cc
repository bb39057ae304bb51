// Shares an activation's values among tasks, and brings them into float32.

#include "elementwise.h"

namespace jaxact {
namespace {

// Values that are not float32, or that do not fill a step, pass through buffers of this size.
constexpr Index kBlock = 768;
static_assert(kBlock % kStep == 0);

template <class T>
void run_through_buffers(Loop* run, const T* x, const T* dy, T* out, Range range) {
  alignas(kCacheLineBytes) float values[kBlock] = {}, cotangents[kBlock] = {};
  for (Index start = range.start; start < range.stop; start += kBlock) {
    const Index count = std::min(kBlock, range.stop - start);
    convert(x + start, count, values);
    if (dy) convert(dy + start, count, cotangents);
    run(values, cotangents, values, round_up(count, kStep));
    convert(values, count, out + start);
  }
}

}  // namespace

void apply(Loop* run, const float* x, const float* dy, float* out, Index count) {
  const Index whole = count / kStep * kStep;
  run(x, dy, out, whole);
  if (whole == count) return;
  float rest[kStep] = {}, cotangents[kStep] = {};
  convert(x + whole, count - whole, rest);
  convert(dy + whole, count - whole, cotangents);
  run(rest, cotangents, rest, kStep);
  convert(rest, count - whole, out + whole);
}

void plan_elementwise(Attributes& attributes, Plan& plan, Loop* run, bool gradient) {
  const Index count = attributes.integer("count"), blocks = ceil_div(count, kBlock);
  with_element_type(attributes, [&](auto element) {
    using T = decltype(element);
    const auto dy = gradient ? plan.operand<T>(count) : Operand<T>{};
    const auto x = plan.operand<T>(count);
    const auto out = plan.result<T>(count);
    plan.add_stage(task_count(blocks, count), [=](const Task& task) {
      const Range own = task.share(blocks);
      Range rest = {own.start * kBlock, std::min(own.stop * kBlock, count)};
      const T* cotangents = gradient ? task[dy] : nullptr;
      if constexpr (std::is_same_v<T, float>) {
        const Index whole = rest.size() / kStep * kStep, at = rest.start;
        run(task[x] + at, gradient ? cotangents + at : nullptr, task[out] + at, whole);
        rest.start += whole;
      }
      if (rest.size() > 0) run_through_buffers(run, task[x], cotangents, task[out], rest);
    });
  });
}

}  // namespace jaxact
