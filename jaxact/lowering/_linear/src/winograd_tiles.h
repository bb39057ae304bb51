// Where the tiles of Winograd's form lie in the images, and how they are grouped in blocks.
#pragma once

#include "layouts.h"
#include "winograd.h"

namespace jaxact::linear::winograd {

// The output pixels from (y, x) on, in image n.
struct Corner {
  Index n, y, x;
};

// A rectangle of pixels in channels-last order. Its rows count on through the batch.
struct Frame {
  JAXACT_INLINE Index operator()(Index row, Index x) const {
    return ((row - rows.start) * columns.size() + x - columns.start) * pitch;
  }

  Range rows, columns;
  Index pitch;
};

// A batch of images that a layer reads or writes.
struct Images {
  Images(Index batch, const Index* sizes, Index channels, bool channels_first)
      : height(sizes[1]),
        width(sizes[2]),
        layout(channels_first, channels, product({height, width})),
        elements(product({batch, layout.image_step})),
        whole{{0, batch * height}, {0, width}, channels} {}

  // The frame in which `read` and `to_write` hold those pixels.
  Frame held(const Frame& frame) const { return layout.channels_first ? frame : whole; }

  // Where some channels of a frame can be read. Channels-first ones are first copied to `buffer`.
  const float* read(const float* data, const Frame& frame, Range channels, float* buffer) const {
    if (!layout.channels_first) return data + channels.start;
    for_each_run(frame, channels, [&](Index offset, Index count, Index place) {
      layout.to_rows(data + offset, count, channels.size(), buffer + place, frame.pitch);
    });
    return buffer;
  }

  // Where they are to be written, before `write_back`.
  float* to_write(float* data, Range channels, float* buffer) const {
    return layout.channels_first ? buffer : data + channels.start;
  }

  void write_back(const float* buffer, const Frame& frame, Range channels, float* data) const {
    if (!layout.channels_first) return;
    for_each_run(frame, channels, [&](Index offset, Index count, Index place) {
      layout.from_rows(buffer + place, frame.pitch, count, channels.size(), data + offset);
    });
  }

  // The hardware follows neither so many planes, nor a strip of each pixel. Of channels-first
  // data, this has the frame's first image.
  Fetch fetch(const float* data, const Frame& frame, Range channels) const {
    constexpr Index kParts = kPoints - 9;  // The other points fetch a kernel's taps.
    const Index length = frame.columns.size(), plane = layout.channel_step;
    data += layout.offset(frame.rows.start * width + frame.columns.start) + channels.start * plane;
    if (!layout.channels_first) {
      const Index rows = frame.rows.size(), pitch = layout.pixel_step;
      if (length < width) return {data, rows, width * pitch, length, channels.size(), pitch};
      const Index pixels = ceil_div(rows * width, kParts);
      return {data, kParts, pixels * pitch, pixels, channels.size(), pitch};
    }
    const Index rows = std::min(frame.rows.size(), height - frame.rows.start % height);
    if (length < width) return {data, rows, width, channels.size(), length, plane};
    const Index planes = ceil_div(channels.size(), kParts);
    return {data, kParts, planes * plane, planes, rows * width, plane};
  }

  Index height, width;
  Layout layout;
  Index elements;
  Frame whole;

 private:
  // Calls `f(offset in the data, count, place in the frame)` for its runs of adjacent pixels.
  template <class F>
  void for_each_run(const Frame& frame, Range channels, F f) const {
    const auto [rows, columns, pitch] = frame;
    for (Index row = rows.start, stop; row < rows.stop; row = stop) {
      stop = columns.size() < width ? row + 1 : std::min(rows.stop, round_up(row + 1, height));
      f(layout.offset(row * width + columns.start) + channels.start * layout.channel_step,
        (stop - row) * columns.size(), frame(row, columns.start));
    }
  }
};

// A 3×3 convolution with stride 1. The transpose of one is another, with its kernel flipped.
struct Layer {
  Layer(Attributes& attributes, bool transposed)
      : Layer(attributes, Geometry(attributes), transposed) {}

  Index weights() const { return product({9, in, out}); }

  Corner corner(Index tile) const {
    return {tile / (down * across), tile / across % down * 2, tile % across * 2};
  }
  void advance(Corner& at) const {
    if ((at.x += 2) < dst.width) return;
    at.x = 0;
    if ((at.y += 2) < dst.height) return;
    at = {at.n + 1, 0, 0};
  }

  // Where in a frame tap (dy, dx) of an output reads, or -1 in the padding.
  JAXACT_INLINE Index source(const Frame& frame, Corner at, Index dy, Index dx) const {
    const Index y = at.y + dy - top, x = at.x + dx - left;
    if (y < 0 || y >= src.height || x < 0 || x >= src.width) return -1;
    return frame(at.n * src.height + y, x);
  }
  // Where in a frame a tile's output `i` is, or -1 past the image's edge.
  JAXACT_INLINE Index target(const Frame& frame, Corner at, int i) const {
    const Index y = at.y + i / 2, x = at.x + i % 2;
    return y < dst.height && x < dst.width ? frame(at.n * dst.height + y, x) : -1;
  }

  // Block `i` of the tiles. They are split evenly: in whole register tiles or, for channels-first
  // data, in rectangles.
  Range block(Index i) const {
    if (is_planar_ && across > kMostTiles) {
      const Index pieces = ceil_div(across, kMostTiles), first = i / pieces * across;
      const Range own = split_range(across, pieces, i % pieces);
      return {first + own.start, first + own.stop};
    }
    const Index unit = is_planar_ ? across : kRows;
    const Range own = split_range(ceil_div(tiles, unit), blocks, i);
    return {own.start * unit, std::min(own.stop * unit, tiles)};
  }

  // The smallest frames that hold a block's inputs and outputs.
  Frame inputs_of(Range block) const { return frame_of(src, block, top, left, 4); }
  Frame outputs_of(Range block) const { return frame_of(dst, block, 0, 0, 2); }

  // Writes the points of a block's inputs as [point][tile][channel]. `buffer` has the same size.
  template <Line<4> along(Line<4>) = input_points>
  void transform_inputs(const float* x, Range block, Range channels, float* buffer,
                        float* points) const {
    const Frame frame = src.held(inputs_of(block));
    x = src.read(x, frame, channels, buffer);
    Corner at = corner(block.start);
    for (Index t = 0; t < block.size(); ++t, advance(at), points += kChannels) {
      const float* pixels[kPoints];
      unroll<kPoints>([&](int i) JAXACT_INLINE {
        const Index offset = source(frame, at, i / 4, i % 4);
        pixels[i] = offset < 0 ? kZeros : x + offset;
      });
      for_each_lanes(channels.size(), [&](Index c, auto lanes) JAXACT_INLINE {
        transform<4, 4, along>(
            [&](int i) JAXACT_INLINE { return load_first(pixels[i] + c, lanes); },
            [&](int i, Lanes v) JAXACT_INLINE { store(points + i * kTilePoint + c, v); });
      });
    }
  }

  Index in, out;       // As read and as written.
  bool outputs_first;  // Whether the kernel is [output][input][tap], and not [tap][input][output].
  Images src, dst;
  Index top, left;
  Index down, across, tiles, blocks;

 private:
  Layer(Attributes& attributes, const Geometry& g, bool transposed)
      : in(attributes.integer("read_per_group")),
        out(attributes.integer("written_per_group")),
        outputs_first(attributes.flag("outputs_first")),
        src(g.batch, transposed ? g.outputs : g.inputs, in,
            attributes.flag("reads_channels_first")),
        dst(g.batch, transposed ? g.inputs : g.outputs, out,
            attributes.flag("writes_channels_first")),
        top(transposed ? 2 - g.low_padding[1] : g.low_padding[1]),
        left(transposed ? 2 - g.low_padding[2] : g.low_padding[2]),
        down(ceil_div(dst.height, 2)),
        across(ceil_div(dst.width, 2)),
        tiles(product({g.batch, down, across})),
        is_planar_(src.layout.channels_first || dst.layout.channels_first) {
    require(attributes.integer("groups") == 1, "Winograd's form takes no groups");
    bool fits = g.inputs[0] == 1 && g.outputs[0] == 1 && g.window[0] == 1;
    for (int axis : {1, 2}) {
      fits &= g.window[axis] == 3 && g.stride[axis] == 1 && g.dilation[axis] == 1;
    }
    require(fits, "Winograd's form needs a 3x3 window with stride 1");
    // A frame would otherwise hold rows that no tile reads.
    require(!src.layout.channels_first || (top >= 0 && src.height + top <= dst.height + 2),
            "channels-first data has rows that are not read");
    if (!is_planar_) {
      blocks = tiles <= kMostTiles ? 1 : ceil_div(tiles, kTiles);
    } else if (across > kMostTiles) {
      blocks = tiles / across * ceil_div(across, kMostTiles);
    } else {
      blocks = ceil_div(tiles / across, kMostTiles / across);
    }
  }

  // Each tile spans so many pixels, from so far above and to the left of its corner.
  Frame frame_of(const Images& images, Range block, Index above, Index before, Index span) const {
    const Corner first = corner(block.start), last = corner(block.stop - 1);
    auto row = [&](Corner at, Index dy) {
      return at.n * images.height + std::clamp<Index>(at.y - above + dy, 0, images.height);
    };
    auto column = [&](Corner at, Index dx) {
      return std::clamp<Index>(at.x - before + dx, 0, images.width);
    };
    const bool is_one_row = first.n == last.n && first.y == last.y;
    const Range columns = is_one_row ? Range{column(first, 0), column(last, span)}
                                     : Range{column({}, 0), column({0, 0, 2 * across - 2}, span)};
    return {{row(first, 0), row(last, span)}, columns, kChannels};
  }

  bool is_planar_;
};

// Part `i` of `count` channels.
inline Range channel_part(Index count, Index i) {
  return {i * kChannels, std::min(count, (i + 1) * kChannels)};
}

}  // namespace jaxact::linear::winograd
