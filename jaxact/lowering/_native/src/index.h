// Sizes and offsets, which are all 64 bits wide, and how to split a count into parts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

// For code that only planning runs. Inlining it into every kernel would only lengthen the build.
#define JAXACT_ONE_COPY __attribute__((noinline))

namespace jaxact {

using Index = int64_t;

[[noreturn]] JAXACT_ONE_COPY inline void fail(const char* what) {
  throw std::invalid_argument(what);
}

inline void require(bool condition, const char* what) {
  if (!condition) fail(what);
}

inline Index product(std::initializer_list<Index> factors) {
  Index result = 1;
  for (Index factor : factors) {
    require(!__builtin_mul_overflow(result, factor, &result), "a size overflows int64");
  }
  return result;
}

// Rounds towards +infinity for any `a` and a positive `b`.
inline Index ceil_div(Index a, Index b) { return a / b + (a % b > 0); }

inline Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

// Where part `i` starts when `total` items are split evenly into `parts`.
inline Index split_point(Index total, Index parts, Index i) {
  return total / parts * i + std::min(i, total % parts);
}

// From `start` up to, but without, `stop`.
struct Range {
  Index size() const { return stop - start; }

  Index start, stop;
};

// Part `i` of the same split.
inline Range split_range(Index total, Index parts, Index i) {
  return {split_point(total, parts, i), split_point(total, parts, i + 1)};
}

}  // namespace jaxact
