// A 3×3 convolution and its transpose in Winograd's form or, where the weights need it, directly.

#include <cmath>

#include "winograd_forms.h"

namespace jaxact::linear::winograd {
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
  template <class Form>
  Survey transform_kernel(const Task& task, Index slice, Index strip, float* points) const {
    const Range rows = channel_part(layer.in, slice), columns = channel_part(layer.out, strip);
    if (transposed_) return transform_flipped<Form>(task[kernel_], rows, columns, points);
    constexpr Index kRowsAhead = 4;  // The rows lie too far apart for the hardware to follow.
    const Index pitch = layer.out, tap_pitch = layer.in * pitch;
    const Packing place(kChannels, columns.size());
    const float* from = task[kernel_] + rows.start * pitch + columns.start;
    Surveyor surveyor;
    for (Index row = 0; row < rows.size(); ++row, from += pitch) {
      for_each_lanes(columns.size(), [&](Index c, auto lanes) JAXACT_INLINE {
        Line<9> taps;
        unroll<9>([&](int tap) JAXACT_INLINE {
          prefetch_to_l2(from + tap * tap_pitch + c + kRowsAhead * pitch);
          taps[tap] = load_first(from + tap * tap_pitch + c, lanes);
        });
        surveyor.see(c, taps);
        write_points<Form>(taps, points + place(row, c));
      });
    }
    return surveyor.result();
  }

  // Sums the points of one strip of one block. `kernel_points(slice)` gives the kernel's points, or
  // null to give up.
  template <class Form, class KernelPoints>
  void sum_points(const Task& task, Index strip, Index block, KernelPoints kernel_points) const {
    const Range tiles = layer.block(block), columns = channel_part(layer.out, strip);
    for (Index slice = 0; slice < slices; ++slice) {
      const Range channels = channel_part(layer.in, slice);
      layer.transform_inputs<Form::inputs>(task[x_], tiles, channels, task[inputs_]);
      const PointProducts products{
          .a = task[inputs_],
          .sources = {kChannels},
          .terms = {.offset = 0, .step = 1, .first = 0, .count = channels.size()},
          .packed = kernel_points(slice),
          .packed_point = kKernelPoint,
          .packed_rows = kChannels,
          .sums = task[sums_],
          .sums_point = kTilePoint,
      };
      if (!products.packed) return;
      Form::multiply(products, tiles.size(), columns.size(), slice > 0);
    }
  }

  // Turns those sums into the outputs.
  template <class Form>
  void finish(const Task& task, Index strip, Index block) const {
    const Range tiles = layer.block(block), columns = channel_part(layer.out, strip);
    const Epilogue epilogue = epilogues_(task);
    if (!write_outputs<Form>(task, tiles, columns, epilogue)) {
      write_outputs<Form>(task, tiles, columns, {});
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
  template <class Form>
  JAXACT_INLINE static void write_points(const Line<9>& taps, float* to) {
    transform<3, 4, Form::kernel>([&](int tap) JAXACT_INLINE { return taps[tap]; },
                                  [&](int i, Lanes v)
                                      JAXACT_INLINE { store(to + i * kKernelPoint, v); });
  }

  // Here the kernel is [tap][written][read], so its vectors are transposed first.
  template <class Form>
  Survey transform_flipped(const float* kernel, Range rows, Range columns, float* points) const {
    const Packing place(kChannels, columns.size());
    alignas(kCacheLineBytes) float flipped[9][kChannels * kLanes];
    Surveyor surveyor;
    for (Index c = 0; c < columns.size(); c += kLanes) {
      const Index lanes = std::min<Index>(kLanes, columns.size() - c);
      for (int tap = 0; tap < 9; ++tap) {
        const float* from = kernel + (tap * layer.out + columns.start + c) * layer.in + rows.start;
        if (lanes < kLanes) std::fill_n(flipped[8 - tap], kChannels * kLanes, 0.f);
        transpose_matrix(from, lanes, rows.size(), layer.in, flipped[8 - tap], kLanes);
      }
      for (Index row = 0; row < rows.size(); ++row) {
        Line<9> taps;
        unroll<9>([&](int i) JAXACT_INLINE { taps[i] = load<kLanes>(flipped[i] + row * kLanes); });
        surveyor.see(c, taps);
        write_points<Form>(taps, points + place(row, c));
      }
    }
    return surveyor.result();
  }

  // Returns whether all outputs were finite before the epilogue.
  template <class Form>
  bool write_outputs(const Task& task, Range tiles, Range columns, const Epilogue epilogue) const {
    const float *sums = task[sums_], *bias = task[bias_] + columns.start;
    float* y = task[y_] + columns.start;
    Lanes zeros{};
    Corner at = layer.corner(tiles.start);
    for (Index t = 0; t < tiles.size(); ++t, layer.advance(at), sums += kChannels) {
      Index targets[4];
      unroll<4>([&](int i) JAXACT_INLINE { targets[i] = layer.target(at, i); });
      for_each_lanes(columns.size(), [&](Index c, auto lanes) JAXACT_INLINE {
        transform<4, 2, Form::outputs>(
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

// The points of the kernel between a slice and a strip.
constexpr Index kPatch = kPoints * kKernelPoint;

// Adds the stage that calls `compute(task, strip, block)` for all of them.
template <class Compute>
void compute_blocks(const Convolution& conv, Plan& plan, Compute compute) {
  const Index blocks = conv.layer.blocks, items = product({conv.strips, blocks});
  plan.add_stage(std::min(items, kMostTasks), [=](const Task& task) {
    const Range share = task.share(items);
    for (Index i = share.start; i < share.stop; ++i) compute(task, i / blocks, i % blocks);
  });
}

// Each block transforms the kernel for itself, and so learns only on the way which form it needs.
void transform_while_computing(const Convolution& conv, Plan& plan) {
  const auto patch = plan.worker_scratch<float>(kPatch);
  compute_blocks(conv, plan, [=](const Task& task, Index strip, Index block) {
    Survey survey;
    conv.sum_points<WinogradForm>(task, strip, block, [&](Index slice) {
      survey.add(conv.transform_kernel<WinogradForm>(task, slice, strip, task[patch]));
      return survey.has_gaps ? nullptr : task[patch];
    });
    if (!survey.needs_direct_form()) return conv.finish<WinogradForm>(task, strip, block);
    conv.sum_points<DirectForm>(task, strip, block, [&](Index slice) {
      conv.transform_kernel<DirectForm>(task, slice, strip, task[patch]);
      return task[patch];
    });
    conv.finish<DirectForm>(task, strip, block);
  });
}

void transform_then_compute(const Convolution& conv, Plan& plan) {
  const Index slices = conv.slices, count = conv.strips * slices;
  const auto patches = plan.shared_scratch<float>(product({count, kPatch}));
  const auto surveys = plan.shared_scratch<Survey>(count);
  auto is_direct = [=](const Task& task, Index strip) {
    Survey survey;
    for (Index slice = 0; slice < slices; ++slice)
      survey.add(task[surveys][strip * slices + slice]);
    return survey.needs_direct_form();
  };

  plan.add_stage(std::min(count, kMostTasks), [=](const Task& task) {
    const Range share = task.share(count);
    for (Index i = share.start; i < share.stop; ++i) {
      float* patch = task[patches] + i * kPatch;
      task[surveys][i] = conv.transform_kernel<WinogradForm>(task, i % slices, i / slices, patch);
    }
  });
  plan.add_stage(std::min(count, kMostTasks), [=](const Task& task) {
    const Range share = task.share(count);
    for (Index i = share.start; i < share.stop; ++i) {
      if (!is_direct(task, i / slices)) continue;
      conv.transform_kernel<DirectForm>(task, i % slices, i / slices, task[patches] + i * kPatch);
    }
  });
  compute_blocks(conv, plan, [=](const Task& task, Index strip, Index block) {
    auto patch = [&](Index slice) { return task[patches] + (strip * slices + slice) * kPatch; };
    if (is_direct(task, strip)) {
      conv.sum_points<DirectForm>(task, strip, block, patch);
      conv.finish<DirectForm>(task, strip, block);
    } else {
      conv.sum_points<WinogradForm>(task, strip, block, patch);
      conv.finish<WinogradForm>(task, strip, block);
    }
  });
}

void plan_winograd(Attributes& attributes, Plan& plan) {
  // For so few blocks, transforming the kernel anew costs less than writing it to memory.
  constexpr Index kFewBlocks = 3;
  const Convolution conv(attributes, plan);
  (conv.layer.blocks <= kFewBlocks ? transform_while_computing : transform_then_compute)(conv,
                                                                                         plan);
}

const Kernel kWinograd("winograd", plan_winograd);

}  // namespace
}  // namespace jaxact::linear::winograd
