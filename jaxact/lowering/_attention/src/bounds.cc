#include "bounds.h"

namespace jaxact::attention {
namespace {

constexpr Extremes kUnknown{-kInfinity, kInfinity};

Extremes extremes_of(const float* bias, Index count) {
  // A bias that varies and is not low is of no use here, and need not be read twice.
  if (count > 1 && bias[0] != bias[1] && !(bias[0] < kLowBias)) return kUnknown;
  return with_lanes(count, [&](auto lanes) {
    auto negated = splat<lanes>(-kInfinity), greatest = negated;
    Ints<lanes> is_nan{};
    for_each_vector<lanes>(count, [&](Index i) JAXACT_INLINE {
      const auto v = load<lanes>(bias + i);
      negated = maximum(negated, -v);
      greatest = maximum(greatest, v);
      is_nan |= v != v;
    });
    return any_lane<lanes>(is_nan) ? kUnknown
                                   : Extremes{-greatest_lane(negated), greatest_lane(greatest)};
  });
}

template <class T>
float greatest_size(const T* data, Index count) {
  // Without their signs, floats are ordered as their bits are, and a NaN is above all others.
  using Bits = Ints<kLanes>;
  Bits greatest{};
  auto add = [&](F v)
                 JAXACT_INLINE { greatest = maximum(greatest, bit_cast<Bits>(v) & INT32_MAX); };
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) add(load<kLanes>(data + i));
  if (i < count) add(load_some(data + i, count - i));
  return bit_cast<float>(greatest_lane(greatest));
}

}  // namespace

Bounds::Bounds(const Problem& p, Plan& plan) {
  if (!p.bias.differs_by_key() || p.has_few_queries()) return;
  blocks_ = ceil_div(p.keys, kSide);
  const Index bias_rows = p.bias.elements() / p.keys, key_blocks = p.examples * blocks_;
  bias_ = plan.shared_scratch<Extremes>(bias_rows * blocks_);
  keys_ = plan.shared_scratch<float>(key_blocks);
  const Index work = p.bias.elements() + p.key_rows * p.width;
  plan.add_stage(task_count(std::max(bias_rows, key_blocks), work), [*this, p, bias_rows,
                                                                     key_blocks](const Task& task) {
    auto keys_in = [&](Index block) { return std::min(kSide, p.keys - block * kSide); };
    const Range rows = task.share(bias_rows), own = task.share(key_blocks);
    for (Index row = rows.start; row < rows.stop; ++row) {
      for (Index block = 0; block < blocks_; ++block) {
        const float* bias = p.bias.data(task) + row * p.keys + block * kSide;
        task[bias_][row * blocks_ + block] = extremes_of(bias, keys_in(block));
      }
    }
    for (Index item = own.start; item < own.stop; ++item) {
      const Index block = item % blocks_, first = p.key_row(item / blocks_, block * kSide, 0);
      p.key.visit(task, [&](auto* keys) {
        task[keys_][item] =
            greatest_size(keys + first * p.width, keys_in(block) * p.key_heads * p.width);
      });
    }
  });
}

}  // namespace jaxact::attention
