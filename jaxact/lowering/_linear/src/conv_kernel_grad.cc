// The gradient of a dense or grouped convolution by its kernel. In this matrix product the rows are
// the kernel's, one per tap and input channel, and the terms are pixels.

#include "conv_kernel_grad.h"

#include <memory>

#include "blocks.h"

namespace jaxact::linear {
namespace {

// A block's packed panel of dy fills about half of the L1 cache, unless that leaves sums so short
// that adding them to the gradient dominates.
constexpr Index kPackedFloats = kL1Floats * 9 / 16, kLeastPixels = Block::kMostPixels / 2;
constexpr Index kPixels = std::clamp(kPackedFloats / kColumns, kLeastPixels, Block::kMostPixels);
// So many rows of x are packed at a time, which then stay in the L2 cache.
constexpr Index kSliceRows = 192;
// A slice may meet two taps, and each then ends in a part of a line.
constexpr Index kSliceLines = kSliceRows / kLineFloats + 2;
constexpr Index kPitch = kPixels + 1;  // Odd, so that packed lines spread over the cache's sets.

// A rectangle of the gradient: a range of rows, by a range of one group's panels.
struct Rectangle {
  Range rows, panels;
};

// A patch's rows whose taps a block meets: where each reads x, and where it is in the gradient.
struct RowLists {
  void fill(const Layer& layer, const Block& block, const Rectangle& patch) {
    sources.clear();
    targets.clear();
    for (const Tap& tap : block.taps) {
      const Index start = tap.number * layer.in, stop = std::min(patch.rows.stop, start + layer.in);
      for (Index row = std::max(patch.rows.start, start); row < stop; ++row) {
        sources.push_back(tap.pixel * layer.src.pixel_step +
                          (row - start) * layer.src.channel_step);
        targets.push_back(row * layer.dst_channels);
      }
    }
  }

  List<Index> sources, targets;
};

// The pixels of a wide x are so far apart that they crowd into a few sets of the cache.
bool crowds_the_cache(const Layer& layer) {
  constexpr Index kWideChannels = 256;
  if (layer.src.channels_first) return false;
  return layer.in >= kSliceRows ||
         (layer.in % kLineFloats == 0 && layer.src_channels >= kWideChannels);
}

// A term is a pixel or, in bfloat16, two of them.
template <class T>
Index term_count(const Block& block) {
  return ceil_div(block.pixels * sizeof(T), sizeof(float));
}

JAXACT_INLINE inline void pack_term(const float* data, const Index* offsets, Index, Index term,
                                    Index channels, float* to) {
  copy_columns(data + offsets[term], channels, to);
}

JAXACT_INLINE inline void pack_term(const Bf16* data, const Index* offsets, Index pixels,
                                    Index term, Index channels, float* to) {
  const Bf16* second = 2 * term + 1 < pixels ? data + offsets[2 * term + 1] : nullptr;
  pair_up(data + offsets[2 * term], second, channels, to);
}

// Copies x as [line of rows][term][row], and points `sources` at the copy. The rows of a line are
// adjacent in x, so a line ends early where a tap's channels do.
template <class T>
void pack_x(const T* x, const Block& block, List<Index>& sources, float* to) {
  struct Line {
    Index source, rows;
  };
  Line lines[kSliceLines];
  Index count = 0;
  for (Index& source : sources) {
    const Line* last = count > 0 ? &lines[count - 1] : nullptr;
    if (!last || last->rows == kLineFloats || source != last->source + last->rows) {
      require(count < kSliceLines, "a slice has too many lines");
      lines[count++] = {source, 0};
    }
    source = (count - 1) * kPitch * kLineFloats + lines[count - 1].rows++;
  }
  constexpr Index kPixelsAhead = 6, kPixelsPerTerm = sizeof(float) / sizeof(T);
  for (Index term = 0; term < term_count<T>(block); ++term) {
    const Index ahead = std::min(term * kPixelsPerTerm + kPixelsAhead, block.pixels - 1);
    for (Index i = 0; i < count; ++i) {
      const T* from = x + lines[i].source;
      float* line = to + (i * kPitch + term) * kLineFloats;
      prefetch_to_l2(from + block.sources[ahead]);
      if (lines[i].rows == kLineFloats) {
        pack_term(from, block.sources, block.pixels, term, kLineFloats, line);
      } else {
        pack_term(from, block.sources, block.pixels, term, lines[i].rows, line);
      }
    }
  }
}

// A small kernel is summed in several copies, each over a share of the pixels, of at least two
// blocks. A large one is split into patches, and has only the copies that keep its sums short.
Index share_count(const Layer& layer, Index block_pixels, Index tasks) {
  // More cost too much to add up.
  const Index most_copied = std::max(Index{1} << 19, layer.work() / 192);
  const Index most = layer.windows.dst_pixels / (2 * block_pixels);
  const Index least = ceil_div(layer.windows.dst_pixels, kLongestRun * Block::kMostPixels);
  return std::max(least, std::min({most_copied / layer.weights, most, tasks}));
}

template <class T>
class KernelGradient {
 public:
  static constexpr bool kPaired = std::is_same_v<T, Bf16>;
  // Each task packs its operands anew, so only a large call has many.
  static constexpr Index kFewTasks = 16;
  // Packing x pays if this many panels reuse the copy.
  static constexpr Index kPanelsToPackX = 4;

  KernelGradient(Attributes& attributes, Plan& plan)
      : layer(attributes, false, false),
        tasks(costly_task_count(kMostTasks / 2, layer.work() / 2, kFewTasks)),
        shares(share_count(layer, kPixels, tasks)),
        x(plan.operand<T>(layer.src_elements())),
        dy(plan.operand<T>(layer.dst_elements())),
        blocks_(layer, kPixels),
        packs_x_(kPaired || (crowds_the_cache(layer) && layer.out >= kPanelsToPackX * kColumns)),
        prefetches_dy_(!kPaired && layer.dst_channels > 2 * kColumns),
        wanted_(std::max(tasks, std::min(2 * plan.threads, task_count(kMostTasks, layer.work())))),
        patches_(make_patches(plan.has_many_threads())),
        taps_(plan.worker_scratch<Tap>(layer.windows.taps)),
        terms_(plan.worker_scratch<Terms>(Block::kMostPixels)),
        sources_(plan.worker_scratch<Index>(layer.depth)),
        targets_(plan.worker_scratch<Index>(layer.depth)),
        packed_x_(
            plan.worker_scratch<float>(kPaired || crowds_the_cache(layer)
                                           ? (Block::kMostPixels + 1) * kSliceLines * kLineFloats
                                           : 0)) {
    require(!kPaired || layer.in % kLineFloats == 0, "bfloat16 channels must fill whole lines");
    require(!kPaired || !(layer.src.channels_first || layer.dst.channels_first),
            "pairs must be channels-last");
  }

  // The number of parts into which the patches are grouped.
  Index parts() const { return std::min<Index>(patches_.size(), ceil_div(wanted_, shares)); }

  // Sets the patches of one part of `sums` to their sums over one share of the pixels.
  void accumulate(const Task& task, Index share, Index part, float* sums) const {
    const Range patches = split_range(patches_.size(), parts(), part);
    const Range blocks = blocks_.share(shares, share);
    if (blocks.size() == 0) {
      for (Index p = patches.start; p < patches.stop; ++p) clear(patches_[p], sums);
    }
    Block block(task.empty_list(taps_));
    List<Terms> terms = task.empty_list(terms_);
    RowLists rows{task.empty_list(sources_), task.empty_list(targets_)};
    for (Index i = blocks.start; i < blocks.stop; ++i) {
      blocks_.get(i, block);
      list_terms(block, terms);
      Prefetcher ahead;
      if (parts() == 1) {
        const Index tiles = layer.panels.size() * ceil_div(block.taps.size() * layer.in, kRows);
        if constexpr (!kPaired) ahead = block.successor(layer, task[x], task[dy], tiles);
      }
      for (Index p = patches.start; p < patches.stop; ++p) {
        const Rectangle& patch = patches_[p];
        rows.fill(layer, block, patch);
        // A first block that meets all of a patch's taps overwrites it, and saves clearing it.
        const bool overwrites = i == blocks.start && rows.sources.size() == patch.rows.size();
        if (i == blocks.start && !overwrites) clear(patch, sums);
        if (!rows.sources.empty())
          add_block(task, block, terms, patch, rows, overwrites, ahead, sums);
      }
    }
  }

  const Layer layer;
  const Index tasks, shares;
  const Operand<T> x, dy;

 private:
  std::vector<Rectangle> make_patches(bool has_many_threads) const {
    const Index granule = packs_x_ ? kLineFloats : kRows;
    Index slices = packs_x_ ? ceil_div(layer.depth, kSliceRows) : 1;
    const Index panels = layer.panels.size() / layer.groups;
    // Each cut packs x again, so half as many are made where x is packed.
    const Index uncut = shares * slices * layer.groups * (packs_x_ ? 2 : 1);
    const Index cuts = std::min(panels, ceil_div(wanted_, uncut));
    if (has_many_threads) {  // Each further slice packs dy again.
      const Index needed = wanted_ / (shares * layer.groups * cuts);
      slices = std::max(slices, std::min(needed, layer.depth / (2 * kLineFloats)));
    }
    std::vector<Rectangle> patches;
    for (Index group = 0; group < layer.groups; ++group) {
      for (Index slice = 0; slice < slices; ++slice) {
        const Range granules = split_range(ceil_div(layer.depth, granule), slices, slice);
        for (Index cut = 0; cut < cuts; ++cut) {
          const Range own = split_range(panels, cuts, cut);
          patches.push_back({
              .rows = {granules.start * granule, std::min(layer.depth, granules.stop * granule)},
              .panels = {group * panels + own.start, group * panels + own.stop},
          });
        }
      }
    }
    return patches;
  }

  // Pixels that are evenly spaced in x make one run, and so do all that are packed.
  void list_terms(const Block& block, List<Terms>& terms) const {
    terms.clear();
    if (packs_x_) return terms.push_back({0, kLineFloats, 0, term_count<T>(block)});
    for (Index p = 0; p < block.pixels; ++p) {
      const Terms pixel{block.sources[p], 1, p, 1};
      if (p == 0 || !terms.back().extend(pixel)) terms.push_back(pixel);
    }
  }

  void clear(const Rectangle& patch, float* sums) const {
    const Panel& first = layer.panels[patch.panels.start];
    const Panel& last = layer.panels[patch.panels.stop - 1];
    for (Index row = patch.rows.start; row < patch.rows.stop; ++row) {
      float* line = sums + row * layer.dst_channels;
      std::fill(line + first.column, line + last.column + last.columns, 0.f);
    }
  }

  // A pixel's part of the panel after the next.
  static void prefetch_panel(const T* current) {
    for (Index c = 0; c < kColumns; c += kLineFloats) prefetch_to_l2(current + 2 * kColumns + c);
  }

  void pack_dy(const T* data, const Block& block, const Panel& panel, float* to) const {
    const Index width = panel.width();
    if constexpr (!kPaired) {
      if (layer.dst.channels_first) {
        if (panel.columns < width) std::fill_n(to, block.pixels * width, 0.f);
        data += panel.column * layer.dst.channel_step;
        return for_each_run(block.targets, block.pixels, 1, [&](Index p, Index count) {
          layer.dst.to_rows(data + block.targets[p], count, panel.columns, to + p * width, width);
        });
      }
    }
    for (Index term = 0, count = term_count<T>(block); term < count; ++term, to += width) {
      if (prefetches_dy_) prefetch_panel(data + block.targets[term] + panel.column);
      store(to + width - kLanes, Lanes{});
      pack_term(data + panel.column, block.targets, block.pixels, term, panel.columns, to);
    }
  }

  void add_block(const Task& task, const Block& block, const List<Terms>& terms,
                 const Rectangle& patch, RowLists& rows, bool overwrites, Prefetcher& ahead,
                 float* sums) const {
    const T* inputs =
        task[x] + layer.panels[patch.panels.start].group * layer.in * layer.src.channel_step;
    if (packs_x_) pack_x(inputs, block, rows.sources, task[packed_x_]);
    alignas(kCacheLineBytes) float packed_dy[kPixels * kColumns];
    for (Index j = patch.panels.start; j < patch.panels.stop; ++j) {
      const Panel& panel = layer.panels[j];
      pack_dy(task[dy], block, panel, packed_dy);
      tile_for_words(kPaired).multiply({
          .a = packs_x_ ? task[packed_x_] : reinterpret_cast<const float*>(inputs),
          .sources = {.table = rows.sources.begin()},
          .terms = terms.begin(),
          .terms_end = terms.end(),
          .panel = packed_dy,
          .panel_pitch = panel.width(),
          .rows = rows.sources.size(),
          .columns = panel.columns,
          .bias = overwrites ? kZeros : nullptr,
          .c = sums + panel.column,
          .targets = {.table = rows.targets.begin()},
          .next_rows = &ahead,
      });
    }
  }

  const Blocks blocks_;
  const bool packs_x_, prefetches_dy_;
  const Index wanted_;  // The tasks, or more if there are threads for them.
  const std::vector<Rectangle> patches_;
  const WorkerScratch<Tap> taps_;
  const WorkerScratch<Terms> terms_;
  const WorkerScratch<Index> sources_, targets_;
  const WorkerScratch<float> packed_x_;
};

// Writes some input channels of a gradient of [tap][input][output] as [output][input][tap].
void put_outputs_first(const Layer& l, const float* from, Range channels, float* to) {
  constexpr Index kSide = 64;
  alignas(kCacheLineBytes) float rows[kSide * kSide];
  const Index taps = l.windows.taps, stop = channels.stop * taps;
  for (Index first = channels.start * taps; first < stop; first += kSide) {
    const Index count = std::min(kSide, stop - first);
    for (Index c = 0; c < l.dst_channels; c += kSide) {
      const Index columns = std::min(kSide, l.dst_channels - c);
      for (Index i = 0, channel = first / taps, tap = first % taps; i < count; ++i) {
        const float* row = from + (tap * l.in + channel) * l.dst_channels + c;
        for (Index j = 0; j < kSide; j += kLineFloats) prefetch_to_l2(row + kSide + j);
        copy_columns(row, columns, rows + i * kSide);
        if (++tap == taps) tap = 0, ++channel;
      }
      transpose_matrix(rows, count, columns, kSide, to + c * l.depth + first, l.depth);
    }
  }
}

template <class T>
KernelGradientBuffers plan_sums(Attributes& attributes, Plan& plan) {
  const auto gradient = std::make_shared<const KernelGradient<T>>(attributes, plan);
  const Index weights = gradient->layer.weights, shares = gradient->shares;
  const auto result = plan.result<float>(weights);
  const Layer& layer = gradient->layer;
  const SharedSums sums(layer.outputs_first ? std::nullopt : std::optional(result), weights,
                        share_count(layer, kLeastPixels, gradient->tasks), plan);
  plan.add_stage(shares * gradient->parts(), [=](const Task& task) {
    const Index share = task.index % shares;
    gradient->accumulate(task, share, task.index / shares, sums.of(task, share));
  });
  sums.add_up(shares, plan);
  if (layer.outputs_first) {
    const Index lines = ceil_div(layer.in, kLineFloats);
    plan.add_stage(task_count(lines, weights), [=](const Task& task) {
      const Layer& l = gradient->layer;
      const Range own = task.share(lines);
      put_outputs_first(l, sums.of(task, 0),
                        {own.start * kLineFloats, std::min(l.in, own.stop * kLineFloats)},
                        task[result]);
    });
  }
  // Rounding the parts up can almost double the tasks.
  plan.most_workers = std::max(2 * gradient->tasks - 1, plan.threads);
  return {{gradient->x.index}, {gradient->dy.index}, result};
}

const Kernel kConvKernelGrad("conv_kernel_grad", [](Attributes& attributes, Plan& plan) {
  (attributes.flag("bfloat16") ? plan_sums<Bf16> : plan_sums<float>)(attributes, plan);
});

}  // namespace

KernelGradientBuffers plan_direct_kernel_gradient(Attributes& attributes, Plan& plan) {
  return plan_sums<float>(attributes, plan);
}

}  // namespace jaxact::linear
