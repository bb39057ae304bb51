// Softmax, log-softmax and their gradients on any of the walks of rows.h, by the portable formulas.
#pragma once

#include "_native/src/exponential.h"
#include "rows.h"

namespace jaxact::softmax {

struct Forward {
  static constexpr int kOperands = 1;
  static constexpr bool kStartsWithMaximum = true;
  static int reductions(bool) { return 2; }

  template <class Rows, class T>
  void operator()(const Rows rows, const T* const* operands, T* y) const {
    const T* x = operands[0];
    const float scale = inverse_temperature;
    const F one = splat<kLanes>(1.f);
    const F top = maximum(splat<kLanes>(kLeastTop), rows.max(x));
    auto shift = [&](F v) JAXACT_INLINE { return below(v, top) * scale; };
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
    constexpr Index kRoom = kL1Floats;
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

}  // namespace jaxact::softmax
