// Bounds on the bias and on the keys, for each block of keys.
//
// Many models hide a key by a low bias that is finite. A tile under such a bias may be skipped if
// no product can lift a score to where it has a weight. These bounds prove that, so skipping
// changes no result: a row whose bias is low throughout, or a key that is huge or NaN, is not
// skipped.
#pragma once

#include "problem.h"

namespace jaxact::attention {

// The rows of a panel, and the keys of a block.
inline constexpr Index kSide = 64;

// Of some entries. They are infinite if nothing is known.
struct Extremes {
  float least, greatest;
};

class Bounds {
 public:
  // Adds the stage that finds them, if they are of use.
  Bounds(const Problem& p, Plan& plan);

  explicit operator bool() const { return blocks_ > 0; }

  // Of a row's bias, for each block in turn.
  const Extremes* of_bias(const Problem& p, const Task& task, const Row& row) const {
    return task[bias_] + (row.bias - p.bias.data(task)) / p.keys * blocks_;
  }

  // The greatest size of any entry of an example's keys, for each block in turn. NaN is passed on.
  const float* of_keys(const Task& task, Index example) const {
    return task[keys_] + example * blocks_;
  }

 private:
  Index blocks_ = 0;
  SharedScratch<Extremes> bias_{};
  SharedScratch<float> keys_{};
};

// A tile whose bias is below this throughout is likely to have no weight.
inline constexpr float kLowBias = -64;

}  // namespace jaxact::attention
