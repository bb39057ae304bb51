// The tiles' packers, which copy a patch of a stored matrix into the words that a tile multiplies.
#pragma once

#include "stored.h"

namespace jaxact::matrix {

// Where the words go. Each of its rows has room for whole vectors.
struct Packed {
  float* data;
  Index pitch;
  bool terms_are_adjacent;  // As a tile takes its left operand, and unlike its right one.
};

using Packer = void(const Stored&, const Patch&, const Packed&);

// A word is one value, of any type.
Packer pack_floats;
// A word is two terms of a bfloat16 matrix. An odd last one is paired with 0.
Packer pack_pairs;

}  // namespace jaxact::matrix
