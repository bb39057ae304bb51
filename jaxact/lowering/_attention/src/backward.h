// One chunk's part of attention's gradients.
#pragma once

#include "tiles.h"

namespace jaxact::attention {

// The cotangent, and what the forward pass left.
struct Inputs {
  Inputs(const Problem& p, Plan& plan)
      : dy(plan, p.query.type(), product({p.rows, p.value_width})),
        top(plan.operand<float>(p.rows)),
        total(plan.operand<float>(p.rows)),
        y(plan.operand<float>(product({p.rows, p.value_width}))) {}

  FloatOperand dy;
  Operand<float> top, total, y;
};

// A row's key with a dominant weight, or -1. Its gradient still lacks `slope` times the scaled
// query.
struct Dominant {
  int32_t key;
  float slope;
};

// Where a chunk's gradients go. `bias` and `sinks` may be null. The last two have an entry a row.
struct Gradients {
  float *query, *key, *value, *bias, *sinks;
  Dominant* dominant;
};

// The scratch space for a row of a chunk, and for all of a chunk.
Index floats_per_backward_row(const Problem& p);
Index backward_floats(const Problem& p, Index panels);

// Adds once to each entry of `to.key` and `to.value`. `next` is a guess, for prefetching.
void add_gradients(const Problem& p, const Task& task, const Bounds& bounds, const Inputs& inputs,
                   Gradients to, Chunk chunk, Chunk next, Arena arena);

inline void add_row(const float* __restrict from, float factor, Index width, float* __restrict to) {
  for (Index i = 0; i < width; ++i) to[i] += factor * from[i];
}

}  // namespace jaxact::attention
