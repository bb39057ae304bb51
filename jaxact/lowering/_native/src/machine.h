// The numbers of the machine that kernels size their loops by. machine.py has those that the choice
// of a kernel needs.
#pragma once

#include "index.h"

namespace jaxact {

// The floats in a vector. JAXACT_LANES lets a machine test the code of a width that it lacks.
#if defined(JAXACT_LANES)
inline constexpr int kLanes = JAXACT_LANES;
#elif defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

// Scratch space is sized for the widest vectors of any instruction set.
inline constexpr int kMostLanes = 16;
static_assert(kLanes <= kMostLanes);

inline constexpr Index kCacheLineBytes = 64;
inline constexpr Index kLineFloats = kCacheLineBytes / sizeof(float);

// Rows of floats of this pitch hold whole vectors, and spread over all sets of the cache.
inline Index pitch_for(Index width) { return round_up(width, kMostLanes) | kLineFloats; }

// What the caches hold: a core's own two, and the shared one. These are sizes that today's CPUs
// reach, and not this CPU's. They set the order of sums, which is to be the same on any machine.
inline constexpr Index kFloatsPerKiB = 1024 / sizeof(float);
inline constexpr Index kL1Floats = 32 * kFloatsPerKiB;
inline constexpr Index kL2Floats = 512 * kFloatsPerKiB;
inline constexpr Index kL3Floats = 32 * 1024 * kFloatsPerKiB;

}  // namespace jaxact
