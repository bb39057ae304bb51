// Dense and grouped convolution and its transpose, as an implicit matrix product.

#include <memory>
#include <optional>

#include "conv_packers.h"

namespace jaxact::linear {
namespace {

// A long sum is taken in passes of this many terms, which bounds the growth of its rounding error.
constexpr Index kPassTerms = 576;

// What a block's outputs sum.
struct TermLists {
  // Lists the terms, `step` input channels each. Taps that are adjacent in x make one run.
  void fill(const Layer& l, const List<Tap>& taps, Index step) {
    const Index whole = l.in / step, per_tap = ceil_div(l.in, step);
    const Index distance = step * l.src.channel_step;
    terms.clear();
    passes.clear();
    passes.push_back(0);
    Index room = kPassTerms;
    for (const Tap& tap : taps) {
      const Index offset = tap.pixel * l.src.pixel_step, first = tap.number * per_tap;
      for (Index i = 0; i < whole;) {
        if (room == 0) {
          passes.push_back(terms.size());
          room = kPassTerms;
        }
        const Terms run{offset + i * distance, distance, first + i, std::min(room, whole - i)};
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
Index cached_pixels(const Layer& layer) {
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

Index pixels_per_block(const Layer& layer) {
  return round_up(cached_pixels(layer), layer.dst.channels_first ? kPlanePixels : kRows);
}

// Each output of a narrow product has to add up its lanes, which a short sum does not repay.
bool is_narrow(const Layer& layer) {
  if (layer.src.channels_first || layer.outputs_first) return false;
  if (layer.out > kFewColumns || layer.in < kLanes) return false;
  return layer.in % kLanes == 0 || layer.depth >= kLanes * layer.out;
}

class Convolution {
 public:
  Convolution(Attributes& attributes, bool transposed, bool paired, Plan& plan)
      : layer(attributes, transposed, paired),
        panels(layer.panels.size()),
        blocks_(layer, pixels_per_block(layer)),
        narrow_(is_narrow(layer)),
        x_(word_operand(layer.src_elements(), paired, plan)),
        kernel_(word_operand(layer.weights, paired, plan)),
        epilogues_(attributes, layer.dst_channels, plan, layer.windows.dst_pixels),
        y_(plan.result<float>(layer.dst_elements())),
        taps_(plan.worker_scratch<Tap>(layer.windows.taps)),
        terms_(plan.worker_scratch<Terms>(2 * layer.windows.taps + layer.depth / kPassTerms)),
        passes_(plan.worker_scratch<Index>(ceil_div(layer.depth, kPassTerms) + 1)),
        rows_(plan.worker_scratch<float>(
            layer.dst.channels_first ? 2 * Block::kMostPixels * kMostColumns : 0)) {}

  void pack(const Task& task, Index i, float* to) const {
    (narrow_ ? pack_narrow_panel : pack_panel)(layer, task[kernel_], layer.panels[i], to);
  }

  // Fetches what `pack` will read, if that is one patch which fits in the cache beside a panel.
  std::optional<Stream> stream_of(const Task& task, Index i) const {
    const Layer& l = layer;
    if (l.transposed || l.paired || l.depth * kColumns > kL2Floats / 2) return std::nullopt;
    const Stored kernel{reinterpret_cast<const char*>(task[kernel_]), Type::kF32,
                        l.outputs_first ? l.depth : l.dst_channels, l.outputs_first};
    const Panel& panel = l.panels[i];
    return Stream(kernel, {{panel.column, panel.column + panel.columns}, {0, l.depth}});
  }

  // Computes some panels, packed one after another, for one of `shares` shares of the pixels.
  void compute(const Task& task, Index shares, Index share, Range part, const float* packed,
               Stream* next_panel = nullptr) const {
    const Layer& l = layer;
    Block block(task.empty_list(taps_));
    TermLists lists{task.empty_list(terms_), task.empty_list(passes_)};
    const Epilogue epilogue = epilogues_(task);
    const Range blocks = blocks_.share(shares, share);
    for (Index i = blocks.start; i < blocks.stop; ++i) {
      blocks_.get(i, block);
      Prefetcher ahead;
      if (part.size() == panels && l.depth <= kPassTerms) {
        ahead = block.successor(l, task[x_], task[y_], panels * ceil_div(block.pixels, kRows));
      }
      if (l.transposed) std::reverse(block.taps.begin(), block.taps.end());
      lists.fill(l, block.taps, narrow_ ? kLanes : 1);
      std::optional<Stream> next_planes;
      if (l.src.channels_first && !next_panel && l.groups == 1)
        next_planes = block.next_planes(l, task[x_]);
      for (Index j = part.start; j < part.stop; ++j) {
        const Panel& panel = l.panels[j];
        const Product product{
            .a = task[x_] + panel.group * l.in * l.src.channel_step,
            .sources = {.table = block.sources},
            .panel = packed + (panel.start - l.panels[part.start].start) * l.depth,
            .panel_pitch = panel.width(),
            .rows = block.pixels,
            .columns = panel.columns,
            .bias = epilogues_.bias(task) + panel.column,
            .c = task[y_] + panel.column,
            .targets = {.table = block.targets},
            .next_rows = &ahead,
            .next_panels = next_planes ? &*next_planes : next_panel,
            .epilogue = epilogue.from(panel.column),
        };
        if (l.dst.channels_first) {
          multiply_and_move(task, product, lists, panel.column, epilogue.residual);
        } else {
          multiply(product, lists);
        }
      }
      if (epilogue.curve && !l.dst.channels_first) finish(epilogue, block, part, task[y_]);
    }
  }

  const Layer layer;
  const Index panels;

 private:
  // Takes the sums in their passes.
  void multiply(Product product, const TermLists& lists) const {
    const Tile& tile = tile_for_words(layer.paired);
    const Epilogue epilogue = std::exchange(product.epilogue, {});
    for (Index pass = 0; pass + 1 < lists.passes.size(); ++pass, product.bias = nullptr) {
      product.terms = lists.terms.begin() + lists.passes[pass];
      product.terms_end = lists.terms.begin() + lists.passes[pass + 1];
      if (pass + 2 == lists.passes.size()) product.epilogue = epilogue;
      (narrow_ ? tile.multiply_few_columns : tile.multiply)(product);
    }
  }

  // The same for channels-first outputs, which pass through rows in the cache. So does a residual.
  // After a short sum that is much of the work, so it takes only as many as the L1 cache holds.
  void multiply_and_move(const Task& task, const Product& whole, const TermLists& lists,
                         Index column, const float* residual) const {
    const Layout& dst = layer.dst;
    const Index pitch = whole.panel_pitch, columns = whole.columns;
    const Index most = layer.depth <= kPassTerms ? kPlanePixels : whole.rows;
    float *y = task[y_] + column * dst.channel_step, *rows = task[rows_],
          *added = rows + most * pitch;
    if (residual) residual += column * dst.channel_step;
    for (Index first = 0; first < whole.rows; first += most) {
      const Index* targets = whole.targets.table + first;
      Product part = whole;
      part.sources.table += first;
      part.rows = std::min(most, whole.rows - first);
      part.c = rows;
      part.targets = {pitch};
      Stream outputs = dst.stream(y + targets[0], part.rows, columns), next_added = outputs;
      outputs.then = std::exchange(part.next_panels, &outputs);
      if (residual) {
        for_each_run(targets, part.rows, 1, [&](Index p, Index count) {
          dst.to_rows(residual + targets[p], count, columns, added + p * pitch, pitch);
        });
        part.epilogue.residual = added;
        const Index next = first + most < whole.rows
                               ? targets[most]
                               : whole.targets[0] + columns * dst.channel_step;
        next_added = dst.stream(residual + next, part.rows, columns);
        next_added.then = std::exchange(outputs.then, &next_added);
      }
      multiply(part, lists);
      part.epilogue.finish(rows, part.rows * pitch);
      for_each_run(targets, part.rows, 1, [&](Index p, Index count) {
        dst.from_rows(rows + p * pitch, pitch, count, columns, y + targets[p]);
      });
    }
  }

  // Takes the outputs that are adjacent in one go.
  void finish(const Epilogue& epilogue, const Block& block, Range part, float* y) const {
    const Panel &first = layer.panels[part.start], &last = layer.panels[part.stop - 1];
    const Index columns = last.column + last.columns - first.column;
    for_each_run(block.targets, block.pixels, columns, [&](Index p, Index count) {
      epilogue.finish(y + block.targets[p] + first.column, count * columns);
    });
  }

  const Blocks blocks_;
  const bool narrow_;
  const Operand<float> x_, kernel_;
  const EpiloguePlan epilogues_;
  const Result<float> y_;
  const WorkerScratch<Tap> taps_;
  const WorkerScratch<Terms> terms_;
  const WorkerScratch<Index> passes_;
  const WorkerScratch<float> rows_;
};

using SharedConvolution = std::shared_ptr<const Convolution>;

// With few pixels, packing the kernel is much of the work. Each panel is used as soon as it is
// packed, and never leaves the cache. Meanwhile the next is fetched.
void pack_while_computing(SharedConvolution conv, Index tasks, WorkerScratch<float> packed,
                          Plan& plan) {
  plan.add_stage(std::min({conv->panels, tasks, 2 * plan.threads}), [=](const Task& task) {
    const Range panels = task.share(conv->panels);
    for (Index i = panels.start; i < panels.stop; ++i) {
      conv->pack(task, i, task[packed]);
      auto next = i + 1 < panels.stop ? conv->stream_of(task, i + 1) : std::nullopt;
      conv->compute(task, 1, 0, {i, i + 1}, task[packed], next ? &*next : nullptr);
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
