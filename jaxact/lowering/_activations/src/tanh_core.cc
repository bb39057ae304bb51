// The costly part of a float64 tanh, from which shared_tanh.py gets both its value and its slope.

#include "_native/src/simd.h"

namespace jaxact {
namespace {

constexpr int kDoubles = kLanes / 2;
using Doubles = Vector<double, kDoubles>;
using Bits = Vector<uint64_t, kDoubles>;

// With |x| = n log(2) / 2 + r, exp(-2 |x|) is 2**-n (1 - tanh r) / (1 + tanh r). A Padé fraction
// for tanh r has short polynomials, and needs no division of its own.
JAXACT_INLINE inline Doubles core(Doubles x) {
  constexpr double kVanishes = 355.2;  // Here the slope is under the least normal number.
  constexpr double kRounder = 0x1.8p52;
  constexpr double kHalfLog2High = 0x1.62e42fefa3800p-2, kHalfLog2Low = 0x1.ef35793c76730p-46;
  const Doubles size = bit_cast<Doubles>(bit_cast<Bits>(x) << 1 >> 1);
  const Doubles a = size > kVanishes ? splat<kDoubles>(kVanishes) : size;
  const Doubles shifted = a * (1 / kHalfLog2High) + kRounder, n = shifted - kRounder;
  const Doubles r = (a - n * kHalfLog2High) - n * kHalfLog2Low, z = r * r;
  // tanh r = odd / (1 + even)
  const Doubles odd = r * z * (5. / 39 + z * (2. / 715 + z * (1. / 135135))) + r;
  const Doubles even = z * (6. / 13 + z * (10. / 429 + z * (4. / 19305)));
  // 4 * 2**-n. The low bits of `shifted` hold n.
  const Doubles lifted = bit_cast<Doubles>((1025 - bit_cast<Bits>(shifted)) << 52);
  const Doubles falling = (1 + (even - odd)) * lifted, rising = 1 + (even + odd);
  const Doubles near = (1 - lifted / 4) * (1 + even) + (1 + lifted / 4) * odd;
  const Doubles quotient = (n < 2 ? near : falling) / (falling / 4 + rising);
  const Doubles far = quotient < 0x1p-1022 ? splat<kDoubles>(0.5) : quotient * 0x1p1022;
  const Bits sign = bit_cast<Bits>(x) ^ bit_cast<Bits>(size);
  return bit_cast<Doubles>(bit_cast<Bits>(n < 2 ? quotient : far) | sign);
}

// x -> tanh x where that is under 0.48 in size, and elsewhere 2**1023 (1 - |tanh x|) with x's sign,
// which is at least 0.5 in size.
void plan_tanh_core(Attributes& attributes, Plan& plan) {
  const Index count = attributes.integer("count"), vectors = ceil_div(count, Index{kDoubles});
  const auto x = plan.operand<double>(count);
  const auto out = plan.result<double>(count);
  plan.add_stage(task_count(vectors, 2 * count), [=](const Task& task) {
    const Range own = task.share(vectors);
    const Index stop = std::min(own.stop * kDoubles, count);
    const double* from = task[x];
    double* to = task[out];
    Index i = own.start * kDoubles;
    for (; i + kDoubles <= stop; i += kDoubles) {
      const Doubles y = core(load<kDoubles>(from + i));
      std::memcpy(to + i, &y, sizeof y);
    }
    for (; i < stop; ++i) to[i] = core(splat<kDoubles>(from[i]))[0];
  });
}

const Kernel kTanhCore("tanh_core", plan_tanh_core);

}  // namespace
}  // namespace jaxact
