// The gradient by the kernel of a 3×3 convolution in Winograd's form:
//
//   dg = Gᵀ[sum over the tiles of (Bᵀ d B) ⊙ (A dy Aᵀ)]G

#include "conv_kernel_grad.h"
#include "winograd_tiles.h"

namespace jaxact::linear::winograd {
namespace {

// Writes the points of some tiles' cotangents, packed as panels.
void transform_cotangents(const Layer& layer, const float* dy, Range block, Range channels,
                          float* buffer, float* points) {
  const Packing place(kMostTiles, channels.size());
  const Frame frame = layer.dst.held(layer.outputs_of(block));
  dy = layer.dst.read(dy, frame, channels, buffer);
  Corner at = layer.corner(block.start);
  for (Index t = 0; t < block.size(); ++t, layer.advance(at)) {
    const float* pixels[4];
    unroll<4>([&](int i) JAXACT_INLINE {
      const Index offset = layer.target(frame, at, i);
      pixels[i] = offset < 0 ? kZeros : dy + offset;
    });
    for_each_lanes(channels.size(), [&](Index c, auto lanes) JAXACT_INLINE {
      float* to = points + place(t, c);
      transform<2, 4, cotangent_points>(
          [&](int i) JAXACT_INLINE { return load_first(pixels[i] + c, lanes); },
          [&](int i, Lanes v) JAXACT_INLINE { store(to + i * kTilePoint, v); });
    });
  }
}

// Returns whether all that it wrote is well short of overflow, even when the shares are added.
// A gradient with its outputs first passes through `buffer`.
bool write_taps(const Layer& layer, const float* sums, Range rows, Range columns, float* buffer,
                float* gradient) {
  constexpr float kHeadroom = 0x1p16f;
  const bool is_moved = layer.outputs_first;
  const Index tap_pitch = is_moved ? kChannels : layer.in * layer.out;
  const Index row_pitch = is_moved ? 9 * kChannels : layer.out;
  float* to = is_moved ? buffer : gradient + rows.start * layer.out + columns.start;
  Lanes zeros{};
  for (Index row = 0; row < rows.size(); ++row, sums += kChannels, to += row_pitch) {
    for_each_lanes(columns.size(), [&](Index c, auto lanes) JAXACT_INLINE {
      transform<4, 3, taps_of>(
          [&](int i) JAXACT_INLINE { return load<kLanes>(sums + i * kKernelPoint + c); },
          [&](int tap, Lanes v) JAXACT_INLINE {
            zeros += v * kHeadroom * 0.f;
            store_first(to + tap * tap_pitch + c, v, lanes);
          });
    });
  }
  if (is_moved) {
    to = gradient + (columns.start * layer.in + rows.start) * 9;
    transpose_matrix(buffer, 9 * rows.size(), columns.size(), kChannels, to, 9 * layer.in);
  }
  return !any_lane<kLanes>(zeros != zeros);
}

void plan_kernel_gradient(Attributes& attributes, Plan& plan) {
  // A share has enough blocks to repay transforming its sums back, and adding them up.
  constexpr Index kLeastBlocks = 4, kEnoughTasks = 128;

  // The differences mix inputs that a tap does not read into its sum. So if any sum is not finite,
  // the direct form runs after all. It declares the operands and the result.
  Attributes again = attributes;
  const KernelGradientBuffers buffers = plan_direct_kernel_gradient(again, plan);
  const std::vector<Plan::Stage> direct = std::exchange(plan.stages, {});
  const Index direct_workers = plan.most_workers;

  const Layer layer(attributes, false);
  require(!attributes.flag("bfloat16"), "Winograd's form takes float32");
  const Index slices = ceil_div(layer.in, kChannels), strips = ceil_div(layer.out, kChannels);
  const Index patches = product({slices, strips});
  const Index shares = std::max(std::min(layer.blocks / kLeastBlocks, kEnoughTasks / patches),
                                ceil_div(layer.blocks, kLongestRun));
  const Index items = product({patches, shares}), tasks = std::min(items, kMostTasks);
  const SharedSums totals(buffers.gradient, layer.weights(), shares, plan);
  const auto finite = plan.shared_scratch<char>(tasks);
  const auto inputs = plan.worker_scratch<float>(kPoints * kTilePoint);
  const auto cotangents = plan.worker_scratch<float>(kPoints * kTilePoint);
  const auto moved =
      plan.worker_scratch<float>(layer.dst.layout.channels_first ? 4 * kTilePoint : 0);
  const auto sums = plan.worker_scratch<float>(kPoints * kKernelPoint);

  // The last patches may be smaller, and then fill the gaps. Otherwise a share stays in the cache.
  const bool by_patch = plan.has_many_threads();
  auto run = [=](const Task& task) {
    const Range own = task.share(items);
    bool all_finite = true;
    for (Index item = own.start; item < own.stop; ++item) {
      const Index share = by_patch ? item % shares : item / patches;
      const Index patch = by_patch ? item / shares : item % patches;
      const Range rows = channel_part(layer.in, patch / strips);
      const Range columns = channel_part(layer.out, patch % strips);
      const Range blocks = split_range(layer.blocks, shares, share);
      for (Index block = blocks.start; block < blocks.stop; ++block) {
        const Range tiles = layer.block(block);
        layer.transform_inputs(task[buffers.x], tiles, rows, task[cotangents], task[inputs]);
        transform_cotangents(layer, task[buffers.dy], tiles, columns, task[moved],
                             task[cotangents]);
        const Range next = layer.block(std::min(block + 1, layer.blocks - 1));
        const PointProducts multiply{
            .a = task[inputs],
            .sources = {1},
            .terms = {.offset = 0, .step = kChannels, .first = 0, .count = tiles.size()},
            .packed = task[cotangents],
            .packed_point = kTilePoint,
            .packed_rows = kMostTiles,
            .sums = task[sums],
            .sums_point = kKernelPoint,
            .first_fetch = layer.src.fetch(task[buffers.x], layer.inputs_of(next), rows),
            .last_fetch = layer.dst.fetch(task[buffers.dy], layer.outputs_of(next), columns),
        };
        multiply(rows.size(), columns.size(), block > blocks.start);
      }
      all_finite &=
          write_taps(layer, task[sums], rows, columns, task[inputs], totals.of(task, share));
    }
    task[finite][task.index] = all_finite;
  };
  plan.add_stage(tasks, run, by_patch ? Order::kAsListed : Order::kInShares);
  totals.add_up(shares, plan);

  for (const Plan::Stage& stage : direct) {
    plan.add_stage(stage.tasks, [=](const Task& task) {
      if (std::count(task[finite], task[finite] + tasks, true) < tasks) stage.run(task);
    });
  }
  plan.most_workers = std::max(direct_workers, tasks);
}

const Kernel kWinogradKernelGrad("winograd_kernel_grad", plan_kernel_gradient);

}  // namespace
}  // namespace jaxact::linear::winograd
