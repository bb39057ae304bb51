// The gradient of a dense or grouped convolution by its kernel. In this matrix product the rows are
// the kernel's, one per tap and input channel, and the terms are pixels.

#include <memory>

#include "_native/src/sums.h"
#include "blocks.h"

namespace jaxact {
namespace {

// A block's packed panel of dy fills about half of the L1 cache, unless that leaves sums so short
// that adding them to the gradient dominates.
constexpr Index kPackedFloats = 4608, kLeastPixels = Block::kMostPixels / 2;
constexpr Index kPixels = std::clamp(kPackedFloats / kColumns, kLeastPixels, Block::kMostPixels);
// So many rows of x are packed at a time, which then stay in the L2 cache.
constexpr Index kSliceRows = 192;
constexpr Index kPitch = kPixels + 1;  // Odd, so that packed lines spread over the cache's sets.

// A rectangle of the gradient: a range of rows, by a range of one group's panels.
struct Patch {
  Range rows, panels;
};

// A patch's rows whose taps a block meets: where each reads x, and where it is in the gradient.
struct RowLists {
  void fill(const Layer& layer, const Block& block, const Patch& patch) {
    sources.clear();
    targets.clear();
    for (const Tap& tap : block.taps) {
      const Index start = tap.number * layer.in, stop = std::min(patch.rows.stop, start + layer.in);
      for (Index row = std::max(patch.rows.start, start); row < stop; ++row) {
        sources.push_back(tap.pixel * layer.src_channels + row - start);
        targets.push_back(row * layer.dst_channels);
      }
    }
  }

  List<Index> sources, targets;
};

// The pixels of a wide x are so far apart that they crowd into a few sets of the cache.
bool crowds_the_cache(const Layer& layer) {
  constexpr Index kWideChannels = 256;
  return layer.in % kLineFloats == 0 && layer.src_channels >= kWideChannels;
}

// Copies x as [line of rows][pixel][row], and points `sources` at the copy.
void pack_x(const float* x, const Block& block, List<Index>& sources, float* to) {
  const Index lines = sources.size() / kLineFloats;
  for (Index p = 0; p < block.pixels; ++p) {
    for (Index line = 0; line < lines; ++line) {
      copy_columns(x + block.sources[p] + sources[line * kLineFloats], kLineFloats,
                   to + (line * kPitch + p) * kLineFloats);
    }
  }
  for (Index row = 0; row < lines * kLineFloats; ++row) {
    sources[row] = row / kLineFloats * kPitch * kLineFloats + row % kLineFloats;
  }
}

// A small kernel is summed in several copies, each over a share of the pixels, of at least two
// blocks. A large one is split into patches, and has only the copies that keep its sums short.
Index share_count(const Layer& layer, Index block_pixels, Index tasks) {
  constexpr Index kMostCopiedWeights = Index{1} << 19;  // More cost too much to add up.
  const Index most = layer.windows.dst_pixels / (2 * block_pixels);
  const Index least = ceil_div(layer.windows.dst_pixels, kLongestRun * Block::kMostPixels);
  return std::max(least, std::min({kMostCopiedWeights / layer.weights, most, tasks}));
}

class KernelGradient {
 public:
  // Each task packs its operands anew, so tasks are few.
  static constexpr Index kMostGradientTasks = 16;
  // Packing x pays if this many panels reuse the copy.
  static constexpr Index kPanelsToPackX = 4;

  KernelGradient(Attributes& attributes, Plan& plan)
      : layer(attributes, false),
        tasks(task_count(kMostGradientTasks, layer.work())),
        shares(share_count(layer, kPixels, tasks)),
        blocks_(layer, kPixels),
        packs_x_(crowds_the_cache(layer) && layer.out >= kPanelsToPackX * kColumns),
        patches_(make_patches()),
        x_(plan.operand<float>(layer.src_elements())),
        dy_(plan.operand<float>(layer.dst_elements())),
        taps_(plan.worker_scratch<Tap>(layer.windows.taps)),
        sources_(plan.worker_scratch<Index>(layer.depth)),
        targets_(plan.worker_scratch<Index>(layer.depth)),
        packed_x_(plan.worker_scratch<float>(
            crowds_the_cache(layer) ? (Block::kMostPixels + 1) * kSliceRows : 0)) {}

  // The number of parts into which the patches are grouped.
  Index parts() const { return std::min<Index>(patches_.size(), ceil_div(tasks, shares)); }

  // Sets the patches of one part of `sums` to their sums over one share of the pixels.
  void accumulate(const Task& task, Index share, Index part, float* sums) const {
    const Range patches = split_range(patches_.size(), parts(), part);
    const Range blocks = blocks_.share(shares, share);
    if (blocks.size() == 0) {
      for (Index p = patches.start; p < patches.stop; ++p) clear(patches_[p], sums);
    }
    Block block(task.empty_list(taps_));
    RowLists rows{task.empty_list(sources_), task.empty_list(targets_)};
    for (Index i = blocks.start; i < blocks.stop; ++i) {
      blocks_.get(i, block);
      Prefetcher ahead;
      if (parts() == 1) {
        const Index tiles = layer.panels.size() * ceil_div(block.taps.size() * layer.in, kRows);
        ahead = block.successor(layer, task[x_], task[dy_], tiles);
      }
      for (Index p = patches.start; p < patches.stop; ++p) {
        const Patch& patch = patches_[p];
        rows.fill(layer, block, patch);
        // A first block that meets all of a patch's taps overwrites it, and saves clearing it.
        const bool overwrites = i == blocks.start && rows.sources.size() == patch.rows.size();
        if (i == blocks.start && !overwrites) clear(patch, sums);
        if (!rows.sources.empty()) add_block(task, block, patch, rows, overwrites, ahead, sums);
      }
    }
  }

  const Layer layer;
  const Index tasks, shares;

 private:
  std::vector<Patch> make_patches() const {
    const Index granule = packs_x_ ? kLineFloats : layer.depth;
    const Index slices = packs_x_ ? ceil_div(layer.depth, kSliceRows) : 1;
    const Index panels = layer.panels.size() / layer.groups;
    // Each cut packs x again, so half as many are made where x is packed.
    const Index uncut = shares * slices * layer.groups * (packs_x_ ? 2 : 1);
    const Index cuts = std::min(panels, ceil_div(tasks, uncut));
    std::vector<Patch> patches;
    for (Index group = 0; group < layer.groups; ++group) {
      for (Index slice = 0; slice < slices; ++slice) {
        const Range granules = split_range(layer.depth / granule, slices, slice);
        for (Index cut = 0; cut < cuts; ++cut) {
          const Range own = split_range(panels, cuts, cut);
          patches.push_back({
              .rows = {granules.start * granule, granules.stop * granule},
              .panels = {group * panels + own.start, group * panels + own.stop},
          });
        }
      }
    }
    return patches;
  }

  void clear(const Patch& patch, float* sums) const {
    const Panel& first = layer.panels[patch.panels.start];
    const Panel& last = layer.panels[patch.panels.stop - 1];
    for (Index row = patch.rows.start; row < patch.rows.stop; ++row) {
      float* line = sums + row * layer.dst_channels;
      std::fill(line + first.column, line + last.column + last.columns, 0.f);
    }
  }

  void add_block(const Task& task, const Block& block, const Patch& patch, RowLists& rows,
                 bool overwrites, Prefetcher& ahead, float* sums) const {
    static constexpr float kZeros[kColumns] = {};
    const float* x = task[x_] + layer.panels[patch.panels.start].group * layer.in;
    Terms terms{.offsets = block.sources, .first = 0, .count = block.pixels};
    Index packed_offsets[kPixels];
    if (packs_x_) {
      pack_x(x, block, rows.sources, task[packed_x_]);
      x = task[packed_x_];
      for (Index p = 0; p < block.pixels; ++p) packed_offsets[p] = p * kLineFloats;
      terms.offsets = packed_offsets;
    }
    const float* dy = task[dy_];
    alignas(kCacheLineBytes) float packed_dy[kPixels * kColumns];
    for (Index j = patch.panels.start; j < patch.panels.stop; ++j) {
      const Panel& panel = layer.panels[j];
      for (Index p = 0; p < block.pixels; ++p) {
        pack_row(dy + block.targets[p] + panel.column, panel, packed_dy + p * panel.width());
      }
      const Product product{
          .a = x,
          .sources = rows.sources.begin(),
          .terms = &terms,
          .terms_end = &terms + 1,
          .packed = packed_dy,
          .columns = panel.columns,
          .bias = overwrites ? kZeros : nullptr,
          .c = sums + panel.column,
          .targets = rows.targets.begin(),
          .ahead = &ahead,
      };
      multiply(product, rows.sources.size());
    }
  }

  const Blocks blocks_;
  const bool packs_x_;
  const std::vector<Patch> patches_;
  const Operand<float> x_, dy_;
  const WorkerScratch<Tap> taps_;
  const WorkerScratch<Index> sources_, targets_;
  const WorkerScratch<float> packed_x_;
};

void plan_conv_kernel_grad(Attributes& attributes, Plan& plan) {
  const auto gradient = std::make_shared<const KernelGradient>(attributes, plan);
  const Index weights = gradient->layer.weights, shares = gradient->shares;
  const auto result = plan.result<float>(weights);
  // The first share sums into the result, and the others into copies.
  const Index most_shares = share_count(gradient->layer, kLeastPixels, gradient->tasks);
  const auto copies = plan.shared_scratch<float>(product({most_shares - 1, weights}));
  auto sums = [=](const Task& task, Index share) {
    return share == 0 ? task[result] : task[copies] + (share - 1) * weights;
  };

  plan.add_stage(shares * gradient->parts(), [=](const Task& task) {
    const Index share = task.index % shares;
    gradient->accumulate(task, share, task.index / shares, sums(task, share));
  });
  if (shares > 1) {
    plan.add_stage(task_count(weights, (shares - 1) * weights), [=](const Task& task) {
      const Range own = task.share(weights);
      for_each_tile<kLanes, 1>(own.size(), [&](auto lanes, Index i) {
        constexpr int N = decltype(lanes)::value;
        Doubles<N> total{};
        for (Index share = 0; share < shares; ++share) {
          total += Doubles<N>::from(load<N>(sums(task, share) + own.start + i));
        }
        store(task[result] + own.start + i, total.rounded());
      });
    });
  }
  // Rounding the parts up can almost double the tasks.
  plan.most_workers = 2 * gradient->tasks - 1;
}

const Kernel kConvKernelGrad("conv_kernel_grad", plan_conv_kernel_grad);

}  // namespace
}  // namespace jaxact
