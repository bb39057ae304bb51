// Packs a panel of a convolution's kernel for the matrix core.
#pragma once

#include "blocks.h"

namespace jaxact::linear {

// The kernel is that of the forward pass, in either layout. The panel becomes
// [tap][input channel][column].
void pack_panel(const Layer& layer, const float* kernel, const Panel& panel, float* to);

// The same for the tiles with few columns, as [tap][vector of input channels][column][lane]. A
// tap's last vector ends with its channels, and has zeros where it overlaps the one before.
void pack_narrow_panel(const Layer& layer, const float* kernel, const Panel& panel, float* to);

}  // namespace jaxact::linear
