// Reads a vector of any type that a matrix may be stored in as float32, which holds each exactly.
#pragma once

#include "cpu_features.h"
#include "simd.h"

#ifdef JAXACT_NEON
#include <arm_neon.h>
#endif

namespace jaxact::matrix {

using Lanes = Floats<kLanes>;
using Words = Vector<uint32_t, kLanes>;
using Shorts = Vector<uint16_t, kLanes>;

inline constexpr Type kLastMatrixType = Type::kU4;

// Calls `f` with a constant for one of the types up to that.
template <int Number = 0, class F>
JAXACT_INLINE inline void with_matrix_type(Type type, F f) {
  constexpr Type kTried = static_cast<Type>(Number);
  if (type == kTried) return f(std::integral_constant<Type, kTried>{});
  if constexpr (kTried != kLastMatrixType) with_matrix_type<Number + 1>(type, f);
}

// Each byte in a lane of type `To`, with its sign if `Byte` has one. GCC widens them one by one.
template <class To, class Byte>
JAXACT_INLINE inline Vector<To, kLanes> load_bytes(const char* from) {
  using Result = Vector<To, kLanes>;
  const auto bytes = load<kLanes>(reinterpret_cast<const Byte*>(from));
  [[maybe_unused]] constexpr bool kSigned = std::is_signed_v<Byte>;
#if defined(JAXACT_AVX512)
  const auto v = bit_cast<__m128i>(bytes);
  if constexpr (sizeof(To) == 2) {
    return bit_cast<Result>(kSigned ? _mm256_cvtepi8_epi16(v) : _mm256_cvtepu8_epi16(v));
  } else {
    return bit_cast<Result>(kSigned ? _mm512_maskz_cvtepi8_epi32(-1, v)
                                    : _mm512_maskz_cvtepu8_epi32(-1, v));
  }
#elif defined(JAXACT_AVX2)
  const __m128i v = _mm_cvtsi64_si128(bit_cast<int64_t>(bytes));
  if constexpr (sizeof(To) == 2) {
    return bit_cast<Result>(kSigned ? _mm_cvtepi8_epi16(v) : _mm_cvtepu8_epi16(v));
  } else {
    return bit_cast<Result>(kSigned ? _mm256_cvtepi8_epi32(v) : _mm256_cvtepu8_epi32(v));
  }
#else
  return __builtin_convertvector(bytes, Result);
#endif
}

// The value of the four bits of each lane from bit `first` on.
template <Type T, class Shift>
JAXACT_INLINE inline Lanes from_four_bits(Words bits, Shift first) {
#ifdef JAXACT_AVX512
  Lanes values;
  unroll<16>([&](int i) JAXACT_INLINE { values[i] = T == Type::kS4 && i >= 8 ? i - 16 : i; });
  return _mm512_maskz_permutexvar_ps(-1, bit_cast<__m512i>(bits >> first), values);
#else
  using Integers = Ints<kLanes>;
  return __builtin_convertvector(T == Type::kS4 ? bit_cast<Integers>(bits << (28 - first)) >> 28
                                                : bit_cast<Integers>(bits >> first & 15),
                                 Lanes);
#endif
}

template <Type T>
JAXACT_INLINE inline Lanes widen_four_bits(const char* from) {
  uint32_t words[2] = {};
  std::memcpy(words, from, kLanes / 2);
  Words spread = splat<kLanes>(words[0]), shifts;
  unroll<kLanes>([&](int lane) JAXACT_INLINE { shifts[lane] = lane % 8 * 4; });
#ifdef JAXACT_AVX512
  // A masked load spares a shuffle.
  spread = bit_cast<Words>(_mm512_mask_broadcastd_epi32(bit_cast<__m512i>(spread), 0xff00,
                                                        _mm_loadu_si32(from + sizeof(uint32_t))));
#else
  for (int lane = 8; lane < kLanes; ++lane) spread[lane] = words[1];
#endif
  return from_four_bits<T>(spread, shifts);
}

JAXACT_INLINE inline Lanes from_float16(Shorts bits) {
#if defined(JAXACT_AVX512)
  return _mm512_maskz_cvtph_ps(-1, bit_cast<__m256i>(bits));
#elif defined(JAXACT_AVX2)
  return _mm256_cvtph_ps(bit_cast<__m128i>(bits));
#elif defined(JAXACT_NEON)
  return vcvt_f32_f16(bit_cast<float16x4_t>(bits));
#else
  const Words wide = __builtin_convertvector(bits, Words), size = wide & 0x7fff;
  const Lanes subnormal = __builtin_convertvector(bit_cast<Ints<kLanes> >(size), Lanes) * 0x1p-24f;
  const Words finite = size < 0x400 ? bit_cast<Words>(subnormal) : (size << 13) + (112 << 23);
  return bit_cast<Lanes>((size < 0x7c00 ? finite : size << 13 | 0x7f800000) | (wide ^ size) << 16);
#endif
}

// Rounds to nearest, ties to even.
JAXACT_INLINE inline Shorts to_float16(Lanes v) {
#if defined(JAXACT_AVX512)
  return bit_cast<Shorts>(_mm512_maskz_cvtps_ph(-1, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(JAXACT_AVX2)
  return bit_cast<Shorts>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(JAXACT_NEON)
  return bit_cast<Shorts>(vcvt_f16_f32(v));
#else
  const Words size = bit_cast<Words>(v) & 0x7fffffff, sign = (bit_cast<Words>(v) ^ size) >> 16;
  // The last place of 1/2 is that of float16's subnormals.
  const Words subnormal = bit_cast<Words>(bit_cast<Lanes>(size) + 0.5f) - 0x3f000000;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words huge = v == v ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words bits = size < 113 << 23 ? subnormal : size < 143 << 23 ? normal : huge;
  return __builtin_convertvector(bits | sign, Shorts);
#endif
}

// `widen_shrunk` gives values divided by this, which spares a tile a product for each weight.
template <Type T>
inline constexpr float kShrinkage = T == Type::kF8E4M3FN ? 0x1p8f : 1;

template <Type T>
JAXACT_INLINE inline Lanes widen_shrunk(const char* from) {
  if constexpr (T == Type::kF32) {
    return load<kLanes>(reinterpret_cast<const float*>(from));
  } else if constexpr (T == Type::kBF16) {
    return load<kLanes>(reinterpret_cast<const Bf16*>(from));
  } else if constexpr (T == Type::kF16) {
    return from_float16(load<kLanes>(reinterpret_cast<const uint16_t*>(from)));
  } else if constexpr (T == Type::kF8E5M2) {
    return from_float16(load_bytes<uint16_t, uint8_t>(from) << 8);
  } else if constexpr (T == Type::kF8E4M3FN) {
    // As a float16 whose exponent has a further bit. Only a NaN, being all ones, carries into it.
    const Shorts bits = load_bytes<uint16_t, int8_t>(from) << 7;
    return from_float16(bits ^ ((bits + 0x80) & 0x4000));
  } else if constexpr (T == Type::kS8) {
    return __builtin_convertvector(load_bytes<int32_t, int8_t>(from), Lanes);
  } else if constexpr (T == Type::kU8) {
    return __builtin_convertvector(load_bytes<int32_t, uint8_t>(from), Lanes);
  } else {
    return widen_four_bits<T>(from);
  }
}

template <Type T>
JAXACT_INLINE inline Lanes widen(const char* from) {
  return widen_shrunk<T>(from) * kShrinkage<T>;
}

// Four vectors of 4-bit values are quicker to widen if they take turns: of each four adjacent
// values, one goes to each vector.
template <Type T>
JAXACT_INLINE inline void widen_in_turns(const char* from, Lanes (&to)[4]) {
  const Shorts shorts = load<kLanes>(reinterpret_cast<const uint16_t*>(from));
#if defined(JAXACT_AVX512)
  const auto words = bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(-1, bit_cast<__m256i>(shorts)));
#elif defined(JAXACT_AVX2)
  const auto words = bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(shorts)));
#else
  const auto words = __builtin_convertvector(shorts, Words);
#endif
  unroll<4>([&](int v) JAXACT_INLINE { to[v] = from_four_bits<T>(words, 4 * v); });
}

// Every other lane of two vectors, from lane `First` on.
template <int First, int... I>
JAXACT_INLINE inline Lanes unzip(Lanes a, Lanes b, std::integer_sequence<int, I...>) {
  return Lanes{(2 * I < kLanes ? a : b)[2 * I % kLanes + First]...};
}

// Has the values of four vectors take turns in that way.
JAXACT_INLINE inline void take_turns(Lanes (&v)[4]) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>{};
  unroll<2>([&](int) JAXACT_INLINE {
    const Lanes a = v[0], b = v[1], c = v[2], d = v[3];
    v[0] = unzip<0>(a, b, kEach), v[1] = unzip<0>(c, d, kEach);
    v[2] = unzip<1>(a, b, kEach), v[3] = unzip<1>(c, d, kEach);
  });
}

// Puts four such vectors in order.
JAXACT_INLINE inline void undo_turns(Lanes (&v)[4]) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>{};
  constexpr int kHalf = kLanes / 2;
  unroll<2>([&](int) JAXACT_INLINE {
    const Lanes a = v[0], b = v[1], c = v[2], d = v[3];
    v[0] = zip<0>(a, c, kEach), v[1] = zip<kHalf>(a, c, kEach);
    v[2] = zip<0>(b, d, kEach), v[3] = zip<kHalf>(b, d, kEach);
  });
}

// The first `count` lanes, which touch no memory beyond them. The others are 0.
template <Type T>
JAXACT_INLINE inline Lanes widen_first(const char* from, Index count) {
  if constexpr (T == Type::kF32) return load_first(reinterpret_cast<const float*>(from), count);
  char whole[bytes_of(T, kLanes)] = {};
  std::memcpy(whole, from, bytes_of(T, count));
  return widen<T>(whole);
}

}  // namespace jaxact::matrix
