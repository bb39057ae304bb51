// The two forms in which winograd.cc computes a tile, and the choice between them.
//
// Winograd's form adds inputs before it multiplies them, and subtracts again afterwards. Rounding
// keeps that from cancelling, which shows where the direct form is exact: an input leaks past a
// zero weight, and a sum of positive terms can come out negative. Such weights get the direct form.
// The data has no say, so that an example's result does not depend on the rest of the batch.
#pragma once

#include "winograd.h"

namespace jaxact::linear::winograd {

// What has been seen of the weights of a strip of output channels. A mask has a bit for each.
struct Survey {
  void add(const Survey& other) {
    positive |= other.positive;
    negative |= other.negative;
    has_gaps |= other.has_gaps;
  }

  // A channel whose weights are all zero is exact in either form.
  bool needs_direct_form() const { return has_gaps || positive != negative; }

  uint64_t positive = 0, negative = 0;  // The channels that have a weight of that sign.
  bool has_gaps = false;                // Whether a 3×3 filter is zero in some taps but not in all.
};
static_assert(kChannels <= 64);

// Takes a survey of filters as they pass through registers.
class Surveyor {
 public:
  // `taps` are those of one input channel, for the output channels from `channel` on.
  JAXACT_INLINE void see(Index channel, const Line<9>& taps) {
    Lanes low = taps[0], high = taps[0], nearest = magnitude(taps[0]);
    unroll<8>([&](int i) JAXACT_INLINE {
      low = minimum(low, taps[i + 1]);
      high = maximum(high, taps[i + 1]);
      nearest = minimum(nearest, magnitude(taps[i + 1]));
    });
    gaps_ |= (nearest == 0) & (low != high);
    lows_[channel / kLanes] = minimum(lows_[channel / kLanes], low);
    highs_[channel / kLanes] = maximum(highs_[channel / kLanes], high);
  }

  Survey result() const {
    Survey survey{.has_gaps = any_lane<kLanes>(gaps_)};
    for (Index c = 0; c < kChannels; ++c) {
      survey.positive |= uint64_t{highs_[c / kLanes][c % kLanes] > 0} << c;
      survey.negative |= uint64_t{lows_[c / kLanes][c % kLanes] < 0} << c;
    }
    return survey;
  }

 private:
  JAXACT_INLINE static Lanes minimum(Lanes a, Lanes b) { return b < a ? b : a; }
  JAXACT_INLINE static Lanes magnitude(Lanes v) {
    return bit_cast<Lanes>(bit_cast<Ints<kLanes>>(v) & INT32_MAX);
  }

  Lanes lows_[kChannels / kLanes] = {}, highs_[kChannels / kLanes] = {};
  Ints<kLanes> gaps_ = {};
};

// A form has three transforms along one axis, and the products between their points.

struct WinogradForm {
  JAXACT_INLINE static Line<4> inputs(Line<4> d) { return input_points(d); }
  JAXACT_INLINE static Line<4> kernel(Line<3> g) { return kernel_points(g); }
  JAXACT_INLINE static Line<2> outputs(Line<4> m) { return outputs_of(m); }

  static void multiply(const PointProducts& products, Index rows, Index columns, bool adds) {
    products(rows, columns, adds);
  }
};

// Its points are the pixels and the taps themselves.
struct DirectForm {
  JAXACT_INLINE static Line<4> inputs(Line<4> d) { return d; }
  JAXACT_INLINE static Line<4> kernel(Line<3> g) { return {g[0], g[1], g[2], Lanes{}}; }
  JAXACT_INLINE static Line<2> outputs(Line<4> m) { return {m[0], m[1]}; }

  static void multiply(const PointProducts& products, Index rows, Index columns, bool adds) {
    for (int tap : {0, 1, 2, 4, 5, 6, 8, 9, 10}) {
      for (int output : {0, 1, 4, 5}) {
        products.multiply_pair({output + tap, tap, output}, rows, columns, adds || tap > 0);
      }
    }
  }
};

}  // namespace jaxact::linear::winograd
