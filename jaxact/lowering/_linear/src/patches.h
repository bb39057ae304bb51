// Cuts a windowed operator's outputs into rectangles whose inputs fit in a buffer of a given size.
#pragma once

#include "_native/src/windows.h"

namespace jaxact::linear {

// Some outputs along one axis, and the inputs that their windows span.
struct Span {
  Range outputs;
  Range padded;  // It may reach beyond the image at either end.
  Range inputs;  // The part of that within the image. It may be empty.
};

struct ImagePatch {
  Index image;
  Span y, x;
};

class ImagePatches {
 public:
  struct Side {
    Side(const Geometry& g, int axis)
        : inputs(g.inputs[axis]),
          outputs(g.outputs[axis]),
          window(g.window[axis]),
          stride(g.stride[axis]),
          dilation(g.dilation[axis]),
          low(g.low_padding[axis]) {}

    Index extent(Index count) const {
      return product({count - 1, stride}) + (window - 1) * dilation + 1;
    }
    Index longest() const { return ceil_div(outputs, parts); }

    Span part(Index i) const {
      const Range own = split_range(outputs, parts, i);
      const Index first = own.start * stride - low, last = first + extent(own.size());
      return {own,
              {first, last},
              {std::clamp<Index>(first, 0, inputs), std::clamp<Index>(last, 0, inputs)}};
    }

    Index inputs, outputs, window, stride, dilation, low;
    Index parts = 1;
  };

  // A patch has at most `room` inputs, with its padding.
  ImagePatches(const Geometry& g, Index room) : batch(g.batch), y(g, 1), x(g, 2) {
    require(g.inputs[0] == 1 && g.outputs[0] == 1 && g.window[0] == 1 && g.low_padding[0] == 0,
            "there are too many spatial axes");
    require(product({y.extent(1), x.extent(1)}) <= room, "the window is too large");
    y.parts = std::min(y.outputs, ceil_div(y.extent(y.outputs), room));
    x.parts = std::min(x.outputs, ceil_div(x.extent(x.outputs), room));
    while (most_inputs() > room) cut();
  }

  // Makes more patches, until they share out evenly. Returns false, and changes nothing, if they
  // would then have fewer than `least` outputs.
  bool cut_for(Index threads, Index least) {
    constexpr Index kPlenty = 8;  // With so many for each thread, one more matters little.
    ImagePatches finer = *this;
    while (finer.count() % threads != 0 && finer.count() < kPlenty * threads) {
      finer.cut();
      if (finer.most_outputs() < least) return false;
    }
    *this = finer;
    return true;
  }

  Index count() const { return product({batch, y.parts, x.parts}); }
  Index most_inputs() const { return product({y.extent(y.longest()), x.extent(x.longest())}); }
  Index most_outputs() const { return y.longest() * x.longest(); }

  ImagePatch operator[](Index i) const {
    return {i / x.parts / y.parts, y.part(i / x.parts % y.parts), x.part(i % x.parts)};
  }

  Index batch;
  Side y, x;

 private:
  // Neighbours share their edges, which favours squares. Memory favours long rows.
  void cut() { ++(y.longest() > 1 && 2 * y.longest() >= x.longest() ? y : x).parts; }
};

// The distances between two pixels of x, of a patch's buffer and of y.
struct Pitches {
  Index x, buffer, y;
};

// Where a patch's pixels are, in elements. Its inputs are to lie in a buffer, with their padding.
struct Places {
  // Sets all that no input will be written to.
  void clear_padding(float* buffer) const {
    Index next = 0;
    for (const Index place : in_buffer) {
      if (place > next) std::fill(buffer + next, buffer + place, 0.f);
      next = place + pitch;
    }
    std::fill(buffer + next, buffer + size, 0.f);
  }

  List<Index> in_x, in_buffer;  // Of the inputs.
  List<Index> windows, in_y;    // Of the outputs.
  List<Index> taps;             // Of a window's inputs, from its first.
  Index pitch, size;            // Of the buffer.
};

class PlacesPlan {
 public:
  PlacesPlan(const ImagePatches& patches, Plan& plan)
      : in_x_(plan.worker_scratch<Index>(patches.most_inputs())),
        in_buffer_(plan.worker_scratch<Index>(patches.most_inputs())),
        windows_(plan.worker_scratch<Index>(patches.most_outputs())),
        in_y_(plan.worker_scratch<Index>(patches.most_outputs())),
        taps_(plan.worker_scratch<Index>(patches.y.window * patches.x.window)) {}

  Places locate(const Task& task, const ImagePatches& patches, const ImagePatch& patch,
                Pitches pitches) const {
    const ImagePatches::Side &down = patches.y, &across = patches.x;
    const Span &ys = patch.y, &xs = patch.x;
    const Index step = pitches.buffer, row = xs.padded.size() * step;
    // Lists a rectangle of so many rows and columns, from `first` on.
    auto grid = [&](WorkerScratch<Index> scratch, Index rows, Index columns, Index first,
                    Index row_step, Index column_step) {
      List<Index> list = task.empty_list(scratch);
      list.resize(rows * columns);
      Index* to = list.begin();
      for (Index i = 0; i < rows; ++i, first += row_step, to += columns) {
        for (Index j = 0; j < columns; ++j) to[j] = first + j * column_step;
      }
      return list;
    };
    const Index x = (patch.image * down.inputs + ys.inputs.start) * across.inputs + xs.inputs.start;
    const Index y =
        (patch.image * down.outputs + ys.outputs.start) * across.outputs + xs.outputs.start;
    const Index corner =
        (ys.inputs.start - ys.padded.start) * row + (xs.inputs.start - xs.padded.start) * step;
    const Index height = ys.inputs.size(), width = xs.inputs.size();
    const Index rows = ys.outputs.size(), columns = xs.outputs.size();
    return {
        .in_x = grid(in_x_, height, width, x * pitches.x, across.inputs * pitches.x, pitches.x),
        .in_buffer = grid(in_buffer_, height, width, corner, row, step),
        .windows = grid(windows_, rows, columns, 0, down.stride * row, across.stride * step),
        .in_y = grid(in_y_, rows, columns, y * pitches.y, across.outputs * pitches.y, pitches.y),
        .taps =
            grid(taps_, down.window, across.window, 0, down.dilation * row, across.dilation * step),
        .pitch = step,
        .size = ys.padded.size() * row,
    };
  }

 private:
  WorkerScratch<Index> in_x_, in_buffer_, windows_, in_y_, taps_;
};

}  // namespace jaxact::linear
