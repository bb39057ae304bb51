// Convolutions with narrow groups, and their transposes.

#include "_activations/src/epilogue.h"
#include "narrow_groups.h"

namespace jaxact::linear {
namespace {

void finish_strip(const Epilogue& epilogue, const Strip& strip, const Traversal& walk, float* dst) {
  if (!epilogue.curve) return;
  dst += (strip.dst_image + strip.dst) * walk.channels;
  if (walk.dst_step == 1) return epilogue.finish(dst, strip.count * walk.channels);
  for (Index p = 0; p < strip.count; ++p) {
    epilogue.finish(dst + p * walk.dst_step * walk.channels, walk.channels);
  }
}

template <int N, class T>
struct Depthwise {
  static constexpr bool kIsSum = true;
  // A sliding tile has this many pixels: enough to reuse its inputs, and no more sums than leave
  // registers for the weights.
  static constexpr int kLeastSlide = 4, kMostSlide = 8;

  JAXACT_INLINE Floats<N> start(Index channel) const { return load<N>(bias + channel); }
  JAXACT_INLINE void add(Floats<N>& sum, Place in, Index tap) const {
    sum += load<N>(src + in.offset) * load<N>(kernel + tap * channels + in.channel);
  }
  JAXACT_INLINE void finish(Floats<N> sum, Place out) const {
    store(dst + out.offset, epilogue ? epilogue(sum, out.channel) : sum);
  }

  void operator()(const Strip& strip, Traversal& walk) const {
    compute(strip, walk);
    if constexpr (std::is_same_v<T, float>) finish_strip(epilogue, strip, walk, dst);
  }

  void compute(const Strip& strip, Traversal& walk) const {
    if constexpr (N == kLanes) {
      if (strip.count >= kLeastSlide && strip.taps_per_row > 1 &&
          strip.taps_per_row <= kLongestRun && walk.tap_spacing == 1 && walk.src_step <= 2) {
        return walk.src_step == 1 ? slide<1>(strip, walk) : slide<2>(strip, walk);
      }
    }
    fold_strip<N, 3>(*this, strip, walk);
  }

  // Where neighbouring windows overlap, an input that is loaded once serves several outputs. The
  // strip is cut into tiles of the one size that wastes least when the last overlaps the one
  // before.
  template <int Stride, int P = kMostSlide>
  void slide(const Strip& strip, Traversal& walk) const {
    if constexpr (P > kLeastSlide) {
      if (ceil_div(strip.count, ceil_div(strip.count, kMostSlide)) < P)
        return slide<Stride, P - 1>(strip, walk);
    }
    for_each_vector<P>(strip.count,
                       [&](Index first) { slide_tile<Stride, P>(strip, first, walk); });
  }

  template <int Stride, int P>
  __attribute__((noinline)) void slide_tile(const Strip& strip, Index first,
                                            Traversal& walk) const {
    const Index pitch = channels, dst_stride = walk.dst_step * pitch, per_row = strip.taps_per_row;
    const T* x = src + (strip.src_image + strip.src + first * Stride) * pitch;
    T* y = dst + (strip.dst_image + strip.dst) * pitch + first * dst_stride;
    const Tap *taps = strip.taps.begin(), *end = strip.taps.end();
    const Index tap_stride = taps == end ? 0 : (taps[1].number - taps[0].number) * pitch;
    const float *weights = kernel, *biases = bias;
    const Epilogue own_epilogue = epilogue;
    Floats<N> earlier[P] = {};  // The total of the finished runs, where a window has several.
    for_each_vector<N>(pitch, [&](Index c) JAXACT_INLINE {
      walk.advance(P * N);
      Floats<N> sums[P];
      unroll<P>([&](int p) JAXACT_INLINE { sums[p] = load<N>(biases + c); });
      const Tap* run = taps;
      for (const Tap* row = taps; row != end; row += per_row) {
        if (__builtin_expect(row + per_row - run > kLongestRun, false)) {
          unroll<P>([&](int p)
                        JAXACT_INLINE { earlier[p] += std::exchange(sums[p], Floats<N>{}); });
          run = row;
        }
        const auto add_taps = [&](auto size, Index tap) JAXACT_INLINE {
          constexpr int K = decltype(size)::value;
          const float* weight = weights + row[tap].number * pitch + c;
          const T* input = x + row[tap].pixel * pitch + c;
          Floats<N> w[K];
          unroll<K>([&](int k) JAXACT_INLINE { w[k] = load<N>(weight + k * tap_stride); });
          unroll<(P - 1) * Stride + K>([&](int i) JAXACT_INLINE {
            const Floats<N> value = load<N>(input);
            input = opaque(input + pitch);
            unroll<K>([&](int k) JAXACT_INLINE {
              if (i >= k && (i - k) % Stride == 0 && (i - k) / Stride < P)
                sums[(i - k) / Stride] += value * w[k];
            });
          });
        };
        if constexpr (Stride == 1) {
          for_each_tile<7, 5, 3, 2, 1>(per_row, add_taps);
        } else {
          for_each_tile<4, 3, 2, 1>(per_row, add_taps);
        }
      }
      if (run != taps) {
        unroll<P>([&](int p) JAXACT_INLINE { sums[p] += std::exchange(earlier[p], Floats<N>{}); });
      }
      if (own_epilogue) {
        unroll<P>([&](int p) JAXACT_INLINE { sums[p] = own_epilogue(sums[p], c); });
      }
      T* output = y + c;
      unroll<P>([&](int p) JAXACT_INLINE {
        store(output, sums[p]);
        output = opaque(output + dst_stride);
      });
    });
  }

  const T* src;
  const float *kernel, *bias;
  T* dst;
  Index channels;
  Epilogue epilogue;
};

// Groups of G channels lie side by side in a vector, and each input is spread over its group.
template <int N, int G>
struct NarrowGroups {
  static constexpr bool kIsSum = true;

  JAXACT_INLINE Floats<N> start(Index channel) const { return load<N>(bias + channel); }
  JAXACT_INLINE void add(Floats<N>& sum, Place in, Index tap) const {
    const Floats<N> value = load<N>(src + in.offset);
    const float* weights = kernel + tap * G * channels + in.channel;
    unroll<G>([&](int i) JAXACT_INLINE {
      sum += spread_lane<G>(value, i) * load<N>(weights + i * channels);
    });
  }
  JAXACT_INLINE void finish(Floats<N> sum, Place out) const {
    store(dst + out.offset, epilogue ? epilogue(sum, out.channel) : sum);
  }

  void operator()(const Strip& strip, Traversal& walk) const {
    fold_strip<N, 2>(*this, strip, walk);
    finish_strip(epilogue, strip, walk, dst);
  }

  const float *src, *kernel, *bias;
  float* dst;
  Index channels;
  Epilogue epilogue;
};

template <int G, class T>
void plan_product(Attributes& attributes, const Windows& windows, Index channels, Plan& plan) {
  const auto src = plan.operand<T>(product({windows.src_pixels, channels}));
  const auto kernel = plan.operand<float>(product({windows.taps, G, channels}));
  const EpiloguePlan epilogues(attributes, channels, plan);
  require(!epilogues.has_curve() || std::is_same_v<T, float>, "this activation needs float32");
  const auto dst = plan.result<T>(product({windows.dst_pixels, channels}));
  fold_windows(plan, windows, channels, [=](auto lanes, const Task& task) {
    constexpr int N = kGroupedLanes<decltype(lanes)::value, G>;
    using Op = std::conditional_t<G == 1, Depthwise<N, T>, NarrowGroups<N, G>>;
    return Op{task[src], task[kernel], epilogues.bias(task), task[dst], channels, epilogues(task)};
  });
}

void plan_depthwise(Attributes& attributes, Plan& plan) {
  const bool transposed = attributes.flag("transposed");
  const Windows windows(Geometry(attributes), transposed);
  const Index channels = attributes.integer("channels");
  with_group_size(attributes, channels, [&](auto group_size, auto element) {
    plan_product<decltype(group_size)::value, decltype(element)>(attributes, windows, channels,
                                                                 plan);
  });
}

const Kernel kDepthwise("depthwise", plan_depthwise);

}  // namespace
}  // namespace jaxact::linear
