// A convolution as a matrix product: its sizes, and its output pixels in blocks of rows.
#pragma once

#include "_native/src/windows.h"
#include "layouts.h"
#include "panels.h"

namespace jaxact::linear {

struct Layer {
  // With `paired`, a channel that is read is a word that holds two bfloat16 ones.
  Layer(Attributes& attributes, bool transposed, bool paired)
      : windows(Geometry(attributes), transposed),
        groups(attributes.integer("groups")),
        in(words(attributes.integer("read_per_group"), paired)),
        out(attributes.integer("written_per_group")),
        src_channels(product({groups, in})),
        dst_channels(product({groups, out})),
        depth(product({windows.taps, in})),
        weights(product({depth, dst_channels})),
        panels(make_panels(groups, out)),
        transposed(transposed),
        paired(paired),
        outputs_first(attributes.flag("outputs_first")),
        src(attributes.flag("reads_channels_first"), src_channels,
            windows.src_pixels / windows.batch),
        dst(attributes.flag("writes_channels_first"), dst_channels,
            windows.dst_pixels / windows.batch) {
    require(!paired || !(outputs_first || src.channels_first), "pairs must be channels-last");
  }

  Index src_elements() const { return product({windows.src_pixels, src_channels}); }
  Index dst_elements() const { return product({windows.dst_pixels, dst_channels}); }

  // In units of a memory-bound kernel's work on one value.
  Index work() const {
    constexpr Index kProductsPerValue = 16;
    return product({windows.dst_pixels, ceil_div(weights, kProductsPerValue)});
  }

  Windows windows;
  Index groups, in, out;  // The channels are per group, as read and as written.
  Index src_channels, dst_channels;
  Index depth;  // The number of terms in one output.
  Index weights;
  std::vector<Panel> panels;
  bool transposed, paired;
  bool outputs_first;  // Whether the kernel is [output][input][tap], and not [tap][input][output].
  Layout src, dst;

 private:
  static Index words(Index channels, bool paired) {
    require(!paired || channels % 2 == 0, "an odd number of channels cannot be paired");
    return paired ? channels / 2 : channels;
  }
};

// An operand of `words` words, each a float32 or two bfloat16.
inline Operand<float> word_operand(Index words, bool bfloat16, Plan& plan) {
  return bfloat16 ? Operand<float>{plan.operand<Bf16>(product({2, words})).index}
                  : plan.operand<float>(words);
}

// Whole tiles that fill whole cache lines of a channels-first image.
inline constexpr Index kPlanePixels = std::lcm(kRows, kLineFloats);

// Output pixels that meet the same taps, from any images of the batch.
struct Block {
  // Whole tiles, and few enough that the two tables stay in the L1 cache beside a panel.
  static constexpr Index kMostPixels = 48 * kRows;

  explicit Block(List<Tap> taps) : taps(taps) {}

  // Aims at the pixels that follow, which the next block has unless a box ends here. They are to be
  // fetched in `tiles` steps.
  Prefetcher successor(const Layer& layer, const float* src, const float* dst, Index tiles) const {
    Prefetcher ahead;
    if (pixels < 2 * kRows || taps.empty()) return ahead;
    if (layer.src.channels_first || layer.dst.channels_first) return ahead;
    const Index src_span = sources[pixels - 1] - sources[0];
    const Index dst_span = targets[pixels - 1] - targets[0];
    // Pixels that lie far apart are on the border, and too few to matter.
    if (dst_span > 2 * pixels * layer.dst_channels) return ahead;
    ahead.src.seek(src + sources[pixels - 1] + (taps.back().pixel + 1) * layer.src_channels);
    ahead.dst.seek(dst + targets[pixels - 1]);
    ahead.src_share = ceil_div(src_span, tiles);
    ahead.dst_share = ceil_div(dst_span, tiles);
    return ahead;
  }

  // The same for channels-first inputs, as far as they are in one image.
  Stream next_planes(const Layer& layer, const float* src) const {
    const Layout& planes = layer.src;
    const Windows& g = layer.windows;
    const Index last = sources[pixels - 1] + (taps.empty() ? 0 : taps.back().pixel);
    const Index count = std::min(pixels * g.w.src_step * g.h.src_step, planes.image_pixels);
    const Index within = last % planes.image_step + 1, left = planes.image_pixels - within;
    if (2 * left < count)
      return planes.stream(src + last + 1 - within + planes.image_step, count, layer.in);
    return planes.stream(src + last + 1, std::min(count, left), layer.in);
  }

  Index pixels;
  Index sources[kMostPixels], targets[kMostPixels];  // In elements.
  List<Tap> taps;
};

// All of a convolution's outputs as numbered blocks: each box is split into one or more.
class Blocks {
 public:
  // `most_pixels` is a multiple of kRows. The layer must outlive this.
  Blocks(const Layer& layer, Index most_pixels)
      : layer_(layer),
        unit_(layer.dst.channels_first && most_pixels % kPlanePixels == 0 ? kPlanePixels : kRows) {
    auto runs_along = [](const Axis& axis) {
      std::vector<Run> runs;
      axis.list_runs({0, axis.dst_size}, runs);
      return runs;
    };
    const Windows& windows = layer.windows;
    const auto zs = runs_along(windows.d), ys = runs_along(windows.h), xs = runs_along(windows.w);
    for (const Run& z : zs) {
      for (const Run& y : ys) {
        for (const Run& x : xs) {
          boxes_.push_back({z, y, x});
          starts_.push_back(starts_.back() + ceil_div(pixels_in(boxes_.back()), most_pixels));
        }
      }
    }
  }

  // Share `i`, when consecutive blocks are shared out by their pixels.
  Range share(Index shares, Index i) const {
    const Range pixels = split_range(layer_.windows.dst_pixels, shares, i);
    return {block_at(pixels.start), block_at(pixels.stop)};
  }

  void get(Index i, Block& block) const {
    const Windows& g = layer_.windows;
    const Index b = std::upper_bound(starts_.begin(), starts_.end(), i) - starts_.begin() - 1;
    const Box& box = boxes_[b];
    g.list_taps(box, block.taps);
    // A box is split evenly, in whole tiles.
    const Index total = pixels_in(box), parts = starts_[b + 1] - starts_[b];
    const Range units = split_range(ceil_div(total, unit_), parts, i - starts_[b]);
    const Index first = std::min(total, units.start * unit_);
    block.pixels = std::min(total, units.stop * unit_) - first;

    Position at(box, first);
    const Layout &from = layer_.src, &to = layer_.dst;
    const Index src_step = g.w.src_step, dst_step = g.w.dst_step;
    for (Index p = 0; p < block.pixels; at.next_row(box)) {
      Index src = g.src_pixel(0, box.z.src + at.z * g.d.src_step, box.y.src + at.y * g.h.src_step,
                              box.x.src + at.x * src_step);
      Index dst = g.dst_pixel(0, box.z.dst + at.z * g.d.dst_step, box.y.dst + at.y * g.h.dst_step,
                              box.x.dst + at.x * dst_step);
      const Index src_image = at.n * from.image_step, dst_image = at.n * to.image_step;
      const Index src_pitch = block.taps.empty() ? 0 : from.pixel_step, dst_pitch = to.pixel_step;
      const Index stop = std::min(block.pixels, p + box.x.count - at.x);
      for (; p < stop; ++p, src += src_step, dst += dst_step) {
        block.sources[p] = src_image + src * src_pitch;
        block.targets[p] = dst_image + dst * dst_pitch;
      }
    }
  }

 private:
  // A pixel of a box in image `n`. Counting spares the divisions.
  struct Position {
    Position(const Box& box, Index pixel)
        : n(pixel / box.x.count / box.y.count / box.z.count),
          z(pixel / box.x.count / box.y.count % box.z.count),
          y(pixel / box.x.count % box.y.count),
          x(pixel % box.x.count) {}

    void next_row(const Box& box) {
      x = 0;
      if (++y < box.y.count) return;
      y = 0;
      if (++z < box.z.count) return;
      z = 0;
      ++n;
    }

    Index n, z, y, x;
  };

  Index pixels_in(const Box& box) const {
    return layer_.windows.batch * box.z.count * box.y.count * box.x.count;
  }

  // The block that holds a pixel, if pixels are counted box by box.
  Index block_at(Index pixel) const {
    for (size_t b = 0; b < boxes_.size(); ++b) {
      const Index pixels = pixels_in(boxes_[b]), blocks = starts_[b + 1] - starts_[b];
      if (pixel < pixels) return starts_[b] + std::min(blocks, pixel / (pixels / blocks));
      pixel -= pixels;
    }
    return starts_.back();
  }

  const Layer& layer_;
  const Index unit_;
  std::vector<Box> boxes_;
  std::vector<Index> starts_{0};  // Each box's first block.
};

}  // namespace jaxact::linear
