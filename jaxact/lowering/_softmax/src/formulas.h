// Softmax, log-softmax and their gradients on any of the walks of rows.h, by the portable formulas.
#pragma once

#include "rows.h"

namespace jaxact {

// exp(x) for x <= 0, to about 1 ULP; 0 where it would be subnormal. NaN stays NaN.
JAXACT_INLINE inline F exp_nonpositive(F x) {
  // Adding 1.5 * 2**23 + 127 rounds to an integer n and leaves the exponent of 2**n in the low
  // bits.
  constexpr float kRounder = 0x1.8000fep23f;
  const F shifted = x * 0x1.715476p0f + kRounder, n = shifted - kRounder;
  const F r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
  // Taylor's series: the first term left out is below 2**-27 for |r| <= log(2) / 2.
  F p = r * (1.f / 5040) + 1.f / 720;
  for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) p = p * r + coefficient;
  const F power = bit_cast<F>(bit_cast<Vector<uint32_t, kLanes>>(shifted) << 23);
  constexpr float kUnderflow = -87.34f;  // The logarithm of the least normal float32.
  return x < kUnderflow ? F{} : p * power;
}

// log(1 + x) for a finite x >= 0, to about 1 ULP. NaN stays NaN.
JAXACT_INLINE inline F log_of_one_plus(F x) {
  // 1 + x = 2**n * (1 + f), where 1 + f is within a factor of sqrt(2) of 1.
  using I = Ints<kLanes>;
  constexpr int32_t kRootHalf = 0x3f3504f3, kOne = 0x3f800000;
  const F sum = 1 + x;
  const I n = x == x ? (bit_cast<I>(sum) - kRootHalf) >> 23 : I{};
  const F scale = bit_cast<F>(kOne - (n << 23));
  const F f = (sum * scale - 1) + (x - (sum - 1)) * scale;
  // log(1 + f) = 2 * atanh(s) = f - s * (f - rest), by its series.
  const F s = f / (2 + f), z = s * s;
  const F rest = z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9))));
  const F power = __builtin_convertvector(n, F);
  return power * 0x1.62e4p-1f + (f - (s * (f - rest) - power * 0x1.7f7d1cp-20f));
}

struct Forward {
  static constexpr int kOperands = 1;
  static constexpr bool kStartsWithMaximum = true;
  static int reductions(bool) { return 2; }

  template <class Rows, class T>
  void operator()(const Rows rows, const T* const* operands, T* y) const {
    const T* x = operands[0];
    const float scale = inverse_temperature;
    const F one = splat<kLanes>(1.f);
    const F top = maximum(splat<kLanes>(std::numeric_limits<float>::lowest()), rows.max(x));
    auto shift = [&](F v) JAXACT_INLINE { return (v >= top ? F{} : v - top) * scale; };
    if (log) {
      const auto [ties, rest] = rows.template sum<2>([&](auto at) JAXACT_INLINE {
        at.prefetch(x, y);
        const F d = shift(at.get(x, -kInfinity));
        return Several<2>{d == 0 ? one : F{}, d == 0 ? F{} : exp_nonpositive(d)};
      });
      const F log_total = log_of_one_plus(maximum(one, ties) - 1 + rest);
      return rows.each([&](auto at) JAXACT_INLINE {
        const F v = at.get(x, 0);
        at.put(y, v == -kInfinity ? v : shift(v) - log_total);
      });
    }
    // The exponentials wait for their sum in a float32 result, or else here if the row fits.
    constexpr Index kRoom = 8192;  // The L1 cache.
    float room[std::is_same_v<T, float> ? 1 : kRoom];
    float* kept = nullptr;
    if constexpr (std::is_same_v<T, float>) {
      kept = y;
    } else if (rows.extent() <= kRoom) {
      kept = room;
      store(room + rows.extent() - kLanes, F{});
    }
    const F total = rows.template sum<1>([&](auto at) JAXACT_INLINE {
      at.prefetch(x, y);
      const F e = exp_nonpositive(shift(at.get(x, -kInfinity)));
      if (kept) at.put(kept, e);
      return Several<1>{e};
    })[0];
    const F inverse = 1 / maximum(total, one);
    if (kept && !any_lane<kLanes>(total != total)) {
      return rows.each([&](auto at) JAXACT_INLINE { at.put(y, at.get(kept, 0) * inverse); });
    }
    rows.each([&](auto at) JAXACT_INLINE {
      const F v = at.get(x, 0);
      at.put(y, v == -kInfinity ? F{} : exp_nonpositive(shift(v)) * inverse);
    });
  }

  bool log;
  float inverse_temperature;
};

struct Gradient {
  static constexpr int kOperands = 2;
  static constexpr bool kStartsWithMaximum = false;
  static int reductions(bool log) { return log ? 1 : 2; }
  static constexpr float kDominant = 0.625f;  // As in portable.py.

  template <class Rows>
  void operator()(const Rows rows, const float* const* operands, float* dx) const {
    const float *dy = operands[0], *y = operands[1], scale = inverse_temperature;
    if (log) {
      const Several<3> sums = rows.template sum<3>([&](auto at) JAXACT_INLINE {
        const F v = at.get(y, -kInfinity), p = exp_nonpositive(v);
        const F t = v == -kInfinity ? F{} : at.get(dy, 0);
        at.prefetch(dy, y, dx);
        at.put(dx, p);
        return Several<3>{p > kDominant ? F{} : t, p > kDominant ? F{} : p,
                          p > kDominant ? t : F{}};
      });
      const F others = sums[0], other_p = sums[1], total = others + sums[2];
      return rows.each([&](auto at) JAXACT_INLINE {
        const F p = at.get(dx, 0), t = at.get(dy, 0);
        const F slope = p > kDominant ? t * other_p - p * others : t - p * total;
        at.put(dx, at.get(y, 0) == -kInfinity ? F{} : slope * scale);
      });
    }
    const F pivot = rows.template sum<1>([&](auto at) JAXACT_INLINE {
      return Several<1>{at.get(y, 0) > kDominant ? at.get(dy, 0) : F{}};
    })[0];
    const F mean = rows.template sum<1>([&](auto at) JAXACT_INLINE {
      at.prefetch(dy, y, dx);
      const F p = at.get(y, 0);
      return Several<1>{p == 0 ? F{} : p * (at.get(dy, 0) - pivot)};
    })[0];
    rows.each([&](auto at) JAXACT_INLINE {
      const F p = at.get(y, 0);
      at.put(dx, p == 0 ? F{} : p * (at.get(dy, 0) - pivot - mean) * scale);
    });
  }

  bool log;
  float inverse_temperature;
};

}  // namespace jaxact
