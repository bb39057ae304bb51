// The loop of windowed operators whose vectors run along the image, for data that has few channels
// or is channels-first.
//
// A tile of the image is copied into buffers of scratch space, one for each channel and each phase
// of the stride, with its padding. There each tap is a constant offset, even from one row to the
// next, so the whole tile is one run of full vectors. What that computes between the rows is
// dropped.
#pragma once

#include "sums.h"
#include "windows.h"

namespace jaxact {

// The images that a kernel reads or writes. Entry (row, column) of the buffer for the phases (py,
// px) is the pixel (top + row * step_y + py, left + column * step_x + px).
struct Side {
  Index elements() const { return product({height, width, channels}); }
  Index buffers() const { return product({step_y, step_x, channels}); }

  Index height, width, channels, step_y, step_x, top, left;
};

// Some rows and columns of one image's buffers.
struct PlaneTile {
  bool lies_like(const PlaneTile& other) const { return top == other.top && left == other.left; }

  Index image, top, left, rows, columns;
};

// One tap's offset in the source's buffers.
struct Term {
  Index offset, tap;
};

// Deals a line's values out to `ways` buffers in turn, or collects them. It handles whole vectors.
template <bool Collect, int Ways = 4, class T>
void deal(T* __restrict line, Index ways, Index count, T* __restrict buffers, Index spacing) {
  if constexpr (Ways > 1) {
    if (ways != Ways) return deal<Collect, Ways - 1>(line, ways, count, buffers, spacing);
    count = round_up(count, kLanes);
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (Index i = 0; i < count; ++i) {
      for (int way = 0; way < Ways; ++way) {
        T &here = line[i * Ways + way], &there = buffers[way * spacing + i];
        (Collect ? here : there) = Collect ? there : here;
      }
    }
  } else if constexpr (Collect) {
    transpose_matrix(buffers, ways, count, spacing, line, ways);
  } else {
    transpose_matrix(line, count, ways, ways, buffers, spacing);
  }
}

class Planes {
  // The buffers of a tile fit in the L1 cache, unless that leaves them too short to fill the
  // vectors.
  static constexpr Index kLeastValues = 128;
  static constexpr int kVectors = 4;

  // One axis, in blocks of `stride` inputs. A window starts in the block of its own number.
  struct Line {
    Line(const Geometry& g, int axis)
        : inputs(g.inputs[axis]),
          outputs(g.outputs[axis]),
          window(g.window[axis]),
          stride(g.stride[axis]),
          dilation(g.dilation[axis]),
          low(g.low_padding[axis]),
          reach((window - 1) * dilation / stride),
          first_block(low / stride),
          blocks(ceil_div(inputs + low, stride) - first_block) {}

    Index inputs, outputs, window, stride, dilation, low;
    Index reach;                // How many further blocks a window reads.
    Index first_block, blocks;  // Those that hold the input.
  };

 public:
  Planes(const Geometry& g, bool transposed, Index src_channels, Index dst_channels, Plan& plan)
      : images(g.batch), h_(g, 1), w_(g, 2) {
    require(g.inputs[0] == 1 && g.outputs[0] == 1 && g.window[0] == 1, "planes have two axes");
    taps = product({h_.window, w_.window});
    if (transposed) {
      src = {h_.outputs,
             w_.outputs,
             src_channels,
             1,
             1,
             h_.first_block - h_.reach,
             w_.first_block - w_.reach};
      dst = {h_.inputs,
             w_.inputs,
             dst_channels,
             h_.stride,
             w_.stride,
             -(h_.low % h_.stride),
             -(w_.low % w_.stride)};
    } else {
      src = {h_.inputs, w_.inputs, src_channels, h_.stride, w_.stride, -h_.low, -w_.low};
      dst = {h_.outputs, w_.outputs, dst_channels, 1, 1, 0, 0};
    }
    rows_ = transposed ? h_.blocks : h_.outputs;
    columns_ = transposed ? w_.blocks : w_.outputs;
    size_tiles();
    list_terms(transposed);
    const Index ways = std::max(src.step_x * src.channels, dst.step_x * dst.channels);
    line_ = plan.worker_scratch<float>(product({ways, pitch_ + 2 * kMostLanes}));
  }

  Index src_elements() const { return product({images, src.elements()}); }
  Index dst_elements() const { return product({images, dst.elements()}); }
  Index tiles_per_image() const { return down_ * across_; }
  Index tiles() const { return product({images, tiles_per_image()}); }

  // `terms` is the number of products or comparisons for each tap of each pixel.
  Index tasks(Index terms) const {
    const Index folded = product({images, rows_, columns_, taps, terms}) / kMostLanes;
    return task_count(tiles(), folded + src_elements() + dst_elements());
  }

  PlaneTile tile(Index i) const {
    const Range rows = split_range(rows_, down_, i / across_ % down_);
    const Range columns = split_range(columns_, across_, i % across_);
    return {i / tiles_per_image(), rows.start, columns.start, rows.size(), columns.size()};
  }

  template <class T = float>
  WorkerScratch<T> buffers(const Side& side, Plan& plan) const {
    return plan.worker_scratch<T>(product({side.buffers(), buffer_size}));
  }

  // The entries of a buffer from a tile's first to its last.
  Index span(const PlaneTile& tile) const { return (tile.rows - 1) * pitch_ + tile.columns; }

  // Copies what a tile's windows read, with `fill` for the padding.
  template <class T, class U>
  void read(const Task& task, const PlaneTile& tile, const T* data, U fill, U* buffers) const {
    const PlaneTile reached = {0, tile.top, tile.left, tile.rows + h_.reach, pitch_};
    copy_in(task, src, reached, data + tile.image * src.elements(), fill, buffers, buffer_size);
  }

  // The same for one value per pixel of an image, which goes where the first channel's would.
  // Without `data`, every pixel has the value 1.
  void read_pixels(const Task& task, const PlaneTile& tile, const float* data,
                   float* buffers) const {
    Side side = src;
    side.channels = 1;
    const PlaneTile reached = {0, tile.top, tile.left, tile.rows + h_.reach, pitch_};
    copy_in(task, side, reached, data, 0.f, buffers, buffer_size * src.channels);
  }

  // Copies a tile's own outputs, with `channels` channels, and `fill` between the rows.
  template <class T>
  void read_outputs(const Task& task, const PlaneTile& tile, const T* image, Index channels,
                    float fill, float* buffers) const {
    Side side = dst;
    side.channels = channels;
    copy_in(task, side, tile, image, fill, buffers, buffer_size);
    for (Index c = 0; c < channels; ++c) {
      for (Index row = 0; row < tile.rows; ++row) {
        const Index gap = pitch_ - tile.columns + (row + 1 == tile.rows ? kMostLanes : 0);
        std::fill_n(buffers + c * buffer_size + row * pitch_ + tile.columns, gap, fill);
      }
    }
  }

  template <class T, class U>
  void write(const Task& task, const PlaneTile& tile, U* buffers, T* data) const {
    const Index ways = dst.step_x * dst.channels, length = dst.width * dst.channels;
    const Index start = dst.left * dst.channels + tile.left * ways;
    const Index skip = std::max<Index>(-start, 0);
    const Index count = std::min(tile.columns * ways, length - start) - skip;
    U* line = reinterpret_cast<U*>(task[line_]);
    data += tile.image * dst.elements();
    Index y = dst.top + tile.top * dst.step_y;
    for (Index row = 0; row < tile.rows; ++row) {
      for (Index phase = 0; phase < dst.step_y; ++phase, ++y) {
        if (y < 0 || y >= dst.height) continue;
        U* from = buffers + phase * ways * buffer_size + row * pitch_;
        if (ways > 1) deal<true>(line, ways, tile.columns, from, buffer_size);
        convert((ways > 1 ? line : from) + skip, count, data + y * length + start + skip);
      }
    }
  }

  // Computes one channel of a tile. Offsets count from that channel's first buffer, and `Op` has
  //   kIsSum: whether its state is a sum
  //   inputs: how many adjacent channels it reads
  //   State start()
  //   add(State&, input, offset, tap)
  //   finish(State, offset)
  // It is given a window's taps from the last to the first.
  template <class Op>
  __attribute__((noinline)) void fold(const PlaneTile& tile, const Op op) const {
    using State = decltype(op.start());
    const Index count = span(tile), spacing = buffer_size * dst.channels;
    for (size_t phase = 0; phase + 1 < starts_.size(); ++phase) {
      const Term *first = terms_.data() + starts_[phase],
                 *last = terms_.data() + starts_[phase + 1];
      const bool is_long = Op::kIsSum && (last - first) * op.inputs > kLongestRun;
      for (Index i = 0; i < count; i += kVectors * kLanes) {
        State states[kVectors];
        unroll<kVectors>([&](int v) JAXACT_INLINE { states[v] = op.start(); });
        auto add = [&](Index input, const Term* term) JAXACT_INLINE {
          const Index offset = term->offset + i, tap = term->tap;
          unroll<kVectors>(
              [&](int v) JAXACT_INLINE { op.add(states[v], input, offset + v * kLanes, tap); });
        };
        if (!is_long) {
          for (Index input = 0; input < op.inputs; ++input) {
            for (const Term* term = last; term != first;) add(input, --term);
          }
        } else if constexpr (Op::kIsSum) {
          State totals[kVectors];
          unroll<kVectors>([&](int v) JAXACT_INLINE { totals[v] = State(); });
          Index room = kLongestRun;
          for (Index input = 0; input < op.inputs; ++input) {
            for (const Term* term = last; term != first;) {
              add(input, --term);
              if (--room > 0) continue;
              room = kLongestRun;
              unroll<kVectors>(
                  [&](int v) JAXACT_INLINE { totals[v] += std::exchange(states[v], State()); });
            }
          }
          unroll<kVectors>([&](int v) JAXACT_INLINE { states[v] += totals[v]; });
        }
        unroll<kVectors>(
            [&](int v) JAXACT_INLINE { op.finish(states[v], phase * spacing + i + v * kLanes); });
      }
    }
  }

  // Of a plan that is not transposed, in the order of the taps.
  const std::vector<Term>& terms() const { return terms_; }

  const Index images;
  Index taps;
  Side src, dst;
  Index buffer_size;  // The distance between two buffers.

 private:
  void size_tiles() {
    const Index values = std::max(kL1Floats / (src.buffers() + dst.buffers()), kLeastValues);
    // A tile has several times the rows and columns that it shares with its neighbours.
    const Index least_rows = std::min(rows_, 1 + 3 * h_.reach);
    across_ = ceil_div(columns_, std::max({values / least_rows, 4 * w_.reach, kLeastValues / 2}));
    pitch_ = ceil_div(columns_, across_) + w_.reach;
    down_ = ceil_div(rows_, std::max(values / pitch_, least_rows));
    // Loops run past a tile's end by up to their step. An odd number of lines spreads the buffers
    // over the cache's sets.
    const Index used = product({ceil_div(rows_, down_) + h_.reach, pitch_});
    buffer_size = (ceil_div(used + kVectors * kMostLanes, kLineFloats) | 1) * kLineFloats;
  }

  void list_terms(bool transposed) {
    std::vector<std::vector<Term>> by_phase(dst.step_y * dst.step_x);
    for (Index tap = 0; tap < taps; ++tap) {
      const Index y = tap / w_.window * h_.dilation, x = tap % w_.window * w_.dilation;
      const Index phase = y % h_.stride * w_.stride + x % w_.stride;
      const Index shift = y / h_.stride * pitch_ + x / w_.stride;
      if (transposed) {
        by_phase[phase].push_back({h_.reach * pitch_ + w_.reach - shift, tap});
      } else {
        by_phase[0].push_back({phase * src.channels * buffer_size + shift, tap});
      }
    }
    for (const std::vector<Term>& terms : by_phase) {
      terms_.insert(terms_.end(), terms.begin(), terms.end());
      starts_.push_back(terms_.size());
    }
  }

  // Fills whole vectors, so rows are written in order.
  template <class U>
  JAXACT_INLINE static void fill_vectors(U* to, Index count, U value) {
    for (Index i = 0; i < count; i += kLanes) store(opaque(to + i), splat<kLanes>(value));
  }

  template <class T, class U>
  void copy_in(const Task& task, const Side& side, const PlaneTile& tile, const T* image, U fill,
               U* buffers, Index spacing) const {
    const Index ways = side.step_x * side.channels, length = side.width * side.channels;
    const Index start = side.left * side.channels + tile.left * ways, size = tile.columns * ways;
    const Index before = std::clamp<Index>(-start, 0, size);
    const Index inside = std::clamp<Index>(length - start - before, 0, size - before);
    U* line = reinterpret_cast<U*>(task[line_]);
    Index y = side.top + tile.top * side.step_y;
    for (Index row = 0; row < tile.rows; ++row) {
      for (Index phase = 0; phase < side.step_y; ++phase, ++y) {
        U* first_buffer = buffers + phase * ways * spacing + row * pitch_;
        U* to = ways > 1 ? line : first_buffer;
        if (y < 0 || y >= side.height || inside == 0) {
          fill_vectors(to, size, fill);
        } else {
          fill_vectors(to, before, fill);
          if (image) {
            convert(image + y * length + start + before, inside, to + before);
          } else {
            fill_vectors(to + before, inside, U{1});
          }
          fill_vectors(to + before + inside, size - before - inside, fill);
        }
        if (ways > 1) deal<false>(line, ways, tile.columns, first_buffer, spacing);
      }
    }
  }

  Line h_, w_;
  Index rows_, columns_;  // Of an image's buffers, without what the windows reach beyond them.
  Index down_, across_;   // The numbers of tiles.
  Index pitch_;           // The distance between two rows of a buffer.
  std::vector<Term> terms_;
  std::vector<Index> starts_{0};  // Where each phase of the target has its terms.
  WorkerScratch<float> line_;
};

// Tells whether what depends only on a tile's place in its image has to be read again.
class LastPlace {
 public:
  bool moves_to(const PlaneTile& tile) { return !tile.lies_like(std::exchange(last_, tile)); }

 private:
  PlaneTile last_{.top = -1};
};

}  // namespace jaxact
