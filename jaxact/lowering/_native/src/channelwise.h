// The loop shared by operators that treat each channel alone: depthwise convolution and pooling.
#pragma once

#include <memory>

#include "strips.h"
#include "sums.h"

namespace jaxact {

// A vector of channels of one pixel.
struct Place {
  Index pixel;  // Within its image.
  Index channel;
  Index offset;  // In elements, within the whole batch.
};

// A tile has up to this many vectors of `N` channels. `with_lanes` gives short vectors only to
// channels that do not fill a longer one, so code for more of those would never run.
template <int N>
inline constexpr int kMostVectors = N == kLanes       ? 4
                                    : 2 * N == kLanes ? 1
                                                      : 2;

// Computes a strip's outputs from `first` on, `P` pixels by up to four vectors of channels at a
// time, for as long as there are `P` left. Returns where it stopped. `Op` has the pointers `src`
// and `dst`,
//   kIsSum: whether its state is a sum, which a long window then takes in runs
//   State start(channel)
//   add(State&, Place input, tap)
//   finish(State, Place output)
// and is given a window's taps from the last to the first. Without `MayBeLong` the loop is a little
// faster, and takes only windows of one run.
template <int N, int P, bool MayBeLong, class Op>
__attribute__((noinline)) Index fold_tiles(const Op op, const Strip& strip, Index first,
                                           Traversal& walk) {
  const Index channels = walk.channels, src_step = walk.src_step, dst_step = walk.dst_step;
  const Tap *taps = strip.taps.begin(), *end = strip.taps.end();
  const Index src_stride = src_step * channels, dst_stride = dst_step * channels;
  const Index count = strip.count;
  Place in{strip.src + first * src_step, 0, 0}, out{strip.dst + first * dst_step, 0, 0};
  in.offset = (strip.src_image + in.pixel) * channels;
  out.offset = (strip.dst_image + out.pixel) * channels;
  using State = decltype(op.start(0));
  const bool is_long = MayBeLong && end - taps > kLongestRun;
  const Tap* first_run = is_long ? end - kLongestRun : taps;
  State totals[kMostVectors<N> * P];
  State* const earlier = opaque(totals);  // Of the finished runs. These take no registers.
  if (is_long) std::fill_n(earlier, kMostVectors<N> * P, State{});
  for (; first + P <= count; first += P) {
    for_each_vectors<N, kMostVectors<N>>(channels, [&](auto vectors, Index c) JAXACT_INLINE {
      constexpr int V = decltype(vectors)::value;
      walk.advance(V * P * N);
      State states[V * P];
      unroll<V * P>([&](int i) JAXACT_INLINE { states[i] = op.start(c + i / P * N); });
      for (const Tap *tap = end, *last = first_run;;) {
        while (tap != last) {
          --tap;
          const Index pixel = in.pixel + tap->pixel, offset = in.offset + tap->pixel * channels + c;
          unroll<V * P>([&](int i) JAXACT_INLINE {
            const int p = i % P, lane = i / P * N;
            op.add(states[i], {pixel + p * src_step, c + lane, offset + p * src_stride + lane},
                   tap->number);
          });
        }
        if (__builtin_expect(!is_long, true)) break;
        if constexpr (MayBeLong) {
          unroll<V * P>([&](int i)
                            JAXACT_INLINE { earlier[i] += std::exchange(states[i], State{}); });
          last -= std::min<Index>(last - taps, kLongestRun);
          if (tap != taps) continue;
          unroll<V * P>([&](int i) JAXACT_INLINE { std::swap(states[i], earlier[i]); });
        }
        break;
      }
      unroll<V * P>([&](int i) JAXACT_INLINE {
        const int p = i / V, lane = i % V * N;
        op.finish(states[i % V * P + p],
                  {out.pixel + p * dst_step, c + lane, out.offset + p * dst_stride + c + lane});
      });
    });
    in.pixel += P * src_step;
    in.offset += P * src_stride;
    out.pixel += P * dst_step;
    out.offset += P * dst_stride;
  }
  return first;
}

// Registers must hold four of the `Op`'s states for each of `P` pixels.
template <int N, int P, class Op>
void fold_strip(const Op& op, const Strip& strip, Traversal& walk) {
  const Index done = strip.taps.size() > kLongestRun
                         ? fold_tiles<N, P, Op::kIsSum>(op, strip, 0, walk)
                         : fold_tiles<N, P, false>(op, strip, 0, walk);
  if (done < strip.count) fold_tiles<N, 1, Op::kIsSum>(op, strip, done, walk);
}

// Adds the stage that calls `op(strip, walk)` on every strip, with `make_op(lanes, task)`'s op.
template <class MakeOp>
void fold_windows(Plan& plan, const Windows& windows, Index channels, MakeOp make_op) {
  // Several taps cost about as much as moving one value through memory. Beyond the largest weight
  // even a small call has its fill of tasks.
  constexpr Index kTapsPerValue = 4, kLargestWeight = 16;

  const auto strips = std::make_shared<const Strips>(windows, channels, plan);
  const Index weight = std::clamp<Index>(windows.taps / kTapsPerValue, 1, kLargestWeight);
  const Index work = product({std::max(windows.src_pixels, windows.dst_pixels), channels, weight});
  const Index tasks = costly_task_count(strips->pieces(), work);
  with_lanes(channels, [&](auto lanes) {
    plan.add_stage(tasks, [=](const Task& task) {
      const auto op = make_op(lanes, task);
      Traversal walk(strips->windows(), channels, sizeof *op.src, op.src, op.dst);
      strips->visit(task, walk, op);
    });
  });
}

}  // namespace jaxact
