// Tells Python what this library's kernels can use. machine.py chooses among the forms by that.

#include "cpu_features.h"

#include "machine.h"

namespace jaxact {

#pragma GCC visibility push(default)
extern "C" {

int jaxact_lanes() { return kLanes; }
int jaxact_fuses_multiply_add() { return has(Feature::kFusedMultiplyAdd); }
int jaxact_multiplies_bfloat16() { return has(Feature::kBfloat16Products); }
}
#pragma GCC visibility pop

}  // namespace jaxact
