// The gradient by the kernel of a convolution with narrow groups.

#include "_native/src/sums.h"
#include "narrow_groups.h"

namespace jaxact::linear {
namespace {

// Adds the products of `count` pixels to the sums of `K` taps. A tap's sums are `width` apart, with
// a slot of their own for each vector, since the last vector may overlap the one before.
template <int N, int G, int K, class T>
__attribute__((noinline)) void add_tap_products(const T* x, Index x_stride, const T* dy,
                                                Index count, const Tap* taps, Traversal& walk,
                                                Index pace, float* sums, Index width) {
  const Index channels = walk.channels;
  Index offsets[K];
  unroll<K>([&](int k) JAXACT_INLINE { offsets[k] = taps[k].pixel * channels; });
  for_each_vectors<N, std::min(4 / G, kMostVectors<N>)>(channels, [&](auto vectors,
                                                                      Index c) JAXACT_INLINE {
    constexpr int V = decltype(vectors)::value;
    walk.advance(V * N * pace);
    Floats<N> products[K * G][V] = {};
    const T *pixel = x + c, *cotangent = dy + c;
    for (Index p = 0; p < count; ++p, pixel += x_stride, cotangent += channels) {
      unroll<V>([&](int v) JAXACT_INLINE {
        const Floats<N> g = load<N>(cotangent + v * N);
        unroll<K>([&](int k) JAXACT_INLINE {
          const Floats<N> value = load<N>(pixel + offsets[k] + v * N);
          unroll<G>([&](int i)
                        JAXACT_INLINE { products[k * G + i][v] += g * spread_lane<G>(value, i); });
        });
      });
    }
    unroll<K * G>([&](int k) JAXACT_INLINE {
      float* sum = sums + (taps[k / G].number * G + k % G) * width;
      unroll<V>([&](int v)
                    JAXACT_INLINE { store(sum + v * N, load<N>(sum + v * N) + products[k][v]); });
    });
    sums += V * N;
  });
}

// Each part of the pixels has its own sums. More parts mean shorter, more accurate sums.
Index part_count(const Strips& strips, Index sums, Index block_pixels) {
  // A part has to repay clearing its sums and adding them up, which all together stay in a cache.
  constexpr Index kProductsPerPart = Index{1} << 19, kLeastPixels = 32;
  constexpr Index kMostSums = kL3Floats / 8, kMostParts = 4096;
  const Index pixels = strips.windows().dst_pixels;
  const Index most =
      std::min({strips.pieces(), pixels / kLeastPixels, kMostSums / sums, kMostParts});
  const Index wanted =
      std::max(product({pixels, sums}) / kProductsPerPart, pixels / (kLongestRun * block_pixels));
  return std::max<Index>(1, std::min(wanted, most));
}

// So many pixels at a time that their inputs stay in the L1 cache between taps. Fewer than the
// least would not repay storing the sums, and more than the most make them long.
Index pixels_per_block(Index channels) {
  constexpr Index kCachedValues = kL1Floats / 4, kLeast = 8, kMost = 64;
  return std::clamp(kCachedValues / channels, kLeast, kMost);
}

template <int N, int G, class T>
void plan_products(const Windows& windows, Index channels, Plan& plan) {
  const Index rows = windows.taps * G;
  const auto x = plan.operand<T>(product({windows.src_pixels, channels}));
  const auto dy = plan.operand<T>(product({windows.dst_pixels, channels}));
  const auto gradient = plan.result<float>(product({rows, channels}));
  const auto strips = std::make_shared<const Strips>(windows, channels, plan);
  const Index width = round_up(channels, N), size = product({rows, width});
  const Index block = pixels_per_block(channels), step = windows.w.src_step;
  const Index parts = part_count(*strips, product({rows, channels}), block);
  const Index reserved = product({parts, rows, round_up(channels, kMostLanes)});
  const auto partial = plan.shared_scratch<float>(reserved);

  plan.add_stage(parts, [=](const Task& task) {
    float* sums = task[partial] + task.index * size;
    std::fill_n(sums, size, 0.f);
    Traversal walk(strips->windows(), channels, sizeof(T), task[x], task[dy]);
    strips->visit(task, walk, [&](const Strip& strip, Traversal& walk) {
      if (strip.taps.empty()) return;
      const Index blocks = ceil_div(strip.count, block);
      for (Index i = 0, first = 0; i < blocks; ++i) {
        const Index count = (strip.count - first) / (blocks - i);
        const T* inputs = task[x] + (strip.src_image + strip.src + first * step) * channels;
        const T* cotangents = task[dy] + (strip.dst_image + strip.dst + first) * channels;
        for_each_tile<3, 1>(strip.taps.size(), [&](auto taps, Index tap) {
          const Index pace = ceil_div(count * taps, strip.taps.size());
          add_tap_products<N, G, decltype(taps)::value>(inputs, step * channels, cotangents, count,
                                                        &strip.taps[tap], walk, pace, sums, width);
        });
        first += count;
      }
    });
  });

  plan.add_stage(task_count(rows, reserved), [=](const Task& task) {
    const Range own = task.share(rows);
    for (Index row = own.start; row < own.stop; ++row) {
      const float* sums = task[partial] + row * width;
      for_each_vector<N>(channels, [&](Index c) {
        Doubles<N> total{};
        for (Index part = 0; part < parts; ++part) {
          total += Doubles<N>::from(load<N>(sums + part * size));
        }
        store(task[gradient] + row * channels + c, total.rounded());
        sums += N;
      });
    }
  });
}

void plan_depthwise_kernel_grad(Attributes& attributes, Plan& plan) {
  const Windows windows(Geometry(attributes), false);
  const Index channels = attributes.integer("channels");
  with_group_size(attributes, channels, [&](auto group_size, auto element) {
    with_lanes(channels, [&](auto lanes) {
      constexpr int G = decltype(group_size)::value;
      constexpr int N = kGroupedLanes<decltype(lanes)::value, G>;
      plan_products<N, G, decltype(element)>(windows, channels, plan);
    });
  });
}

const Kernel kDepthwiseKernelGrad("depthwise_kernel_grad", plan_depthwise_kernel_grad);

}  // namespace
}  // namespace jaxact::linear
