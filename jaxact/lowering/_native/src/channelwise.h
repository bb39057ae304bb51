// The loop shared by operators that treat each channel alone: depthwise convolution and pooling.
#pragma once

#include "sums.h"
#include "windows.h"

namespace jaxact {

// A vector of channels of one pixel.
struct Place {
  Index pixel;  // Within its image.
  Index channel;
  Index offset;  // In elements, within the whole batch.
};

// How a thread moves through the data, in steps of one output value.
struct Traversal {
  Traversal(const Windows& windows, Index channels, Index element_bytes)
      : channels(channels),
        src_step(windows.w.src_step),
        dst_step(windows.w.dst_step),
        tap_spacing(windows.w.tap_spacing),
        src_ahead(1.0 * element_bytes * windows.src_pixels / windows.dst_pixels),
        dst_ahead(element_bytes) {}

  template <class T>
  auto seeker(const T* src, const T* dst) {
    return [=](Index src_pixel, Index dst_pixel) {
      src_ahead.seek(src + src_pixel * channels);
      dst_ahead.seek(dst + dst_pixel * channels);
    };
  }
  JAXACT_INLINE void advance(Index values) {
    src_ahead.advance(values);
    dst_ahead.advance(values);
  }

  const Index channels, src_step, dst_step, tap_spacing;
  Lookahead src_ahead, dst_ahead;
};

// Computes a strip's outputs from `first` on, `P` pixels by up to four vectors of channels at a
// time, for as long as there are `P` left. Returns where it stopped. `Op` has the pointers `src`
// and `dst`,
//   State start(channel)
//   add(State&, Place input, tap)
//   finish(State, Place output)
// and is given a window's taps from the last to the first. `InRuns` is for states that are sums.
template <int N, int P, bool InRuns, class Op>
__attribute__((noinline)) Index fold_tiles(const Op op, const Strip& strip, Index first,
                                           Traversal& walk) {
  const Index channels = walk.channels, src_step = walk.src_step, dst_step = walk.dst_step;
  const Tap *taps = strip.taps.begin(), *end = strip.taps.end();
  const Index src_stride = src_step * channels, dst_stride = dst_step * channels;
  const Index count = strip.count;
  Place in{strip.src + first * src_step, 0, 0}, out{strip.dst + first * dst_step, 0, 0};
  in.offset = (strip.src_image + in.pixel) * channels;
  out.offset = (strip.dst_image + out.pixel) * channels;
  for (; first + P <= count; first += P) {
    for_each_vectors<N>(channels, [&](auto vectors, Index c) JAXACT_INLINE {
      constexpr int V = decltype(vectors)::value;
      walk.advance(V * P * N);
      using State = decltype(op.start(c));
      State states[V * P];
      unroll<V * P>([&](int i) JAXACT_INLINE { states[i] = op.start(c + i / P * N); });
      auto add_taps = [&](const Tap* tap, const Tap* last) JAXACT_INLINE {
        while (tap != last) {
          --tap;
          const Index pixel = in.pixel + tap->pixel, offset = in.offset + tap->pixel * channels + c;
          unroll<V * P>([&](int i) JAXACT_INLINE {
            const int p = i % P, lane = i / P * N;
            op.add(states[i], {pixel + p * src_step, c + lane, offset + p * src_stride + lane},
                   tap->number);
          });
        }
      };
      if constexpr (InRuns) {
        State totals[V * P] = {};
        for (const Tap* tap = end; tap != taps;) {
          const Tap* last = tap - std::min<Index>(tap - taps, kLongestRun);
          add_taps(std::exchange(tap, last), last);
          unroll<V * P>([&](int i)
                            JAXACT_INLINE { totals[i] += std::exchange(states[i], State{}); });
        }
        std::copy_n(totals, V * P, states);
      } else {
        add_taps(end, taps);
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
  const Index done = fold_tiles<N, P, false>(op, strip, 0, walk);
  if (done < strip.count) fold_tiles<N, 1, false>(op, strip, done, walk);
}

// `fold_strip` for an `Op` whose state is a sum.
template <int N, int P, class Op>
void sum_strip(const Op& op, const Strip& strip, Traversal& walk) {
  if (strip.taps.size() <= kLongestRun) return fold_strip<N, P>(op, strip, walk);
  const Index done = fold_tiles<N, P, true>(op, strip, 0, walk);
  if (done < strip.count) fold_tiles<N, 1, true>(op, strip, done, walk);
}

// Adds the stage that calls `op(strip, walk)` on every strip, with `make_op(lanes, task)`'s op.
template <class MakeOp>
void fold_windows(Plan& plan, const Windows& windows, Index channels, MakeOp make_op) {
  // Several taps cost about as much as moving one value through memory. Beyond the largest weight
  // even a small call has its fill of tasks.
  constexpr Index kTapsPerValue = 4, kLargestWeight = 16;

  const Strips strips(windows, channels, plan);
  const Index weight = std::clamp<Index>(windows.taps / kTapsPerValue, 1, kLargestWeight);
  const Index work = product({std::max(windows.src_pixels, windows.dst_pixels), channels, weight});
  const Index tasks = costly_task_count(strips.pieces(), work);
  with_lanes(channels, [&](auto lanes) {
    plan.add_stage(tasks, [=](const Task& task) {
      const auto op = make_op(lanes, task);
      Traversal walk(strips.windows(), channels, sizeof *op.src);
      strips.visit(task, walk.seeker(op.src, op.dst), [&](const Strip& strip) { op(strip, walk); });
    });
  });
}

}  // namespace jaxact
