// A 3×3 convolution and its transpose in Winograd's form or, where the weights need it, directly.

#include <cmath>

#include "winograd_forms.h"
#include "winograd_tiles.h"

namespace jaxact::linear::winograd {
namespace {

class Convolution {
 public:
  Convolution(Attributes& attributes, Plan& plan)
      : transposed_(attributes.flag("transposed")),
        layer(attributes, transposed_),
        slices(ceil_div(layer.in, kChannels)),
        strips(ceil_div(layer.out, kChannels)),
        x_(plan.operand<float>(layer.src.elements)),
        kernel_(plan.operand<float>(layer.weights())),
        epilogues_(attributes, layer.out, plan, layer.dst.elements / layer.out),
        y_(plan.result<float>(layer.dst.elements)),
        inputs_(plan.worker_scratch<float>(kPoints * kTilePoint)),
        sums_(plan.worker_scratch<float>(kPoints * kTilePoint)),
        moved_(plan.worker_scratch<float>(layer.src.layout.channels_first ? kPoints * kTilePoint
                                                                          : 0)) {}

  // Writes the points of the kernel between one slice of the inputs and one strip of the outputs.
  template <class Form>
  Survey transform_kernel(const Task& task, Index slice, Index strip, float* points) const {
    const Range rows = channel_part(layer.in, slice), columns = channel_part(layer.out, strip);
    if (transposed_ || layer.outputs_first) {
      return transform_gathered<Form>(task[kernel_], rows, columns, points);
    }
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
  // null to give up. If it reads the kernel itself, that is fetched ahead.
  template <class Form, class KernelPoints>
  void sum_points(const Task& task, Index strip, Index block, bool reads_kernel,
                  KernelPoints kernel_points) const {
    const Range tiles = layer.block(block), columns = channel_part(layer.out, strip);
    for (Index slice = 0; slice < slices; ++slice) {
      const Range channels = channel_part(layer.in, slice);
      layer.transform_inputs<Form::inputs>(task[x_], tiles, channels, task[moved_], task[inputs_]);
      const bool is_last = slice + 1 == slices;
      const Range next = channel_part(layer.in, (slice + 1) % slices);
      const Range next_tiles = is_last ? layer.block((block + 1) % layer.blocks) : tiles;
      Fetch first{};
      if (is_last) {
        const float* residual = epilogues_(task).residual;
        first = layer.dst.fetch(residual ? residual : task[y_], layer.outputs_of(tiles), columns);
      } else if (reads_kernel) {
        first = kernel_fetch(task[kernel_], next, columns);
      }
      const PointProducts products{
          .a = task[inputs_],
          .sources = {kChannels},
          .terms = {.offset = 0, .step = 1, .first = 0, .count = channels.size()},
          .packed = kernel_points(slice),
          .packed_point = kKernelPoint,
          .packed_rows = kChannels,
          .sums = task[sums_],
          .sums_point = kTilePoint,
          .first_fetch = first,
          .last_fetch = layer.src.fetch(task[x_], layer.inputs_of(next_tiles), next),
      };
      if (!products.packed) return;
      Form::multiply(products, tiles.size(), columns.size(), slice > 0);
    }
  }

  // Turns those sums into the outputs.
  template <class Form>
  void finish(const Task& task, Index strip, Index block) const {
    const Range tiles = layer.block(block), columns = channel_part(layer.out, strip);
    // The inputs' points are no longer needed, and their space takes channels-first pixels.
    float *own = task[inputs_], *added = own + 4 * kTilePoint;
    Outputs y{layer.dst.to_write(task[y_], columns, own), layer.dst.held(layer.outputs_of(tiles)),
              tiles, columns};
    Epilogue epilogue = epilogues_(task).from(columns.start);
    if (epilogue.residual) {
      epilogue.residual = layer.dst.read(epilogues_(task).residual, y.frame, columns, added);
    }
    if (!write_outputs<Form>(task, y, epilogue)) {
      write_outputs<Form>(task, y, {});
      mend_outputs(task, y, epilogue);
    }
    if (epilogue.curve) {
      for_each_output(
          y, [&](Corner, Index target) { epilogue.finish(y.data + target, columns.size()); });
    }
    layer.dst.write_back(y.data, y.frame, columns, task[y_]);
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

  // A strip of a block's outputs. Its data starts at its first column.
  struct Outputs {
    float* data;
    Frame frame;
    Range tiles, columns;
  };

  // The distances in the kernel from one tap, one channel that is read and one that is written to
  // the next.
  struct Steps {
    Index tap, read, written;
  };

  Steps kernel_steps() const {
    const Index inputs = transposed_ ? layer.out : layer.in;
    const Index outputs = transposed_ ? layer.in : layer.out;
    Steps steps =
        layer.outputs_first ? Steps{1, 9, 9 * inputs} : Steps{inputs * outputs, outputs, 1};
    if (transposed_) std::swap(steps.read, steps.written);
    return steps;
  }

  Fetch kernel_fetch(const float* kernel, Range rows, Range columns) const {
    const auto [tap, read, written] = kernel_steps();
    kernel += rows.start * read + columns.start * written;
    if (read < written) std::swap(rows, columns);
    const Index step = layer.outputs_first ? columns.size() : tap;
    return {kernel, 9, step, rows.size(), columns.size(), std::max(read, written)};
  }

  // For a kernel in which the written channels are not adjacent. A vector of them at a time is
  // transposed into [row][tap][lane].
  template <class Form>
  Survey transform_gathered(const float* kernel, Range rows, Range columns, float* points) const {
    const Packing place(kChannels, columns.size());
    const auto [tap, read, written] = kernel_steps();
    alignas(kCacheLineBytes) float filters[kChannels * 9 * kLanes];
    Surveyor surveyor;
    for (Index c = 0; c < columns.size(); c += kLanes) {
      const Index lanes = std::min<Index>(kLanes, columns.size() - c);
      const float* from = kernel + rows.start * read + (columns.start + c) * written;
      if (lanes < kLanes) std::fill_n(filters, rows.size() * 9 * kLanes, 0.f);
      if (!layer.outputs_first) {
        for (int i = 0; i < 9; ++i) {
          transpose_matrix(from + i * tap, lanes, rows.size(), written, filters + i * kLanes,
                           9 * kLanes);
        }
      } else if (transposed_) {
        for (Index i = 0; i < rows.size(); ++i) {
          transpose_matrix(from + i * read, lanes, 9, written, filters + i * 9 * kLanes, kLanes);
        }
      } else {
        transpose_matrix(from, lanes, 9 * rows.size(), written, filters, kLanes);
      }
      const Index first = transposed_ ? 8 * kLanes : 0, step = transposed_ ? -kLanes : kLanes;
      for (Index row = 0; row < rows.size(); ++row) {
        const float* own = filters + row * 9 * kLanes + first;
        Line<9> taps;
        unroll<9>([&](int i) JAXACT_INLINE { taps[i] = load<kLanes>(own + i * step); });
        surveyor.see(c, taps);
        write_points<Form>(taps, points + place(row, c));
      }
    }
    return surveyor.result();
  }

  // Returns whether all outputs were finite before the epilogue.
  template <class Form>
  bool write_outputs(const Task& task, const Outputs outputs, const Epilogue epilogue) const {
    const Range tiles = outputs.tiles, columns = outputs.columns;
    const float *sums = task[sums_], *bias = epilogues_.bias(task) + columns.start;
    float* y = outputs.data;
    Lanes zeros{};
    Corner at = layer.corner(tiles.start);
    for (Index t = 0; t < tiles.size(); ++t, layer.advance(at), sums += kChannels) {
      Index targets[4];
      unroll<4>([&](int i) JAXACT_INLINE { targets[i] = layer.target(outputs.frame, at, i); });
      for_each_lanes(columns.size(), [&](Index c, auto lanes) JAXACT_INLINE {
        transform<4, 2, Form::outputs>(
            [&](int i) JAXACT_INLINE { return load<kLanes>(sums + i * kTilePoint + c); },
            [&](int i, Lanes v) JAXACT_INLINE {
              if (targets[i] < 0) return;
              zeros += v * 0.f;
              v += load_first(bias + c, lanes);
              if (epilogue) {
                v = v * load_first(epilogue.scale + c, lanes) +
                    load_first(epilogue.shift + c, lanes);
                if (epilogue.residual) v += load_first(epilogue.residual + targets[i] + c, lanes);
                v = epilogue.clamp(v);
              }
              store_first(y + targets[i] + c, v, lanes);
            });
      });
    }
    return !any_lane<kLanes>(zeros != zeros);
  }

  // The differences turn an infinity into NaN, and may overflow. So each output that is not finite
  // is taken again in the direct form.
  void mend_outputs(const Task& task, const Outputs& outputs, const Epilogue& epilogue) const {
    for_each_output(outputs, [&](Corner at, Index target) {
      for (Index c = 0; c < outputs.columns.size(); ++c) {
        float& y = outputs.data[target + c];
        if (!std::isfinite(y)) y = direct(task, at, outputs.columns.start + c);
        if (epilogue) y = epilogue.of_one(y, c, target + c);
      }
    });
  }

  float direct(const Task& task, Corner at, Index c) const {
    const Steps steps = kernel_steps();
    const Frame pixels{layer.src.whole.rows, layer.src.whole.columns, 1};
    double sum = epilogues_.bias(task)[c];
    for (int tap = 0; tap < 9; ++tap) {
      const Index pixel = layer.source(pixels, at, tap / 3, tap % 3);
      if (pixel < 0) continue;
      const float* x = task[x_] + layer.src.layout.offset(pixel);
      const float* weights =
          task[kernel_] + (transposed_ ? 8 - tap : tap) * steps.tap + c * steps.written;
      // A NaN is final, and stopping there keeps a diverged model from running slowly.
      for (Index i = 0; i < layer.in && sum == sum; ++i) {
        sum += double{x[i * layer.src.layout.channel_step]} * weights[i * steps.read];
      }
    }
    return sum;
  }

  // Calls `f(pixel, its place in the frame)`.
  template <class F>
  void for_each_output(const Outputs& outputs, F f) const {
    Corner at = layer.corner(outputs.tiles.start);
    for (Index t = 0; t < outputs.tiles.size(); ++t, layer.advance(at)) {
      for (int i = 0; i < 4; ++i) {
        const Index target = layer.target(outputs.frame, at, i);
        if (target >= 0) f(Corner{at.n, at.y + i / 2, at.x + i % 2}, target);
      }
    }
  }

  const Operand<float> x_, kernel_;
  const EpiloguePlan epilogues_;
  const Result<float> y_;
  const WorkerScratch<float> inputs_, sums_, moved_;
};

// The points of the kernel between a slice and a strip.
constexpr Index kPatch = kPoints * kKernelPoint;

// Adds the stage that calls `compute(task, strip, block)` for all of them.
template <class Compute>
void compute_blocks(const Convolution& conv, Plan& plan, Compute compute) {
  const Index blocks = conv.layer.blocks, items = product({conv.strips, blocks});
  // A task fetches its next block's inputs, so it is better to have several.
  const Index tasks = std::min({items, kMostTasks, std::max(8 * plan.threads, items / 8)});
  auto run = [=](const Task& task) {
    const Range share = task.share(items);
    for (Index i = share.start; i < share.stop; ++i) compute(task, i / blocks, i % blocks);
  };
  // The first tasks may have a block more.
  plan.add_stage(tasks, run, plan.has_many_threads() ? Order::kAsListed : Order::kInShares);
}

// Each block transforms the kernel for itself, and so learns only on the way which form it needs.
void transform_while_computing(const Convolution& conv, Plan& plan) {
  const auto patch = plan.worker_scratch<float>(kPatch);
  compute_blocks(conv, plan, [=](const Task& task, Index strip, Index block) {
    Survey survey;
    conv.sum_points<WinogradForm>(task, strip, block, true, [&](Index slice) {
      survey.add(conv.transform_kernel<WinogradForm>(task, slice, strip, task[patch]));
      return survey.has_gaps ? nullptr : task[patch];
    });
    if (!survey.needs_direct_form()) return conv.finish<WinogradForm>(task, strip, block);
    conv.sum_points<DirectForm>(task, strip, block, true, [&](Index slice) {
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
      conv.sum_points<DirectForm>(task, strip, block, false, patch);
      conv.finish<DirectForm>(task, strip, block);
    } else {
      conv.sum_points<WinogradForm>(task, strip, block, false, patch);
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
