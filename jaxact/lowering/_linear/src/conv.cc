// Dense and grouped convolution and its transpose, as an implicit matrix product.

#include <memory>

#include "blocks.h"

namespace jaxact::linear {
namespace {

// A packed panel is [tap][input channel][column]. The kernel has the layout of the forward pass.

void pack_forward(const Layer& l, bool paired, const float* kernel, const Panel& panel, float* to) {
  constexpr Index kRowsAhead = 24;  // The rows lie too far apart for the hardware to follow.
  const Index pitch = l.dst_channels;
  if (paired) {
    const Bf16* from = reinterpret_cast<const Bf16*>(kernel) + panel.column;
    for (Index row = 0; row < l.depth; ++row, from += 2 * pitch, to += panel.width()) {
      for (Index c = 0; c <= panel.columns; c += 2 * kLineFloats) {
        prefetch_to_l2(from + kRowsAhead * pitch + c);
        prefetch_to_l2(from + (kRowsAhead + 1) * pitch + c);
      }
      store(to + panel.width() - kLanes, Lanes{});
      pair_up(from, from + pitch, panel.columns, to);
    }
    return;
  }
  const float* from = kernel + panel.column;
  for (Index row = 0; row < l.depth; ++row, from += pitch, to += panel.width()) {
    for (Index c = 0; c <= panel.columns; c += kLineFloats) {
      prefetch_to_l2(from + kRowsAhead * pitch + c);
    }
    pack_row(from, panel, to);
  }
}

void pack_transposed(const Layer& l, const float* kernel, const Panel& panel, float* to) {
  const Index width = panel.width(), pitch = l.src_channels;
  for (Index tap = 0; tap < l.windows.taps; ++tap, to += l.in * width) {
    const float* from = kernel + (tap * l.out + panel.column % l.out) * pitch + panel.group * l.in;
    if (panel.columns < width) std::fill_n(to, l.in * width, 0.f);
    // A few rows of the source at a time, so that it is read in order.
    for_each_tile<16, 4, 1>(panel.columns, [&](auto rows, Index c) {
      transpose_matrix(from + c * pitch, rows, l.in, pitch, to + c, width);
    });
  }
}

// Packs a narrow panel as [tap][vector of input channels][column][lane]. A tap's last vector
// ends with its channels, and has zeros where it overlaps the one before.
void pack_narrow(const Layer& l, bool transposed, bool paired, const float* kernel,
                 const Panel& panel, float* to) {
  for (Index tap = 0; tap < l.windows.taps; ++tap) {
    for (Index first = 0; first < l.in; first += kLanes) {
      for (Index c = 0; c < l.out; ++c) {
        const Index start = std::min(first, l.in - kLanes);
        to = std::fill_n(to, first - start, 0.f);
        for (Index i = first; i < start + kLanes; ++i, ++to) {
          const Index row = (tap * l.in + i) * l.dst_channels, column = panel.column + c;
          if (transposed) {
            *to = kernel[(tap * l.out + c) * l.src_channels + panel.group * l.in + i];
          } else if (paired) {
            const Bf16* from = reinterpret_cast<const Bf16*>(kernel) + 2 * row + column;
            pair_up(from, from + l.dst_channels, 1, to);
          } else {
            *to = kernel[row + column];
          }
        }
      }
    }
  }
}

// A long sum is taken in passes of this many terms, which bounds the growth of its rounding error.
constexpr Index kPassTerms = 576;

// What a block's outputs sum.
struct TermLists {
  // Lists the terms, `step` input channels each. Taps that are adjacent in x make one run.
  void fill(const Layer& l, const List<Tap>& taps, Index step) {
    const Index whole = l.in / step, per_tap = ceil_div(l.in, step);
    terms.clear();
    passes.clear();
    passes.push_back(0);
    Index room = kPassTerms;
    for (const Tap& tap : taps) {
      const Index offset = tap.pixel * l.src_channels, first = tap.number * per_tap;
      for (Index i = 0; i < whole;) {
        if (room == 0) {
          passes.push_back(terms.size());
          room = kPassTerms;
        }
        const Terms run{offset + i * step, step, first + i, std::min(room, whole - i)};
        if (room == kPassTerms || !terms.back().extend(run)) terms.push_back(run);
        room -= run.count;
        i += run.count;
      }
      if (whole < per_tap) {
        terms.push_back({offset + l.in - step, step, first + whole, 1, per_tap * step - l.in});
      }
    }
    passes.push_back(terms.size());
  }

  List<Terms> terms;
  List<Index> passes;  // Where in `terms` each pass starts, and where the last ends.
};

// A block's inputs stay in the L2 cache while the panels pass over them. If the kernel does not fit
// beside them, it is better read as seldom as possible.
Index pixels_per_block(const Layer& layer) {
  constexpr Index kCachedWeights = kL2Floats / 2, kCachedInputs = kL2Floats / 4;
  // Fewer tiles would not repay listing a block's terms, and more gain nothing.
  constexpr Index kLeastTiles = 8, kMostTiles = 32;
  const Index tiles =
      std::clamp(kCachedInputs / layer.src_channels / kRows, kLeastTiles, kMostTiles);
  // With short sums, writing the outputs is most of the work, so they are to stay in the cache too.
  constexpr Index kShortSum = 64;
  if (layer.depth <= kShortSum && layer.weights <= 2 * kCachedWeights) {
    return std::clamp<Index>(kCachedInputs / layer.dst_channels / kRows, 2, tiles) * kRows;
  }
  return layer.weights > kCachedWeights ? Block::kMostPixels : tiles * kRows;
}

// Each output of a narrow product has to add up its lanes, which a short sum does not repay.
bool is_narrow(const Layer& layer) {
  if (layer.out > kFewColumns || layer.in < kLanes) return false;
  return layer.in % kLanes == 0 || layer.depth >= kLanes * layer.out;
}

class Convolution {
 public:
  Convolution(Attributes& attributes, bool transposed, bool paired, Plan& plan)
      : layer(attributes, transposed, paired),
        panels(layer.panels.size()),
        blocks_(layer, pixels_per_block(layer)),
        transposed_(transposed),
        paired_(paired),
        narrow_(is_narrow(layer)),
        x_(word_operand(layer.src_elements(), paired, plan)),
        kernel_(word_operand(layer.weights, paired, plan)),
        bias_(plan.operand<float>(layer.dst_channels)),
        epilogues_(attributes, layer.dst_channels, plan),
        y_(plan.result<float>(layer.dst_elements())),
        taps_(plan.worker_scratch<Tap>(layer.windows.taps)),
        terms_(plan.worker_scratch<Terms>(2 * layer.windows.taps + layer.depth / kPassTerms)),
        passes_(plan.worker_scratch<Index>(ceil_div(layer.depth, kPassTerms) + 1)) {}

  void pack(const Task& task, Index i, float* to) const {
    const Panel& panel = layer.panels[i];
    if (narrow_) return pack_narrow(layer, transposed_, paired_, task[kernel_], panel, to);
    if (transposed_) return pack_transposed(layer, task[kernel_], panel, to);
    pack_forward(layer, paired_, task[kernel_], panel, to);
  }

  // Computes some panels, packed one after another, for one of `shares` shares of the pixels.
  void compute(const Task& task, Index shares, Index share, Range part, const float* packed) const {
    const Layer& l = layer;
    Block block(task.empty_list(taps_));
    TermLists lists{task.empty_list(terms_), task.empty_list(passes_)};
    const Epilogue epilogue = epilogues_(task);
    const Tile& tile = tile_for_words(paired_);
    const Range blocks = blocks_.share(shares, share);
    for (Index i = blocks.start; i < blocks.stop; ++i) {
      blocks_.get(i, block);
      Prefetcher ahead;
      if (part.size() == panels && l.depth <= kPassTerms) {
        ahead = block.successor(l, task[x_], task[y_], panels * ceil_div(block.pixels, kRows));
      }
      if (transposed_) std::reverse(block.taps.begin(), block.taps.end());
      lists.fill(l, block.taps, narrow_ ? kLanes : 1);
      for (Index j = part.start; j < part.stop; ++j) {
        const Panel& panel = l.panels[j];
        for (Index pass = 0; pass + 1 < lists.passes.size(); ++pass) {
          const Product product{
              .a = task[x_] + panel.group * l.in,
              .sources = {.table = block.sources},
              .terms = lists.terms.begin() + lists.passes[pass],
              .terms_end = lists.terms.begin() + lists.passes[pass + 1],
              .panel = packed + (panel.start - l.panels[part.start].start) * l.depth,
              .panel_pitch = panel.width(),
              .rows = block.pixels,
              .columns = panel.columns,
              .bias = pass == 0 ? task[bias_] + panel.column : nullptr,
              .c = task[y_] + panel.column,
              .targets = {.table = block.targets},
              .next_rows = &ahead,
              .epilogue =
                  pass + 2 == lists.passes.size() ? epilogue.from(panel.column) : Epilogue{},
          };
          (narrow_ ? tile.multiply_few_columns : tile.multiply)(product);
        }
      }
      if (epilogue.curve) finish(epilogue, block, part, task[y_]);
    }
  }

  const Layer layer;
  const Index panels;

 private:
  // Takes the outputs that are adjacent in one go.
  void finish(const Epilogue& epilogue, const Block& block, Range part, float* y) const {
    const Panel &first = layer.panels[part.start], &last = layer.panels[part.stop - 1];
    const Index columns = last.column + last.columns - first.column;
    for (Index start = 0, stop = 1; start < block.pixels; start = stop++) {
      while (stop < block.pixels && block.targets[stop] == block.targets[stop - 1] + columns)
        ++stop;
      epilogue.finish(y + block.targets[start] + first.column, (stop - start) * columns);
    }
  }

  const Blocks blocks_;
  const bool transposed_, paired_, narrow_;
  const Operand<float> x_, kernel_, bias_;
  const EpiloguePlan epilogues_;
  const Result<float> y_;
  const WorkerScratch<Tap> taps_;
  const WorkerScratch<Terms> terms_;
  const WorkerScratch<Index> passes_;
};

using SharedConvolution = std::shared_ptr<const Convolution>;

// With few pixels, packing the kernel is much of the work. Each panel is used as soon as it is
// packed, and never leaves the cache.
void pack_while_computing(SharedConvolution conv, Index tasks, WorkerScratch<float> packed,
                          Plan& plan) {
  plan.add_stage(std::min(conv->panels, tasks), [=](const Task& task) {
    const Range panels = task.share(conv->panels);
    for (Index i = panels.start; i < panels.stop; ++i) {
      conv->pack(task, i, task[packed]);
      conv->compute(task, 1, 0, {i, i + 1}, task[packed]);
    }
  });
}

// Tasks share out the pixels, and the panels too if there are not enough pixels.
void pack_then_compute(SharedConvolution conv, Index tasks, SharedScratch<float> packed,
                       Plan& plan) {
  const Layer& l = conv->layer;
  auto panel_at = [=](const Task& task, Index i) {
    return task[packed] + conv->layer.panels[i].start * conv->layer.depth;
  };
  const Index urgency = plan.has_many_threads() ? 4 : 1;  // All of them wait for this.
  plan.add_stage(task_count(conv->panels, urgency * l.weights), [=](const Task& task) {
    const Range panels = task.share(conv->panels);
    for (Index i = panels.start; i < panels.stop; ++i) conv->pack(task, i, panel_at(task, i));
  });

  const Index shares = std::min(tasks, ceil_div(l.windows.dst_pixels, pixels_per_block(l)));
  const Index parts = std::min(conv->panels, ceil_div(tasks, shares));
  plan.add_stage(parts * shares, [=](const Task& task) {
    const Range part = split_range(conv->panels, parts, task.index / shares);
    conv->compute(task, shares, task.index % shares, part, panel_at(task, part.start));
  });
}

void plan_conv(Attributes& attributes, Plan& plan) {
  // Sharing out panels alone needs enough of them to keep the threads busy.
  constexpr Index kManyPanels = 8;

  const bool transposed = attributes.flag("transposed");
  const bool paired = attributes.flag("bfloat16");
  const auto conv = std::make_shared<const Convolution>(attributes, transposed, paired, plan);
  const Layer& l = conv->layer;
  // Each task reads all of the packed kernel or all of x.
  const Index tasks = costly_task_count(kMostTasks, l.work());
  const bool few_pixels = l.windows.dst_pixels <= 2 * Block::kMostPixels;
  const bool very_few_pixels = l.windows.dst_pixels <= Block::kMostPixels / 4;

  // Narrower vectors make more panels, so reserve for each way that some instruction set takes.
  const Index width = round_up(l.out, kMostLanes);
  const bool always_many_panels = l.groups * ceil_div(l.out, kMostColumns) >= kManyPanels;
  const auto one_panel = plan.worker_scratch<float>(
      few_pixels ? product({l.depth, std::min(width, kMostColumns)}) : 0);
  const auto all_panels = plan.shared_scratch<float>(
      very_few_pixels || (few_pixels && always_many_panels) ? 0
                                                            : product({l.depth, l.groups, width}));

  if (very_few_pixels || (few_pixels && conv->panels >= kManyPanels)) {
    pack_while_computing(conv, tasks, one_panel, plan);
  } else {
    pack_then_compute(conv, tasks, all_panels, plan);
  }
  plan.most_workers = std::max(tasks, task_count(kMostTasks, l.weights));
}

const Kernel kConv("conv", plan_conv);

}  // namespace
}  // namespace jaxact::linear
