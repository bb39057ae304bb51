// Softmax and log-softmax along the last axis, and their gradients, by the portable formulas.

#include <array>
#include <cmath>

#include "_native/src/sums.h"

namespace jaxact {
namespace {

using F = Floats<kLanes>;
template <size_t K>
using Several = std::array<F, K>;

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

// Several times as fast as log1p. Below the threshold, x**2 / 2 is lost in rounding x.
inline float log_of_one_plus(float x) { return x < 0x1p-25f ? x : std::log(1.0 + x); }

// The two ways to walk rows. Each hands a callback cursors, which load and store one vector.

struct Cursor {
  template <class T>
  JAXACT_INLINE F get(const T* from, float) const {
    return load<kLanes>(from + offset);
  }
  template <class T>
  JAXACT_INLINE void put(T* to, F v) const {
    store(to + offset, v);
  }
  // Fetches the same place of the next row while this one keeps the arithmetic units busy.
  template <class... T>
  JAXACT_INLINE void prefetch(const T*... rows) const {
    if (length > 0) (prefetch_to_l2(rows + offset + length), ...);
  }
  Index offset, length = 0;
};

// The last vector of a row, which overlaps the one before. Lanes already seen read as `absent`.
struct TailCursor {
  template <class T>
  JAXACT_INLINE F get(const T* from, float absent) const {
    return fresh ? load<kLanes>(from + offset) : splat<kLanes>(absent);
  }
  template <class T>
  JAXACT_INLINE void put(T* to, F v) const {
    store(to + offset, fresh ? v : load<kLanes>(to + offset));
  }
  template <class... T>
  JAXACT_INLINE void prefetch(const T*...) const {}
  Index offset;
  Ints<kLanes> fresh;
};

// One long row, with the lanes along it. Reductions come back in every lane.
struct LongRow {
  explicit LongRow(Index length)
      : whole(length / kLanes * kLanes), tail{length - kLanes, Ints<kLanes>{}} {
    for (int i = 0; i < kLanes; ++i) tail.fresh[i] = -(tail.offset + i >= whole);
  }

  template <class Visit>
  JAXACT_INLINE void each(Visit visit) const {
    for (Index i = 0; i < whole; i += kLanes) visit(Cursor{i});
    if (tail.fresh[kLanes - 1]) visit(tail);
  }

  template <class T>
  JAXACT_INLINE F max(const T* x) const {
    F even = load<kLanes>(x + tail.offset), odd = splat<kLanes>(-kInfinity);
    even = maximum(odd, maximum(even, load<kLanes>(x + whole - kLanes)));
    for (Index i = 0; i + kLanes < whole; i += 2 * kLanes) {
      even = maximum(even, load<kLanes>(x + i));
      odd = maximum(odd, load<kLanes>(x + i + kLanes));
    }
    even = maximum(even, odd);
    float top = -kInfinity;
    for (int i = 0; i < kLanes; ++i) top = std::max(top, even[i]);
    return splat<kLanes>(top);
  }

  // Sums bursts of vectors in float32 and the bursts in double, whatever the row's length.
  template <size_t K, class Term>
  JAXACT_INLINE Several<K> sum(Term term) const {
    Doubles<kLanes> totals[K] = {};
    Several<K> burst{};
    if (tail.fresh[kLanes - 1]) burst = term(tail);
    for (Index i = 0; i < whole; burst = {}) {
      for (Index stop = std::min(whole, i + kBurst * kLanes); i < stop; i += kLanes) {
        const Several<K> terms = term(Cursor{i, whole});
        unroll<K>([&](int k) JAXACT_INLINE { burst[k] += terms[k]; });
      }
      unroll<K>([&](int k) JAXACT_INLINE { totals[k] += Doubles<kLanes>::from(burst[k]); });
    }
    unroll<K>([&](int k)
                  JAXACT_INLINE { burst[k] = splat<kLanes>(static_cast<float>(totals[k].sum())); });
    return burst;
  }

  static F log1p(F x) { return splat<kLanes>(log_of_one_plus(x[0])); }

  Index whole;
  TailCursor tail;
};

// Short rows that were transposed to [length][kLanes], so that each lane has a row of its own.
struct ShortRows {
  // A longer row has enough vectors to repay reducing across their lanes.
  static constexpr Index kLongest = 64;

  template <class Visit>
  JAXACT_INLINE void each(Visit visit) const {
    for (Index i = 0; i < length; ++i) visit(Cursor{i * kLanes});
  }

  JAXACT_INLINE F max(const float* x) const {
    F top = splat<kLanes>(-kInfinity);
    each([&](Cursor at) JAXACT_INLINE { top = maximum(top, at.get(x, 0)); });
    return top;
  }

  template <size_t K, class Term>
  JAXACT_INLINE Several<K> sum(Term term) const {
    Several<K> totals{};
    for (Index i = 0; i < length;) {
      Several<K> burst{};
      for (Index stop = std::min(length, i + kBurst); i < stop; ++i) {
        const Several<K> terms = term(Cursor{i * kLanes});
        unroll<K>([&](int k) JAXACT_INLINE { burst[k] += terms[k]; });
      }
      unroll<K>([&](int k) JAXACT_INLINE { totals[k] += burst[k]; });
    }
    return totals;
  }

  static F log1p(F x) {
    for (int i = 0; i < kLanes; ++i) x[i] = log_of_one_plus(x[i]);
    return x;
  }

  Index length;
};

struct Forward {
  static constexpr int kOperands = 1;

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
      const F log_total = Rows::log1p(maximum(one, ties) - 1 + rest);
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
    } else if (rows.tail.offset + kLanes <= kRoom) {
      kept = room;
      store(room + rows.tail.offset, F{});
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

template <class T, class Op>
void run_short_rows(const Op& op, const T* const* data, T* out, Index length, Range rows) {
  const Index stop = rows.stop;
  float blocks[Op::kOperands + 1][ShortRows::kLongest * kLanes];
  const float* operands[Op::kOperands];
  for (Index row = rows.start; row < stop; row += kLanes) {
    for (int k = 0; k < Op::kOperands; ++k) {
      operands[k] = blocks[k];
      if constexpr (std::is_same_v<T, float>) {
        if (row + kLanes <= stop) {
          transpose_matrix(data[k] + row * length, kLanes, length, length, blocks[k], kLanes);
          continue;
        }
      }
      for (Index lane = 0; lane < kLanes; ++lane) {
        const T* from = data[k] + std::min(row + lane, stop - 1) * length;
        for (Index i = 0; i < length; ++i) blocks[k][i * kLanes + lane] = load<1>(from + i)[0];
      }
    }
    float* result = blocks[Op::kOperands];
    op(ShortRows{length}, operands, result);
    const Index count = std::min<Index>(kLanes, stop - row);
    if constexpr (std::is_same_v<T, float>) {
      transpose_matrix(result, length, count, kLanes, out + row * length, length);
      continue;
    }
    for (Index lane = 0; lane < count; ++lane) {
      T* to = out + (row + lane) * length;
      for (Index i = 0; i < length; ++i) store(to + i, load<1>(result + i * kLanes + lane));
    }
  }
}

template <class T, class Op>
void plan_rows(Attributes& attributes, Plan& plan) {
  const Index rows = attributes.integer("rows"), length = attributes.integer("length");
  const bool log = attributes.flag("log");
  const Index elements = product({rows, length});
  std::array<Operand<T>, Op::kOperands> operands;
  for (Operand<T>& operand : operands) operand = plan.operand<T>(elements);
  const auto scale = plan.operand<float>(1);
  const auto result = plan.result<T>(elements);

  // An exponential costs about as much again as moving its value.
  plan.add_stage(task_count(rows, 2 * elements), [=](const Task& task) {
    const Op op{.log = log, .inverse_temperature = *task[scale]};
    const Range own = task.share(rows);
    const T* data[Op::kOperands];
    if (length <= ShortRows::kLongest) {
      for (int k = 0; k < Op::kOperands; ++k) data[k] = task[operands[k]];
      return run_short_rows(op, data, task[result], length, own);
    }
    const LongRow walker(length);
    for (Index row = own.start; row < own.stop; ++row) {
      for (int k = 0; k < Op::kOperands; ++k) data[k] = task[operands[k]] + row * length;
      op(walker, data, task[result] + row * length);
    }
  });
}

// (x, scale) -> y
void plan_softmax(Attributes& attributes, Plan& plan) {
  with_element_type(attributes,
                    [&](auto element) { plan_rows<decltype(element), Forward>(attributes, plan); });
}

const Kernel kSoftmax("softmax", plan_softmax);
// (dy, y, scale) -> dx, in float32
const Kernel kSoftmaxGrad("softmax_grad", plan_rows<float, Gradient>);

}  // namespace
}  // namespace jaxact
