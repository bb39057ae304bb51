// The arithmetic that formulas.cc is written in.
//
// Each of a formula's operations waits for the one before, so each works on a few vectors at once.
#pragma once

#include "_native/src/simd.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace jaxact {

// As many as leave registers for a formula's live values.
inline constexpr int kUnrolled = kLanes == 16 ? 4 : 3;

template <class V>
struct Unrolled {
  V vectors[kUnrolled];
};
using Values = Unrolled<Floats<kLanes>>;

// One of the vectors. A scalar stands for itself in every lane.
template <class V>
JAXACT_INLINE inline V vector_at(const Unrolled<V>& x, int i) {
  return x.vectors[i];
}
JAXACT_INLINE inline Floats<kLanes> vector_at(float x, int) { return splat<kLanes>(x); }
JAXACT_INLINE inline Ints<kLanes> vector_at(long x, int) {
  return splat<kLanes>(static_cast<int32_t>(x));
}
JAXACT_INLINE inline Ints<kLanes> vector_at(int x, int) { return splat<kLanes>(x); }

template <class F, class... Operands>
JAXACT_INLINE inline auto each_vector(F f, const Operands&... operands) {
  Unrolled<decltype(f(vector_at(operands, 0)...))> result;
  unroll<kUnrolled>([&](int i) JAXACT_INLINE { result.vectors[i] = f(vector_at(operands, i)...); });
  return result;
}

template <class T>
inline constexpr bool kIsUnrolled = false;
template <class V>
inline constexpr bool kIsUnrolled<Unrolled<V>> = true;

#define JAXACT_OPERATOR(op)                                                               \
  template <class A, class B, class = std::enable_if_t<kIsUnrolled<A> || kIsUnrolled<B>>> \
  JAXACT_INLINE inline auto operator op(const A& a, const B& b) {                         \
    return each_vector([](auto x, auto y) JAXACT_INLINE { return x op y; }, a, b);        \
  }
JAXACT_OPERATOR(+)
JAXACT_OPERATOR(-)
JAXACT_OPERATOR(*)
JAXACT_OPERATOR(/)
JAXACT_OPERATOR(&)
JAXACT_OPERATOR(|)
JAXACT_OPERATOR(==)
JAXACT_OPERATOR(<)
JAXACT_OPERATOR(>)
JAXACT_OPERATOR(<=)
JAXACT_OPERATOR(>=)
#undef JAXACT_OPERATOR

JAXACT_INLINE inline auto operator<<(const Unrolled<Ints<kLanes>>& a, int bits) {
  using Unsigned = Vector<uint32_t, kLanes>;
  return each_vector(
      [=](auto x) JAXACT_INLINE { return bit_cast<Ints<kLanes>>(bit_cast<Unsigned>(x) << bits); },
      a);
}

template <class Test, class A, class B>
JAXACT_INLINE inline auto select(const Test& test, const A& a, const B& b) {
  return each_vector([](auto t, auto x, auto y) JAXACT_INLINE { return t ? x : y; }, test, a, b);
}

JAXACT_INLINE inline auto reinterpret(const Values& x) {
  return each_vector([](auto v) JAXACT_INLINE { return bit_cast<Ints<kLanes>>(v); }, x);
}
JAXACT_INLINE inline Values reinterpret(const Unrolled<Ints<kLanes>>& x) {
  return each_vector([](auto v) JAXACT_INLINE { return bit_cast<Floats<kLanes>>(v); }, x);
}

JAXACT_INLINE inline Values negate(const Values& x) {
  return each_vector([](auto v) JAXACT_INLINE { return -v; }, x);
}

JAXACT_INLINE inline Values magnitude(const Values& x) {
  return reinterpret(reinterpret(x) & 0x7fffffff);
}

// These two keep a NaN in x. On x86 each is one instruction, which GCC does not find by itself.

JAXACT_INLINE inline Values at_most(const Values& x, float limit) {
#if defined(__AVX512F__) && !defined(JAXACT_LANES)
  return each_vector([](auto v, auto l)
                         JAXACT_INLINE -> Floats<kLanes> { return _mm512_maskz_min_ps(-1, l, v); },
                     x, limit);
#elif defined(__AVX2__) && !defined(JAXACT_LANES)
  return each_vector(
      [](auto v, auto l) JAXACT_INLINE -> Floats<kLanes> { return _mm256_min_ps(l, v); }, x, limit);
#else
  return select(x > limit, limit, x);
#endif
}

JAXACT_INLINE inline Values at_least(const Values& x, float limit) {
#if defined(__AVX512F__) && !defined(JAXACT_LANES)
  return each_vector([](auto v, auto l)
                         JAXACT_INLINE -> Floats<kLanes> { return _mm512_maskz_max_ps(-1, l, v); },
                     x, limit);
#elif defined(__AVX2__) && !defined(JAXACT_LANES)
  return each_vector(
      [](auto v, auto l) JAXACT_INLINE -> Floats<kLanes> { return _mm256_max_ps(l, v); }, x, limit);
#else
  return select(x < limit, limit, x);
#endif
}

// The nearest whole number, for |x| < 2**22: formulas only round an exponent that they clamped.
JAXACT_INLINE inline Values nearest(const Values& x) {
  constexpr float kRounder = 0x1.8p23f;
  return (x + kRounder) - kRounder;
}

JAXACT_INLINE inline Values round_down(const Values& x) {
  const Values whole = nearest(x);
  return select(whole > x, whole - 1.f, whole);
}

}  // namespace jaxact
