// Max pooling, and its gradient as a gather.

#include "_native/src/channelwise.h"

namespace jaxact::pooling {
namespace {

// A tile's pixels. Short vectors are few, which leaves registers for more.
template <int N>
constexpr int kPixels = N == kLanes ? 1 : 4 / kMostVectors<N> * (kLanes == 16 ? 2 : 1);

template <int N, class T>
struct Max {
  static constexpr bool kIsSum = false;
  struct State {
    Floats<N> largest;
    Ints<N> saw_nan;
  };
  JAXACT_INLINE State start(Index) const { return {splat<N>(-kInfinity), Ints<N>{}}; }
  JAXACT_INLINE void add(State& state, Place in, Index) const {
    Floats<N> value = load<N>(src + in.offset);
    state = {maximum(value, state.largest), state.saw_nan | (value != value)};
  }
  JAXACT_INLINE void finish(State state, Place out) const {
    // All ones are a NaN.
    store(dst + out.offset, bit_cast<Floats<N>>(bit_cast<Ints<N>>(state.largest) | state.saw_nan));
  }
  void operator()(const Strip& strip, Traversal& walk) const {
    fold_strip<N, kPixels<N>>(*this, strip, walk);
  }

  const T* src;
  T* dst;
};

// Also records the winning tap: the first NaN, else the first largest, or -1 in an empty window.
template <int N, class T>
struct Argmax {
  static constexpr bool kIsSum = false;
  struct State {
    Floats<N> largest;
    Ints<N> tap;
  };
  JAXACT_INLINE State start(Index) const { return {splat<N>(-kInfinity), splat<N>(-1)}; }
  JAXACT_INLINE void add(State& state, Place in, Index tap) const {
    Floats<N> value = load<N>(src + in.offset);
    // Taps come last to first, so a tie, also with the initial -inf, goes to the earlier one.
    Ints<N> wins = (value >= state.largest) | (value != value);
    state = {wins ? value : state.largest, wins ? splat<N>(static_cast<int32_t>(tap)) : state.tap};
  }
  JAXACT_INLINE void finish(State state, Place out) const {
    store(dst + out.offset, state.largest);
    store(taps + out.offset, state.tap);
  }
  void operator()(const Strip& strip, Traversal& walk) const {
    fold_strip<N, kPixels<N>>(*this, strip, walk);
  }

  const T* src;
  T* dst;
  int32_t* taps;
};

template <int N, class T>
struct MaxGradient {
  static constexpr bool kIsSum = true;

  JAXACT_INLINE Floats<N> start(Index) const { return Floats<N>{}; }
  JAXACT_INLINE void add(Floats<N>& sum, Place in, Index tap) const {
    Ints<N> won = load<N>(taps + in.offset) == static_cast<int32_t>(tap);
    sum += bit_cast<Floats<N>>(won & bit_cast<Ints<N>>(load<N>(src + in.offset)));
  }
  JAXACT_INLINE void finish(Floats<N> sum, Place out) const { store(dst + out.offset, sum); }
  void operator()(const Strip& strip, Traversal& walk) const {
    fold_strip<N, 2>(*this, strip, walk);
  }

  const T* src;
  const int32_t* taps;
  T* dst;
};

void plan_max_pool(Attributes& attributes, Plan& plan) {
  const Windows windows(Geometry(attributes), false);
  const Index channels = attributes.integer("channels");
  const Index outputs = product({windows.dst_pixels, channels});
  const bool with_taps = attributes.flag("with_taps");
  with_element_type(attributes, [&](auto element) {
    using T = decltype(element);
    const auto x = plan.operand<T>(product({windows.src_pixels, channels}));
    const auto y = plan.result<T>(outputs);
    if (with_taps) {
      const auto taps = plan.result<int32_t>(outputs);
      fold_windows(plan, windows, channels, [=](auto lanes, const Task& task) {
        return Argmax<decltype(lanes)::value, T>{task[x], task[y], task[taps]};
      });
    } else {
      fold_windows(plan, windows, channels, [=](auto lanes, const Task& task) {
        return Max<decltype(lanes)::value, T>{task[x], task[y]};
      });
    }
  });
}

void plan_max_pool_grad(Attributes& attributes, Plan& plan) {
  const Windows windows(Geometry(attributes), true);
  const Index channels = attributes.integer("channels");
  const Index pooled = product({windows.src_pixels, channels});
  with_element_type(attributes, [&](auto element) {
    using T = decltype(element);
    const auto dy = plan.operand<T>(pooled);
    const auto taps = plan.operand<int32_t>(pooled);
    const auto dx = plan.result<T>(product({windows.dst_pixels, channels}));
    fold_windows(plan, windows, channels, [=](auto lanes, const Task& task) {
      return MaxGradient<decltype(lanes)::value, T>{task[dy], task[taps], task[dx]};
    });
  });
}

const Kernel kMaxPool("max_pool", plan_max_pool);
const Kernel kMaxPoolGrad("max_pool_grad", plan_max_pool_grad);

}  // namespace
}  // namespace jaxact::pooling
