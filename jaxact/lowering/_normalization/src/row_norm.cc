// Layer and RMS normalisation of contiguous rows.

#include "row_norm.h"

#include "prescale.h"

namespace jaxact::normalization {
namespace {

constexpr int kBatch = kLanes / 2;  // The rows whose statistics fill a vector of doubles.
using Reals = Vector<double, kBatch>;

// The sum of `x - origin` and of its square. As in moments.cc, doubles and an origin within the row
// keep the variance from cancelling, overflowing or underflowing. Meanwhile fetches the row of y.
template <bool Centered, class T>
JAXACT_INLINE inline Totals sum_row(const T* x, const RowWalk& walk, float origin, T* y) {
  Sums<kLanes> sums{};
  walk.each([&](Index i, auto once) JAXACT_INLINE {
    __builtin_prefetch(y + i, 1);
    auto d = Doubles<kLanes>::from(once(load<kLanes>(x + i), origin));
    if constexpr (Centered) {
      d = d - Doubles<kLanes>::filled(origin);
      sums.a += d;
    }
    sums.b += d * d;
  });
  return sums.totals();
}

// The standardizers of a batch of rows, from the totals of each.
JAXACT_INLINE inline StandardizerOf<Floats<kBatch>> from_totals(Reals sum, Reals squares,
                                                                Reals origin, Index length,
                                                                double eps) {
  auto rounded = [](Reals v) JAXACT_INLINE { return __builtin_convertvector(v, Floats<kBatch>); };
  const double inverse_length = 1.0 / length;
  const Reals shift = sum * inverse_length;
  Reals spread = maximum(squares * inverse_length - shift * shift, Reals{}) + eps;
  for (int i = 0; i < kBatch; ++i) spread[i] = std::sqrt(spread[i]);
  const Reals center = __builtin_convertvector(rounded(origin + shift), Reals);
  const Reals prescale = prescale_for(spread, center);
  // With eps = 0, a constant row has nothing to scale.
  const Reals slope = spread == 0 ? Reals{} : 1 / (spread * prescale);
  const Reals center_error = (origin - center + shift) * prescale;
  return {rounded(prescale), rounded(center), rounded(slope), rounded(-center_error * slope)};
}

struct Parameters {
  double eps;
  const float *scale, *bias;
};

// Normalises up to kBatch rows.
template <bool Centered, class T>
JAXACT_INLINE inline auto normalize(const T* x, Index count, const RowWalk& walk,
                                    const Parameters p, T* y) {
  const Index length = walk.length;
  Reals sum{}, squares{}, origins{};
  for (Index row = 0; row < count; ++row) {
    const float origin = Centered ? load<1>(x + row * length)[0] : 0;
    const Totals totals = sum_row<Centered>(x + row * length, walk, origin, y + row * length);
    sum[row] = totals.a, squares[row] = totals.b, origins[row] = origin;
  }
  const auto all = from_totals(sum, squares, origins, length, p.eps);
  for (Index row = 0; row < count; ++row, x += length, y += length) {
    const Standardizer standardize{all.prescale[row], all.center[row], all.slope[row],
                                   all.intercept[row]};
    walk.each([&](Index i, auto) JAXACT_INLINE {
      __builtin_prefetch(x + count * length + i);
      const Floats<kLanes> scaled = standardize(load<kLanes>(x + i)) * load<kLanes>(p.scale + i);
      if constexpr (Centered) {
        store(y + i, scaled + load<kLanes>(p.bias + i));
      } else {
        store(y + i, scaled);
      }
    });
  }
  return all;
}

JAXACT_INLINE inline Floats<kLanes> join(Floats<kBatch> low, Floats<kBatch> high) {
  Floats<kLanes> whole;
  for (int i = 0; i < kBatch; ++i) whole[i] = low[i], whole[kBatch + i] = high[i];
  return whole;
}

// The same for short rows, in place.
template <bool Centered>
Standardizers normalize(Columns& x, Index length, const Parameters p) {
  const auto origin = Doubles<kLanes>::from(Centered ? x[0] : Floats<kLanes>{});
  Sums<kLanes> sums{};
  for (Index i = 0; i < length; ++i) {
    const auto d = Doubles<kLanes>::from(x[i]) - origin;
    if constexpr (Centered) sums.a += d;
    sums.b += d * d;
  }
  const auto low = from_totals(sums.a.low, sums.b.low, origin.low, length, p.eps);
  const auto high = from_totals(sums.a.high, sums.b.high, origin.high, length, p.eps);
  const Standardizers standardize{join(low.prescale, high.prescale), join(low.center, high.center),
                                  join(low.slope, high.slope), join(low.intercept, high.intercept)};
  for (Index i = 0; i < length; ++i) {
    const Floats<kLanes> scaled = standardize(x[i]) * p.scale[i];
    x.set(i, Centered ? scaled + p.bias[i] : scaled);
  }
  return standardize;
}

template <bool Centered, class T>
void plan_rows(const RowShape& shape, bool save, Plan& plan) {
  const Index length = shape.length;
  const auto x = plan.operand<T>(shape.elements);
  const auto eps = plan.operand<float>(1);
  const auto scale = plan.operand<float>(length);
  const auto bias = Centered ? plan.operand<float>(length) : Operand<float>{};
  const auto y = plan.result<T>(shape.elements);
  auto saved = [&] { return save ? plan.result<float>(shape.rows) : Result<float>{}; };
  const auto prescale = saved(), center = saved(), slope = saved(), intercept = saved();

  plan.add_stage(task_count(shape.rows, shape.elements), [=](const Task& task) {
    const Range rows = task.share(shape.rows);
    const Parameters parameters{*task[eps], task[scale], Centered ? task[bias] : nullptr};
    auto keep = [&](const auto& standardizers, Index row, Index count) {
      for (Index i = 0; save && i < count; ++i) {
        task[prescale][row + i] = standardizers.prescale[i];
        task[center][row + i] = standardizers.center[i];
        task[slope][row + i] = standardizers.slope[i];
        task[intercept][row + i] = standardizers.intercept[i];
      }
    };
    if (length < kShortRow) {
      Columns columns;
      for (Index row = rows.start; row < rows.stop; row += kLanes) {
        const Index count = std::min<Index>(kLanes, rows.stop - row);
        columns.read(task[x] + row * length, count, length);
        keep(normalize<Centered>(columns, length, parameters), row, count);
        columns.write(task[y] + row * length, count, length);
      }
      return;
    }
    // A batch stays in the L1 cache, together with its results and the next one.
    constexpr Index kCachedValues = kL1Floats / 4;
    const Index batch = std::clamp<Index>(kCachedValues / length, 1, kBatch);
    const RowWalk walk(length);
    for (Index row = rows.start; row < rows.stop; row += batch) {
      const Index count = std::min(batch, rows.stop - row), at = row * length;
      keep(normalize<Centered>(task[x] + at, count, walk, parameters, task[y] + at), row, count);
    }
  });
}

void plan_row_norm(Attributes& attributes, Plan& plan) {
  const RowShape shape(attributes);
  const bool save = attributes.flag("save");
  with_element_type(attributes, [&](auto element) {
    using T = decltype(element);
    (shape.centered ? plan_rows<true, T> : plan_rows<false, T>)(shape, save, plan);
  });
}

const Kernel kRowNorm("row_norm", plan_row_norm);

}  // namespace
}  // namespace jaxact::normalization
