// Softmax and log-softmax along any axis, and their gradients: which walk serves which layout.

#include "_native/src/short_rows.h"
#include "bands.h"
#include "formulas.h"
#include "tall_slabs.h"

namespace jaxact::softmax {
namespace {

template <class T, int K, class Op>
void run_short_rows(const Op& op, Arrays<T, K> data, Index rows, Index length) {
  ShortRows<kLongestShortRow> columns[K], result;
  const float* operands[K];
  for (Index row = 0; row < rows; row += kLanes, data = data + kLanes * length) {
    const Index count = std::min<Index>(kLanes, rows - row);
    for (int k = 0; k < K; ++k) {
      columns[k].read(data.operands[k], count, length);
      operands[k] = columns[k].values;
    }
    op(Columns{length, kLanes}, operands, result.values);
    result.write(data.result, count, length);
  }
}

template <class T, int K, class Op>
void run_rows(const Op& op, Arrays<T, K> data, Index rows, Index length) {
  if (length <= kLongestShortRow) return run_short_rows(op, data, rows, length);
  const LongRow walk(length);
  for (Index row = 0; row < rows; ++row, data = data + length) op(walk, data.operands, data.result);
}

// Each strip is kMostLanes columns wide. A slab's last also takes the columns that are left over,
// since its last vector overlaps the one before.
template <class T, int K, class Op>
void run_strips(const Op& op, Arrays<T, K> data, const Slabs& slabs, Range strips) {
  const Index per_slab = slabs.inner / kMostLanes;
  const Columns walk{slabs.length, slabs.inner, 2 * kCacheLineBytes / sizeof(T)};
  for (Index slab = strips.start / per_slab; slab * per_slab < strips.stop; ++slab) {
    const Index first = std::max<Index>(strips.start - slab * per_slab, 0) * kMostLanes;
    const Index last = strips.stop - slab * per_slab;
    const Index stop = last < per_slab ? last * kMostLanes : slabs.inner;
    for_each_vector<kLanes>(stop - first, [&](Index column) {
      const Arrays<T, K> at = data + (slab * slabs.size + first + column);
      op(walk, at.operands, at.result);
    });
  }
}

// Slabs too narrow for a vector are transposed into rows, `batch` of them at a time.
template <int K, class Op>
void run_narrow_slabs(const Op& op, Arrays<float, K> data, const Slabs& slabs, Index count,
                      Index batch, float* scratch) {
  const Index length = slabs.length, inner = slabs.inner, room = batch * slabs.size;
  Arrays<float, K> rows;
  for (int k = 0; k < K; ++k) rows.operands[k] = scratch + k * room;
  rows.result = scratch + K * room;
  for (Index done = 0; done < count; done += batch, data = data + room) {
    const Index size = std::min(batch, count - done) * slabs.size;
    for (int k = 0; k < K; ++k) {
      for (Index at = 0; at < size; at += slabs.size) {
        transpose_matrix(data.operands[k] + at, length, inner, inner, scratch + k * room + at,
                         length);
      }
    }
    run_rows(op, rows, size / length, length);
    for (Index at = 0; at < size; at += slabs.size) {
      transpose_matrix(rows.result + at, inner, length, length, data.result + at, inner);
    }
  }
}

template <class T, class Op>
void plan_rows(Attributes& attributes, Plan& plan) {
  constexpr int K = Op::kOperands;
  constexpr Index kCachedValues = kL1Floats / 4;

  const Slabs slabs(attributes);
  const Buffers<T, Op> buffers(slabs, attributes, plan);
  if (is_tall(slabs) && has_cached_bands(slabs)) return plan_bands(slabs, buffers, plan);
  if (is_tall(slabs)) return TallSlabs<T, Op>(slabs, buffers, plan).add_stages(plan);

  const bool wide = slabs.inner >= kMostLanes, narrow = !wide && slabs.inner > 1;
  require(!narrow || std::is_same_v<T, float>, "narrow slabs must be float32");
  const Index batch = ceil_div(kCachedValues, slabs.size);
  const auto scratch = plan.worker_scratch<float>(narrow ? product({K + 1, batch, slabs.size}) : 0);
  const Index items = slabs.outer * (wide ? slabs.inner / kMostLanes : 1);

  // An exponential costs about as much again as moving its value.
  plan.add_stage(task_count(items, 2 * slabs.elements), [=](const Task& task) {
    const Op op = buffers.op(task);
    const Range own = task.share(items);
    Arrays<T, K> data = buffers.arrays(task);
    if (wide) return run_strips(op, data, slabs, own);
    data = data + own.start * slabs.size;
    if constexpr (std::is_same_v<T, float>) {
      if (narrow) return run_narrow_slabs(op, data, slabs, own.size(), batch, task[scratch]);
    }
    run_rows(op, data, own.size(), slabs.length);
  });
}

// (x, scale) -> y
void plan_softmax(Attributes& attributes, Plan& plan) {
  with_element_type(attributes,
                    [&](auto element) { plan_rows<decltype(element), Forward>(attributes, plan); });
}

const Kernel kSoftmax("softmax", plan_softmax);
// (dy, y, scale) -> dx, in float32
const Kernel kSoftmaxGrad("softmax_grad", plan_rows<float, Gradient>);

}  // namespace
}  // namespace jaxact::softmax
