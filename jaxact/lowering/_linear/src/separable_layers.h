// The layers of separable.cc, each on a slice of the channels and on rows that are in the cache.
#pragma once

#include "panels.h"

namespace jaxact::linear {

// One layer's operands. Its kernel has so many terms for each of its channels.
struct Weights {
  // Only a layer that may add a residual gives its result's pixels.
  Weights(Attributes attributes, Index terms, Index channels, Plan& plan, Index pixels = 0)
      : terms(terms),
        channels(channels),
        kernel(plan.operand<float>(product({terms, channels}))),
        epilogues(attributes, channels, plan, pixels) {
    attributes.require_all_read();
  }

  Stored matrix(const Task& task) const {
    return {reinterpret_cast<const char*>(task[kernel]), Type::kF32, channels, false};
  }

  Index terms, channels;
  Operand<float> kernel;
  EpiloguePlan epilogues;
};

// Multiplies rows by a patch of a pointwise layer's weights. `rows` points at the patch's first
// term and column. The first terms of the sum take the bias, and the last the epilogue but for its
// curve. `packed` has room for a panel.
void multiply_pointwise(const Task& task, const Weights& layer, const Patch& patch, Product rows,
                        float* packed);

// A slice of the depthwise layer. Each pixel of its inputs and outputs has `pitch` channels, which
// are whole vectors.
class Filters {
 public:
  static Index scratch_rows(const Weights& layer) { return layer.terms + 3; }

  // `taps` says where each tap reads, from the first.
  Filters(const Task& task, const Weights& layer, Range slice, Index pitch, List<Index> taps,
          float* scratch);

  // Some pixels of an array.
  struct Rows {
    const float* data;
    const Index* offsets;
  };

  // `windows` has each output's first input. For each output it fetches one of the rows `ahead`, if
  // they have data.
  void apply(Rows windows, Index pixels, float* outputs, Rows ahead) const;

 private:
  template <int R, int V>
  void apply_tile(Rows windows, Index channel, float* outputs) const;

  Index pitch_;
  List<Index> taps_;
  const float *weights_, *bias_;
  Epilogue epilogue_;
};

}  // namespace jaxact::linear
