// Sum and average pooling, and their gradient as a gather.

#include "_native/src/channelwise.h"

namespace jaxact::pooling {
namespace {

// `Sum`, for strips in which a sum may have overflowed although its mean would not.
template <int N, class T>
struct GuardedSum {
  // A second sum, scaled down by more than any window's size, stands in where the first overflows.
  static constexpr float kScale = 0x1p-32f;
  struct State {
    JAXACT_INLINE void operator+=(const State& other) {
      plain += other.plain;
      scaled += other.scaled;
    }

    Floats<N> plain, scaled;
  };
  JAXACT_INLINE State start(Index) const { return {Floats<N>{}, Floats<N>{}}; }
  JAXACT_INLINE void add(State& sum, Place in, Index) const {
    const Floats<N> value = load<N>(src + in.offset);
    sum += {value, value * kScale};
  }
  JAXACT_INLINE void finish(State sum, Place out) const {
    const auto finite = sum.plain - sum.plain == 0;
    const Floats<N> divisor = splat<N>(divisors[out.pixel]);
    store(dst + out.offset,
          (finite ? sum.plain : sum.scaled) / (finite ? divisor : divisor * kScale));
  }

  const T* src;
  const float* divisors;
  T* dst;
};

// Divides each window's sum by its entry of `divisors`.
template <int N, class T>
struct Sum {
  static constexpr bool kIsSum = true;

  JAXACT_INLINE Floats<N> start(Index) const { return Floats<N>{}; }
  JAXACT_INLINE void add(Floats<N>& sum, Place in, Index) const { sum += load<N>(src + in.offset); }
  JAXACT_INLINE void finish(Floats<N> sum, Place out) const {
    store(dst + out.offset, sum / divisors[out.pixel]);
  }

  void operator()(const Strip& strip, Traversal& walk) const {
    fold_strip<N, 2>(*this, strip, walk);
    const T* results = dst + (strip.dst_image + strip.dst) * walk.channels;
    Ints<N> suspect{};
    for_each_vector<N>(strip.count * walk.channels, [&](Index i) JAXACT_INLINE {
      const Floats<N> value = load<N>(results + i);
      suspect |= value - value != 0;
    });
    if (any_lane<N>(suspect))
      fold_tiles<N, 1, true>(GuardedSum<N, T>{src, divisors, dst}, strip, 0, walk);
  }

  const T* src;
  const float* divisors;
  T* dst;
};

template <int N, class T>
struct SumGradient {
  static constexpr bool kIsSum = true;

  JAXACT_INLINE Floats<N> start(Index) const { return Floats<N>{}; }
  JAXACT_INLINE void add(Floats<N>& sum, Place in, Index) const {
    sum += load<N>(src + in.offset) * reciprocals[in.pixel];
  }
  JAXACT_INLINE void finish(Floats<N> sum, Place out) const { store(dst + out.offset, sum); }
  void operator()(const Strip& strip, Traversal& walk) const {
    fold_strip<N, 2>(*this, strip, walk);
  }

  const T* src;
  const float* reciprocals;
  T* dst;
};

// There is a divisor for each window of one image. The transpose takes their reciprocals.
void plan_sum_pool(Attributes& attributes, Plan& plan) {
  const bool transposed = attributes.flag("transposed");
  const Windows windows(Geometry(attributes), transposed);
  const Index channels = attributes.integer("channels");
  const Index pooled_pixels = transposed ? windows.src_pixels : windows.dst_pixels;
  with_element_type(attributes, [&](auto element) {
    using T = decltype(element);
    const auto src = plan.operand<T>(product({windows.src_pixels, channels}));
    const auto divisors = plan.operand<float>(pooled_pixels / windows.batch);
    const auto dst = plan.result<T>(product({windows.dst_pixels, channels}));
    if (transposed) {
      fold_windows(plan, windows, channels, [=](auto lanes, const Task& task) {
        return SumGradient<decltype(lanes)::value, T>{task[src], task[divisors], task[dst]};
      });
    } else {
      fold_windows(plan, windows, channels, [=](auto lanes, const Task& task) {
        return Sum<decltype(lanes)::value, T>{task[src], task[divisors], task[dst]};
      });
    }
  });
}

const Kernel kSumPool("sum_pool", plan_sum_pool);

}  // namespace
}  // namespace jaxact::pooling
