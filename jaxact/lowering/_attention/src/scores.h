// What becomes of a scaled product on its way to a weight, for all kernels. scores.py is alike.
//
//   score = with_term(capped(product), term)
//   weight = softmax(score) * dropout.factor(seed, key)
#pragma once

#include "_native/src/exponential.h"

namespace jaxact::attention {

JAXACT_INLINE inline F size_of(F x) { return bit_cast<F>(bit_cast<Ints<kLanes>>(x) & INT32_MAX); }

// exp(score - top), to about 2 ULP besides the rounding of that difference. That is enough beside a
// score's own error, and takes a third fewer steps than `exp_nonpositive`.
JAXACT_INLINE inline F relative_weight(F score, F top) {
  constexpr float kLog2E = 0x1.715476p0f, kRounder = 0x1.8000fep23f;  // As in that one.
  const F x = below(score, top), shifted = x * kLog2E + kRounder;
  const F r = x * kLog2E - (shifted - kRounder);
  // The minimax polynomial for 2**r from -1/2 to 1/2 that is 1 at 0. It is within 1.1e-7.
  F p = r * 0x1.5bba14p-10f + 0x1.3cea88p-7f;
  for (float term : {0x1.c6b752p-5f, 0x1.ebf9bcp-3f, 0x1.62e42ap-1f, 1.f}) p = p * r + term;
  const F power = bit_cast<F>(bit_cast<Vector<uint32_t, kLanes>>(shifted) << 23);
  return x < kUnderflow ? F{} : p * power;
}

struct Capped {
  F value, slope;
};

// `cap * tanh(product / cap)`, and its slope by the product. Neither cancels anywhere.
class SoftCap {
 public:
  explicit SoftCap(double cap) : cap_(cap), inverse_(1 / cap) {}

  float limit() const { return cap_; }
  // Up to this size, `near_zero` gives the same as the whole function, in a third of the steps.
  float near() const { return 0.55f * cap_; }

  JAXACT_INLINE Capped near_zero(F product) const {
    const F u = product * inverse_, z = u * u;
    // tanh(u) / u = 1 + z * p. That minimax polynomial is within 4e-8.
    F p = z * 0x1.0d5038p-6f + -0x1.af7cccp-5f;
    for (float term : {0x1.10cef6p-3f, -0x1.555452p-2f}) p = p * z + term;
    const F value = product * (z * p) + product, tanh = value * inverse_;
    return {value, 1 - tanh * tanh};
  }

  JAXACT_INLINE Capped operator()(F product) const {
    const F size = size_of(product), e = relative_weight(size * (-2 * inverse_), F{});
    const F inverse = 1 / (1 + e), far = (cap_ - cap_ * e) * inverse;
    const Capped close = near_zero(product);
    return {size <= near() ? close.value
            : product < 0  ? -far
                           : far,
            size <= near() ? close.slope : 4 * e * inverse * inverse};
  }

 private:
  float cap_, inverse_;
};

// A term is the bias, or -inf for a pair that is ruled out. That hides a NaN.
JAXACT_INLINE inline F with_term(F score, F term) {
  return term == -kInfinity ? term : score + term;
}

// Draws by a hash of the row's seed and the key's position, with MurmurHash3's constants.
class Dropout {
 public:
  explicit Dropout(Attributes& attributes)
      : least_kept_(attributes.integer("least_kept_draw", 0, 1 << kDrawnBits)),
        factor_(attributes.real("kept_factor")) {}

  JAXACT_INLINE F factor(Vector<uint32_t, kLanes> seeds, uint32_t key) const {
    auto bits = seeds ^ key * 0x9e3779b9u;
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    const auto draws = bit_cast<Ints<kLanes>>(bits >> (32 - kDrawnBits));
    return draws >= least_kept_ ? splat<kLanes>(factor_) : F{};
  }

 private:
  static constexpr int kDrawnBits = 24;

  int32_t least_kept_;
  float factor_;
};

// A row's softmax so far: its weights are `exp(score - top) / total`. It starts with the sink
// alone, which is -inf if there is none.
struct Normalizer {
  JAXACT_INLINE static Normalizer of_sinks(F sinks) {
    const F top = maximum(splat<kLanes>(kLeastTop), sinks);
    return {top, exp_nonpositive(below(sinks, top))};
  }

  F top, total;
};

// A total is at least 1 unless its row is empty.
inline float inverse_of_total(float total) { return 1 / std::max(total, 1.f); }

}  // namespace jaxact::attention
