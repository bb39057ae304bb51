// The pools of max_pool.cc and sum_pool.cc, with the vectors along the image.

#include <memory>

#include "_native/src/planes.h"

namespace jaxact::pooling {
namespace {

using Lanes = Floats<kLanes>;
using Flags = Ints<kLanes>;

struct PlaneMax {
  static constexpr bool kIsSum = false;
  static constexpr Index inputs = 1;
  struct State {
    Lanes largest;
    Flags saw_nan;
  };
  JAXACT_INLINE State start() const { return {splat<kLanes>(-kInfinity), Flags{}}; }
  JAXACT_INLINE void add(State& state, Index, Index offset, Index) const {
    const Lanes value = load<kLanes>(x + offset);
    state = {maximum(value, state.largest), state.saw_nan | (value != value)};
  }
  JAXACT_INLINE void finish(State state, Index offset) const {
    store(y + offset, bit_cast<Flags>(state.largest) | state.saw_nan);  // All ones are a NaN.
  }

  const float* x;
  float* y;
};

struct PlaneArgmax {
  static constexpr bool kIsSum = false;
  static constexpr Index inputs = 1;
  struct State {
    Lanes largest;
    Flags tap;
  };
  JAXACT_INLINE State start() const { return {splat<kLanes>(-kInfinity), splat<kLanes>(-1)}; }
  JAXACT_INLINE void add(State& state, Index, Index offset, Index tap) const {
    const Lanes value = load<kLanes>(x + offset);
    const Flags wins = (value >= state.largest) | (value != value);
    const Flags own = load<kLanes>(inside + offset) != 0 ? splat<kLanes>(int32_t(tap)) : state.tap;
    state = {wins ? value : state.largest, wins ? own : state.tap};
  }
  JAXACT_INLINE void finish(State state, Index offset) const {
    store(y + offset, state.largest);
    store(taps + offset, state.tap);
  }

  const float *x, *inside;
  float* y;
  int32_t* taps;
};

struct PlaneMaxGradient {
  static constexpr bool kIsSum = true;
  static constexpr Index inputs = 1;
  JAXACT_INLINE Lanes start() const { return Lanes{}; }
  JAXACT_INLINE void add(Lanes& sum, Index, Index offset, Index tap) const {
    sum += load<kLanes>(taps + offset) == int32_t(tap) ? load<kLanes>(dy + offset) : Lanes{};
  }
  JAXACT_INLINE void finish(Lanes sum, Index offset) const { store(dx + offset, sum); }

  const float* dy;
  const int32_t* taps;
  float* dx;
};

// A second sum, scaled down by more than any window's size, stands in where the first overflows.
struct PlaneSum {
  static constexpr bool kIsSum = true;
  static constexpr Index inputs = 1;
  static constexpr float kScale = 0x1p-32f;
  struct State {
    JAXACT_INLINE void operator+=(const State& other) {
      plain += other.plain;
      scaled += other.scaled;
    }

    Lanes plain, scaled;
  };
  JAXACT_INLINE State start() const { return {Lanes{}, Lanes{}}; }
  JAXACT_INLINE void add(State& sum, Index, Index offset, Index) const {
    const Lanes value = load<kLanes>(x + offset);
    sum += {value, value * kScale};
  }
  JAXACT_INLINE void finish(State sum, Index offset) const {
    const Flags finite = sum.plain - sum.plain == 0;
    const Lanes divisor = load<kLanes>(divisors + offset);
    store(y + offset, (finite ? sum.plain : sum.scaled) / (finite ? divisor : divisor * kScale));
  }

  const float *x, *divisors;
  float* y;
};

struct PlaneSumGradient {
  static constexpr bool kIsSum = true;
  static constexpr Index inputs = 1;
  JAXACT_INLINE Lanes start() const { return Lanes{}; }
  JAXACT_INLINE void add(Lanes& sum, Index, Index offset, Index) const {
    sum += load<kLanes>(dy + offset) * load<kLanes>(reciprocals + offset);
  }
  JAXACT_INLINE void finish(Lanes sum, Index offset) const { store(dx + offset, sum); }

  const float *dy, *reciprocals;
  float* dx;
};

// A pool's planes, with buffers for the data on both sides.
struct Pool {
  Pool(Attributes& attributes, bool transposed, Plan& plan)
      : channels(attributes.integer("channels")),
        planes(Geometry(attributes), transposed, channels, channels, plan),
        src(planes.buffers(planes.src, plan)),
        dst(planes.buffers(planes.dst, plan)) {}

  // Folds each channel with the op that `make_op` gives for the offset of its first buffer.
  template <class MakeOp>
  void fold(const PlaneTile& tile, MakeOp make_op) const {
    for (Index c = 0; c < channels; ++c) planes.fold(tile, make_op(c * planes.buffer_size));
  }

  const Index channels;
  const Planes planes;
  const WorkerScratch<float> src, dst;
};

// Adds the stage that copies each tile in, calls `f(task, tile, whether it moved)`, and copies out.
template <class T, class F>
void for_each_pool_tile(std::shared_ptr<const Pool> pool, Operand<T> from, float fill, Result<T> to,
                        Plan& plan, F f) {
  plan.add_stage(pool->planes.tasks(pool->channels), [=](const Task& task) {
    const Planes& planes = pool->planes;
    const Range own = task.share(planes.tiles());
    LastPlace place;
    for (Index i = own.start; i < own.stop; ++i) {
      const PlaneTile tile = planes.tile(i);
      planes.read(task, tile, task[from], fill, task[pool->src]);
      f(task, tile, place.moves_to(tile));
      planes.write(task, tile, task[pool->dst], task[to]);
    }
  });
}

template <class T>
void plan_max(Attributes& attributes, Plan& plan) {
  const auto pool = std::make_shared<const Pool>(attributes, false, plan);
  const auto x = plan.operand<T>(pool->planes.src_elements());
  const auto y = plan.result<T>(pool->planes.dst_elements());
  if (!attributes.flag("with_taps")) {
    return for_each_pool_tile(
        pool, x, -kInfinity, y, plan, [=](const Task& task, PlaneTile tile, bool) {
          pool->fold(
              tile, [&](Index at) { return PlaneMax{task[pool->src] + at, task[pool->dst] + at}; });
        });
  }
  const auto taps = plan.result<int32_t>(pool->planes.dst_elements());
  const auto inside = pool->planes.buffers(pool->planes.src, plan);
  const auto winners = pool->planes.buffers<int32_t>(pool->planes.dst, plan);
  for_each_pool_tile(pool, x, -kInfinity, y, plan,
                     [=](const Task& task, PlaneTile tile, bool moved) {
                       if (moved) pool->planes.read_pixels(task, tile, nullptr, task[inside]);
                       pool->fold(tile, [&](Index at) {
                         return PlaneArgmax{task[pool->src] + at, task[inside],
                                            task[pool->dst] + at, task[winners] + at};
                       });
                       pool->planes.write(task, tile, task[winners], task[taps]);
                     });
}

template <class T>
void plan_max_gradient(Attributes& attributes, Plan& plan) {
  const auto pool = std::make_shared<const Pool>(attributes, true, plan);
  const auto dy = plan.operand<T>(pool->planes.src_elements());
  const auto taps = plan.operand<int32_t>(pool->planes.src_elements());
  const auto dx = plan.result<T>(pool->planes.dst_elements());
  const auto winners = pool->planes.buffers<int32_t>(pool->planes.src, plan);
  for_each_pool_tile(pool, dy, 0.f, dx, plan, [=](const Task& task, PlaneTile tile, bool) {
    pool->planes.read(task, tile, task[taps], -1, task[winners]);
    pool->fold(tile, [&](Index at) {
      return PlaneMaxGradient{task[pool->src] + at, task[winners] + at, task[pool->dst] + at};
    });
  });
}

template <class T>
void plan_sum(Attributes& attributes, Plan& plan) {
  const bool transposed = attributes.flag("transposed");
  const auto pool = std::make_shared<const Pool>(attributes, transposed, plan);
  const Side& pooled = transposed ? pool->planes.src : pool->planes.dst;
  const auto from = plan.operand<T>(pool->planes.src_elements());
  const auto divisors = plan.operand<float>(pooled.height * pooled.width);
  const auto to = plan.result<T>(pool->planes.dst_elements());
  const auto own = pool->planes.buffers(pooled, plan);
  for_each_pool_tile(pool, from, 0.f, to, plan, [=](const Task& task, PlaneTile tile, bool moved) {
    const float* src = task[pool->src];
    float* dst = task[pool->dst];
    if (transposed) {
      if (moved) pool->planes.read_pixels(task, tile, task[divisors], task[own]);
      pool->fold(tile, [&](Index at) { return PlaneSumGradient{src + at, task[own], dst + at}; });
    } else {
      if (moved) pool->planes.read_outputs(task, tile, task[divisors], 1, 1.f, task[own]);
      pool->fold(tile, [&](Index at) { return PlaneSum{src + at, task[own], dst + at}; });
    }
  });
}

const Kernel kMaxPool("plane_max_pool", plan_by_type<plan_max<float>, plan_max<Bf16>>);
const Kernel kMaxPoolGrad("plane_max_pool_grad",
                          plan_by_type<plan_max_gradient<float>, plan_max_gradient<Bf16>>);
const Kernel kSumPool("plane_sum_pool", plan_by_type<plan_sum<float>, plan_sum<Bf16>>);

}  // namespace
}  // namespace jaxact::pooling
