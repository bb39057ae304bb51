// Local response normalisation along the last axis, and its gradient.

#include <cmath>

#include "_native/src/sums.h"

namespace jaxact::lrn {
namespace {

struct Response {
  explicit Response(Attributes& attributes)
      : channels(attributes.integer("channels")),
        before(attributes.integer("before", 0, channels)),
        after(attributes.integer("after", 0, channels)),
        alpha(attributes.real("alpha")),
        k(attributes.real("k")),
        quarters(attributes.integer("beta_in_quarters", 2, 4)) {}

  // Rows are copied one after another with this many zeros around each, so that windows need no
  // bounds and every loop below is a plain one that the compiler vectorises.
  Index gap() const { return std::max(before, after); }

  Index channels, before, after;  // A window spans so many channels on each side of its center.
  double alpha, k;                // The base is k + alpha * sum(x**2).
  int quarters;
};

// What is computed at a time: several short rows, or a segment of a long one.
struct RowBlock {
  const float* x;  // These three point at the first row's first channel.
  const float* dy;
  float* out;
  Index rows;
  Range written, read;  // Of the channels.
};

constexpr Index kArrays = 5;

template <class T>
void window_sums(const T* from, Index count, Index before, Index after, T* __restrict to) {
  std::copy_n(from - before, count, to);
  for (Index tap = 1 - before; tap <= after; ++tap) {
    for (Index i = 0; i < count; ++i) to[i] += from[i + tap];
  }
}

// Computes a block in the precision T: the value, or with `dy` the gradient.
template <class T>
void respond(const Response& r, const RowBlock& block, T* memory) {
  const Index gap = r.gap(), width = block.read.size(), pitch = width + gap;
  const Index count = block.rows * pitch, size = count + 2 * gap;
  std::fill_n(memory, kArrays * size, 0);
  T* __restrict values = memory + gap;
  T* __restrict terms = values + size;
  T* __restrict sums = terms + size;
  T* __restrict powers = sums + size;
  T* __restrict cotangents = powers + size;
  for (Index row = 0; row < block.rows; ++row) {
    const Index from = row * r.channels + block.read.start;
    std::copy_n(block.x + from, width, values + row * pitch);
    if (block.dy) std::copy_n(block.dy + from, width, cotangents + row * pitch);
  }
  for (Index i = 0; i < count; ++i) terms[i] = values[i] * values[i];
  window_sums<T>(terms, count, r.before, r.after, sums);
  const T alpha = r.alpha, k = r.k;
  for (Index i = 0; i < count; ++i) {
    sums[i] = 1 / (k + alpha * sums[i]);
    powers[i] = std::sqrt(sums[i]);
  }
  if (r.quarters == 3) {
    for (Index i = 0; i < count; ++i) powers[i] *= std::sqrt(powers[i]);
  }
  const T* power = r.quarters == 4 ? sums : powers;
  if (block.dy) {
    for (Index i = 0; i < count; ++i) {
      cotangents[i] *= power[i];
      terms[i] = cotangents[i] * values[i] * sums[i];
    }
    // A NaN makes the gaps beside it NaN, and must not reach the next row through them.
    for (Index row = 0; row < block.rows; ++row) std::fill_n(terms + row * pitch + width, gap, 0);
    window_sums<T>(terms, count, r.after, r.before, sums);
  }
  const T factor = -r.alpha * r.quarters / 2;
  const Index length = block.written.size();
  for (Index row = 0; row < block.rows; ++row) {
    float* out = block.out + row * r.channels + block.written.start;
    const Index at = row * pitch + block.written.start - block.read.start;
    if (block.dy) {
      for (Index c = 0; c < length; ++c) {
        out[c] = cotangents[at + c] + factor * values[at + c] * sums[at + c];
      }
    } else {
      for (Index c = 0; c < length; ++c) out[c] = values[at + c] * power[at + c];
    }
  }
}

// Whether the window is too long for a float32 sum, or the block's squares or their powers could
// leave float32's range. Both are rare.
bool needs_doubles(const Response& r, const RowBlock& block) {
  if (r.before + r.after >= kLongestRun) return true;
  constexpr float kLarge = 0x1p16f;
  int large = 0;
  const Index stop = (block.rows - 1) * r.channels + block.read.stop;
  for (Index i = block.read.start; i < stop; ++i) large |= std::abs(block.x[i]) > kLarge;
  return large;
}

void plan_lrn(Attributes& attributes, Plan& plan) {
  // The arrays of a block of this size fit in the L1 cache.
  constexpr Index kBlockValues = kL1Floats / 8;
  // A segment is at least this many times as long as a window, so that little is computed twice.
  constexpr Index kWindowsPerSegment = 8;

  const bool gradient = attributes.flag("gradient");
  const Index rows = attributes.integer("rows");
  const Response r(attributes);
  const Index elements = product({rows, r.channels});
  const auto dy = gradient ? plan.operand<float>(elements) : Operand<float>{};
  const auto x = plan.operand<float>(elements);
  const auto out = plan.result<float>(elements);

  // An entry's gradient depends on every window that holds it, and so on this many on each side.
  const Index halo = r.before + r.after;
  const Index longest = std::max(kBlockValues, kWindowsPerSegment * halo);
  const Index segments = ceil_div(r.channels, longest);
  const Index width = std::min(r.channels, longest + 2 * halo);
  const Index block_rows = std::max<Index>(1, kBlockValues / (width + r.gap()));
  const Index values = product({kArrays, block_rows * (width + r.gap()) + 2 * r.gap()});
  const auto floats = plan.worker_scratch<float>(values);
  const auto doubles = plan.worker_scratch<double>(values);

  // Several rows make a block only if each is one segment. The roots double a value's cost.
  const Index items = rows * segments;
  plan.add_stage(task_count(items, 2 * elements), [=](const Task& task) {
    const Range own = task.share(items);
    for (Index item = own.start; item < own.stop; item += block_rows) {
      const Index offset = item / segments * r.channels;
      const Range written = split_range(r.channels, segments, item % segments);
      const RowBlock block{
          .x = task[x] + offset,
          .dy = gradient ? task[dy] + offset : nullptr,
          .out = task[out] + offset,
          .rows = std::min(block_rows, own.stop - item),
          .written = written,
          .read = {std::max<Index>(written.start - halo, 0),
                   std::min(written.stop + halo, r.channels)},
      };
      if (needs_doubles(r, block)) {
        respond(r, block, task[doubles]);
      } else {
        respond(r, block, task[floats]);
      }
    }
  });
}

const Kernel kLrn("lrn", plan_lrn);

}  // namespace
}  // namespace jaxact::lrn
