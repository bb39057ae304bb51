// A 3×3 convolution and its transpose in Winograd's form.

#include "winograd.h"

#include <cmath>

namespace jaxact::winograd {
namespace {

class Convolution {
 public:
  Convolution(Attributes& attributes, Plan& plan)
      : transposed_(attributes.flag("transposed")),
        layer(attributes, transposed_),
        slices(ceil_div(layer.in, kChannels)),
        strips(ceil_div(layer.out, kChannels)),
        x_(plan.operand<float>(layer.src_elements())),
        kernel_(plan.operand<float>(layer.weights())),
        bias_(plan.operand<float>(layer.out)),
        epilogues_(attributes, layer.out, plan),
        y_(plan.result<float>(layer.dst_elements())),
        inputs_(plan.worker_scratch<float>(kPoints * kTilePoint)),
        sums_(plan.worker_scratch<float>(kPoints * kTilePoint)) {}

  // Writes the points of the kernel between one slice of the inputs and one strip of the outputs.
  void transform_kernel(const Task& task, Index slice, Index strip, float* points) const {
    const Range rows = channel_part(layer.in, slice), columns = channel_part(layer.out, strip);
    if (transposed_) return transform_flipped(task[kernel_], rows, columns, points);
    constexpr Index kRowsAhead = 4;  // The rows lie too far apart for the hardware to follow.
    const Index pitch = layer.out, tap_pitch = layer.in * pitch;
    const Packing place(kChannels, columns.size());
    const float* from = task[kernel_] + rows.start * pitch + columns.start;
    for (Index row = 0; row < rows.size(); ++row, from += pitch) {
      for_each_lanes(columns.size(), [&](Index c, auto lanes) JAXACT_INLINE {
        float* to = points + place(row, c);
        transform<3, 4, kernel_points>(
            [&](int tap) JAXACT_INLINE {
              prefetch_to_l2(from + tap * tap_pitch + c + kRowsAhead * pitch);
              return load_first(from + tap * tap_pitch + c, lanes);
            },
            [&](int i, Lanes v) JAXACT_INLINE { store(to + i * kKernelPoint, v); });
      });
    }
  }

  // Computes one strip of one block. `kernel_points(slice)` gives the kernel's points.
  template <class KernelPoints>
  void compute(const Task& task, Index strip, Index block, KernelPoints kernel_points) const {
    const Range tiles = layer.block(block), columns = channel_part(layer.out, strip);
    for (Index slice = 0; slice < slices; ++slice) {
      const Range channels = channel_part(layer.in, slice);
      layer.transform_inputs(task[x_], tiles, channels, task[inputs_]);
      const PointProducts multiply{
          .a = task[inputs_],
          .sources = kMultiples<kChannels>.data(),
          .terms = {.offsets = kMultiples<1>.data(), .first = 0, .count = channels.size()},
          .packed = kernel_points(slice),
          .packed_point = kKernelPoint,
          .packed_rows = kChannels,
          .sums = task[sums_],
          .sums_point = kTilePoint,
      };
      multiply(tiles.size(), columns.size(), slice > 0);
    }
    const Epilogue epilogue = epilogues_(task);
    if (!write_outputs(task, tiles, columns, epilogue)) {
      write_outputs(task, tiles, columns, {});
      mend_outputs(task, tiles, columns, epilogue);
    }
    if (!epilogue.curve) return;
    for_each_output(tiles, [&](Corner, int, Index target) {
      epilogue.finish(task[y_] + target + columns.start, columns.size());
    });
  }

 private:
  const bool transposed_;

 public:
  const Layer layer;
  const Index slices, strips;

 private:
  // Here the kernel is [tap][written][read], so its vectors are transposed first.
  void transform_flipped(const float* kernel, Range rows, Range columns, float* points) const {
    const Packing place(kChannels, columns.size());
    alignas(kCacheLineBytes) float taps[9][kChannels * kLanes];
    for (Index c = 0; c < columns.size(); c += kLanes) {
      const Index lanes = std::min<Index>(kLanes, columns.size() - c);
      for (int tap = 0; tap < 9; ++tap) {
        const float* from = kernel + (tap * layer.out + columns.start + c) * layer.in + rows.start;
        if (lanes < kLanes) std::fill_n(taps[8 - tap], kChannels * kLanes, 0.f);
        transpose_matrix(from, lanes, rows.size(), layer.in, taps[8 - tap], kLanes);
      }
      for (Index row = 0; row < rows.size(); ++row) {
        float* to = points + place(row, c);
        transform<3, 4, kernel_points>(
            [&](int tap) JAXACT_INLINE { return load<kLanes>(taps[tap] + row * kLanes); },
            [&](int i, Lanes v) JAXACT_INLINE { store(to + i * kKernelPoint, v); });
      }
    }
  }

  // Returns whether all outputs were finite before the epilogue.
  bool write_outputs(const Task& task, Range tiles, Range columns, const Epilogue epilogue) const {
    const float *sums = task[sums_], *bias = task[bias_] + columns.start;
    float* y = task[y_] + columns.start;
    Lanes zeros{};
    Corner at = layer.corner(tiles.start);
    for (Index t = 0; t < tiles.size(); ++t, layer.advance(at), sums += kChannels) {
      Index targets[4];
      unroll<4>([&](int i) JAXACT_INLINE { targets[i] = layer.target(at, i); });
      for_each_lanes(columns.size(), [&](Index c, auto lanes) JAXACT_INLINE {
        transform<4, 2, outputs_of>(
            [&](int i) JAXACT_INLINE { return load<kLanes>(sums + i * kTilePoint + c); },
            [&](int i, Lanes v) JAXACT_INLINE {
              if (targets[i] < 0) return;
              zeros += v * 0.f;
              v += load_first(bias + c, lanes);
              if (epilogue) {
                v = epilogue.clamp(v * load_first(epilogue.scale + columns.start + c, lanes) +
                                   load_first(epilogue.shift + columns.start + c, lanes));
              }
              store_first(y + targets[i] + c, v, lanes);
            });
      });
    }
    return !any_lane<kLanes>(zeros != zeros);
  }

  // The differences turn an infinity into NaN, and may overflow. So each output that is not finite
  // is taken again in the direct form.
  void mend_outputs(const Task& task, Range tiles, Range columns, const Epilogue& epilogue) const {
    for_each_output(tiles, [&](Corner at, int i, Index target) {
      for (Index c = columns.start; c < columns.stop; ++c) {
        float& y = task[y_][target + c];
        if (!std::isfinite(y)) y = direct(task, {at.n, at.y + i / 2, at.x + i % 2}, c);
        if (epilogue) y = epilogue(splat<1>(y), c)[0];
      }
    });
  }

  float direct(const Task& task, Corner at, Index c) const {
    double sum = task[bias_][c];
    for (int tap = 0; tap < 9; ++tap) {
      const Index source = layer.source(at, tap / 3, tap % 3);
      const float* weights = task[kernel_] + (transposed_ ? ((8 - tap) * layer.out + c) * layer.in
                                                          : tap * layer.in * layer.out + c);
      // A NaN is final, and stopping there keeps a diverged model from running slowly.
      for (Index i = 0; source >= 0 && i < layer.in && sum == sum; ++i) {
        sum += double{task[x_][source + i]} * weights[transposed_ ? i : i * layer.out];
      }
    }
    return sum;
  }

  template <class F>
  void for_each_output(Range tiles, F f) const {
    Corner at = layer.corner(tiles.start);
    for (Index t = 0; t < tiles.size(); ++t, layer.advance(at)) {
      for (int i = 0; i < 4; ++i) {
        if (const Index target = layer.target(at, i); target >= 0) f(at, i, target);
      }
    }
  }

  const Operand<float> x_, kernel_, bias_;
  const EpiloguePlan epilogues_;
  const Result<float> y_;
  const WorkerScratch<float> inputs_, sums_;
};

void plan_winograd(Attributes& attributes, Plan& plan) {
  // For so few blocks, transforming the kernel anew costs less than writing it to memory.
  constexpr Index kFewBlocks = 3;
  constexpr Index kPatch = kPoints * kKernelPoint;

  const Convolution conv(attributes, plan);
  const Index blocks = conv.layer.blocks, patches = conv.strips * conv.slices;
  const bool anew = blocks <= kFewBlocks;
  const auto own = plan.worker_scratch<float>(anew ? kPatch : 0);
  const auto all = plan.shared_scratch<float>(anew ? 0 : product({patches, kPatch}));
  if (!anew) {
    plan.add_stage(std::min(patches, kMostTasks), [=](const Task& task) {
      const Range share = task.share(patches);
      for (Index i = share.start; i < share.stop; ++i) {
        conv.transform_kernel(task, i % conv.slices, i / conv.slices, task[all] + i * kPatch);
      }
    });
  }
  const Index items = product({conv.strips, blocks});
  plan.add_stage(std::min(items, kMostTasks), [=](const Task& task) {
    const Range share = task.share(items);
    for (Index i = share.start; i < share.stop; ++i) {
      const Index strip = i / blocks;
      conv.compute(task, strip, i % blocks, [&](Index slice) {
        if (!anew) return task[all] + (strip * conv.slices + slice) * kPatch;
        conv.transform_kernel(task, slice, strip, task[own]);
        return task[own];
      });
    }
  });
}

const Kernel kWinograd("winograd", plan_winograd);

}  // namespace
}  // namespace jaxact::winograd
