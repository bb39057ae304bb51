// Groups that are narrower than a vector, with as many outputs as inputs: one (a depthwise
// convolution), two or four.
#pragma once

#include "_native/src/channelwise.h"

namespace jaxact::linear {

// Groups of several channels come with at least four in all, so their vectors are never shorter.
template <int N, int G>
constexpr int kGroupedLanes = G == 1 ? N : std::max(N, 4);

// Reads the size of a group and the data's type, and calls `f(group size, element)`.
template <class F>
void with_group_size(Attributes& attributes, Index channels, F f) {
  const Index size = attributes.integer("group_size");
  if (size == 1) {
    return with_element_type(attributes, [&](auto element) { f(Constant<1>{}, element); });
  }
  require((size == 2 || size == 4) && channels % size == 0 && channels >= 4 &&
              !attributes.flag("bfloat16"),
          "unsupported groups");
  if (size == 2) {
    f(Constant<2>{}, float{});
  } else {
    f(Constant<4>{}, float{});
  }
}

}  // namespace jaxact::linear
