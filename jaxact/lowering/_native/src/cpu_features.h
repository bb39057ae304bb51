// What the CPU can do, as far as this library's instruction set lets a kernel use it.
#pragma once

namespace jaxact {

enum class Feature {
  kNone,
  kFusedMultiplyAdd,
  kBfloat16Products,  // Of pairs, summed in float32.
};

#if defined(__AVX512F__) && !defined(JAXACT_LANES)
#define JAXACT_AVX512
#elif defined(__AVX2__) && !defined(JAXACT_LANES)
#define JAXACT_AVX2
#elif defined(__aarch64__) && !defined(JAXACT_LANES)
#define JAXACT_NEON
#endif

inline bool has(Feature feature) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  if (feature == Feature::kFusedMultiplyAdd) return true;
#endif
#ifdef JAXACT_AVX512
  if (feature == Feature::kBfloat16Products) return __builtin_cpu_supports("avx512bf16");
#endif
  return feature == Feature::kNone;
}

}  // namespace jaxact
