// Which inputs each output reads, for a windowed operator or for its transpose.
//
// Outputs are grouped into runs that meet the same taps. Kernels loop over just those taps, so they
// never read padding and never multiply by the zeros that a strided transpose would insert.
#pragma once

#include <numeric>

#include "plan.h"

namespace jaxact {

// Python's `Geometry`, with three spatial axes and the size of the batch.
struct Geometry {
  static constexpr Index kRank = 3;
  // Keeps every product of a window, a stride and a dilation far inside int64.
  static constexpr Index kLongestStep = Index{1} << 24;

  explicit Geometry(Attributes& attributes)
      : batch(attributes.integer("batch")),
        inputs(attributes.integers("inputs", kRank)),
        outputs(attributes.integers("outputs", kRank)),
        window(attributes.integers("window", kRank, 1, kLongestStep)),
        stride(attributes.integers("stride", kRank, 1, kLongestStep)),
        dilation(attributes.integers("dilation", kRank, 1, kLongestStep)),
        low_padding(attributes.integers("low_padding", kRank, 0)) {}

  Index batch;
  const Index *inputs, *outputs, *window, *stride, *dilation, *low_padding;
};

// `count` outputs along one axis. The j-th is at `dst + j * dst_step`, and its t-th tap, number
// `tap + t * tap_step` of the window, reads `src + j * src_step + t * tap_spacing`.
struct Run {
  Index dst, src, count, tap, taps;
};

class Axis {
 public:
  JAXACT_ONE_COPY Axis(const Geometry& geometry, int axis, bool transposed)
      : src_size(geometry.inputs[axis]),
        dst_size(geometry.outputs[axis]),
        window(geometry.window[axis]) {
    const Index stride = geometry.stride[axis], dilation = geometry.dilation[axis];
    const Index low = geometry.low_padding[axis];
    constexpr Index kLongestSpan = Index{1} << 60;  // Leaves room to add padding and a window.
    require(product({dst_size, stride}) < kLongestSpan, "the windows span too much");
    if (!transposed) {
      src_step = stride;
      tap_spacing = dilation;
      phases_ = {{.src = -low, .tap = 0, .taps = window}};
      return;
    }
    // Positions that are equal modulo the stride meet the same taps, the last tap first.
    std::swap(src_size, dst_size);
    const Index common = std::gcd(stride, dilation);
    dst_step = stride;
    tap_step = -stride / common;
    tap_spacing = dilation / common;
    phases_.resize(stride);
    for (Index tap = 0; tap < window; ++tap) {
      const Index residue = ((tap * dilation - low) % stride + stride) % stride;
      Phase& phase = phases_[residue];
      phase.src = (residue + low - tap * dilation) / stride;
      phase.tap = tap;
      ++phase.taps;
    }
  }

  // The longest run that starts at `dst` and ends before `stop`.
  Run run_at(Index dst, Index stop) const {
    const Phase& phase = phases_[dst % dst_step];
    const Index src = phase.src + dst / dst_step * src_step;
    Index count = ceil_div(stop - dst, dst_step);
    // The number of taps that read below `edge`. The run ends where that number changes.
    auto taps_below = [&](Index edge) {
      const Index taps = std::clamp<Index>(ceil_div(edge - src, tap_spacing), 0, phase.taps);
      if (taps > 0) {
        count = std::min(count, ceil_div(edge - src - (taps - 1) * tap_spacing, src_step));
      }
      return taps;
    };
    const Index first = taps_below(0), last = taps_below(src_size);
    return {
        .dst = dst,
        .src = src + first * tap_spacing,
        .count = count,
        .tap = phase.tap + first * tap_step,
        .taps = last - first,
    };
  }

  Index last_read(const Run& run) const {
    return std::clamp<Index>(run.src + (run.taps - 1) * tap_spacing, 0, src_size - 1);
  }

  // Appends the runs that cover `outputs` to a vector or a List.
  template <class Runs>
  void list_runs(Range outputs, Runs& runs) const {
    const Index phases = std::min(dst_step, outputs.size());
    for (Index first = outputs.start; first < outputs.start + phases; ++first) {
      for (Index dst = first; dst < outputs.stop; dst += runs.back().count * dst_step) {
        runs.push_back(run_at(dst, outputs.stop));
      }
    }
  }

  // Each phase starts a run, and each tap may start one as it enters and as it leaves the input.
  Index most_runs() const { return dst_step + 2 * window; }

  Index src_size, dst_size, window;
  Index src_step = 1, dst_step = 1, tap_step = 1, tap_spacing = 1;

 private:
  struct Phase {
    Index src = 0, tap = 0, taps = 0;
  };
  std::vector<Phase> phases_;
};

// A box of outputs that meet the same taps: one run per axis.
struct Box {
  Run z, y, x;
};

struct Tap {
  Index pixel;   // What it reads, relative to what the box's first tap reads.
  Index number;  // Its row-major place in the window.
};

// A batch of images with three spatial axes. Positions count pixels, whatever the channels.
struct Windows {
  Windows(const Geometry& geometry, bool transposed)
      : batch(geometry.batch),
        d(geometry, 0, transposed),
        h(geometry, 1, transposed),
        w(geometry, 2, transposed),
        src_pixels(product({batch, d.src_size, h.src_size, w.src_size})),
        dst_pixels(product({batch, d.dst_size, h.dst_size, w.dst_size})),
        taps(product({d.window, h.window, w.window})) {}

  Index src_pixel(Index n, Index z, Index y, Index x) const {
    return ((n * d.src_size + z) * h.src_size + y) * w.src_size + x;
  }
  Index dst_pixel(Index n, Index z, Index y, Index x) const {
    return ((n * d.dst_size + z) * h.dst_size + y) * w.dst_size + x;
  }

  void list_taps(const Box& box, List<Tap>& list) const {
    list.resize(box.z.taps * box.y.taps * box.x.taps);
    Tap* tap = list.begin();
    for (Index z = 0; z < box.z.taps; ++z) {
      for (Index y = 0; y < box.y.taps; ++y) {
        const Index pixel = src_pixel(0, z * d.tap_spacing, y * h.tap_spacing, 0);
        const Index row = (box.z.tap + z * d.tap_step) * h.window + box.y.tap + y * h.tap_step;
        for (Index x = 0; x < box.x.taps; ++x) {
          *tap++ = {pixel + x * w.tap_spacing, row * w.window + box.x.tap + x * w.tap_step};
        }
      }
    }
  }

  Index batch;
  Axis d, h, w;
  Index src_pixels, dst_pixels, taps;
};

}  // namespace jaxact
