// Rows that run down a slab which is too large for the cache because it is wide. A band of adjacent
// columns is copied, so that all passes of a formula find it in the L2 cache.
#pragma once

#include "slabs.h"

namespace jaxact::softmax {

// A slab's last band also takes the columns that are left over after its last whole vector.
inline constexpr Index kBandVectors = 4, kBandPitch = (kBandVectors + 1) * kMostLanes;

inline bool has_cached_bands(const Slabs& slabs) {
  return slabs.length <= kL2Floats / 2 / kBandPitch;
}

template <class From, class To>
void copy_band(const From* from, Index from_pitch, To* to, Index to_pitch, Index rows,
               Index columns) {
  constexpr Index kRowsAhead = 8;  // The rows lie too far apart for the hardware to follow.
  for (Index row = 0; row < rows; ++row, from += from_pitch, to += to_pitch) {
    for_each_vector<kLanes>(columns, [&](Index c) JAXACT_INLINE {
      if (from_pitch > to_pitch) {
        prefetch_to_l2(from + kRowsAhead * from_pitch + c);
      } else {
        prefetch_to_l2(to + kRowsAhead * to_pitch + c);
      }
      store(to + c, load<kLanes>(from + c));
    });
  }
}

template <class T, int K, class Op>
void run_band(const Op& op, Arrays<T, K> data, const Slabs& slabs, Index columns, float* scratch) {
  const Index room = slabs.length * kBandPitch;
  Arrays<float, K> band{.result = scratch + K * room};
  for (int k = 0; k < K; ++k) {
    copy_band(data.operands[k], slabs.inner, scratch + k * room, kBandPitch, slabs.length, columns);
    band.operands[k] = scratch + k * room;
  }
  for_each_vector<kLanes>(columns, [&](Index c) {
    const Arrays<float, K> at = band + c;
    op(Columns{slabs.length, kBandPitch}, at.operands, at.result);
  });
  copy_band(band.result, kBandPitch, data.result, slabs.inner, slabs.length, columns);
}

template <class T, class Op>
void plan_bands(const Slabs& slabs, const Buffers<T, Op>& buffers, Plan& plan) {
  const auto scratch = plan.worker_scratch<float>((Op::kOperands + 1) * slabs.length * kBandPitch);
  const Index vectors = slabs.inner / kMostLanes, per_slab = ceil_div(vectors, kBandVectors);
  const Index bands = slabs.outer * per_slab;
  plan.add_stage(task_count(bands, 2 * slabs.elements), [=](const Task& task) {
    const Range own = task.share(bands);
    for (Index i = own.start; i < own.stop; ++i) {
      const Range part = split_range(vectors, per_slab, i % per_slab);
      const Index first = part.start * kMostLanes;
      const Index stop = part.stop == vectors ? slabs.inner : part.stop * kMostLanes;
      const auto data = buffers.arrays(task) + (i / per_slab * slabs.size + first);
      run_band(buffers.op(task), data, slabs, stop - first, task[scratch]);
    }
  });
}

}  // namespace jaxact::softmax
