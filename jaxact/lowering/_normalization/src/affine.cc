// The affine map `(x - center) * prescale * slope + intercept`, and an activation after it. The
// data has the axes of reduce.h, and each coefficient is [outer][kept].

#include "_activations/src/epilogue.h"
#include "_native/src/reduce.h"

namespace jaxact::normalization {
namespace {

// This many values are mapped, activated and stored before the next.
constexpr Index kChunk = 1536;
// From this length on, a run of values with the same coefficients fills a few vectors.
constexpr Index kLongRun = 48;

struct Coefficients {
  const float *prescale, *center, *slope, *intercept;
};

// `Across` says that each value has coefficients of its own.
template <bool Across, class T>
JAXACT_INLINE inline void map_run(const T* x, Index count, const Coefficients c, Index first,
                                  const Epilogue activation, float* y) {
  auto map = [&](auto lanes, Index i) JAXACT_INLINE {
    constexpr int N = decltype(lanes)::value;
    auto get = [&](const float* from) JAXACT_INLINE {
      return Across ? load<N>(from + first + i) : splat<N>(from[first]);
    };
    const Floats<N> u = load<N>(x + i) * get(c.prescale) - get(c.center) * get(c.prescale);
    store(y + i, activation.clamp(u * get(c.slope) + get(c.intercept)));
  };
  if (count < kLanes) return for_each_tile<4, 1>(count, map);
  for_each_vector<kLanes>(count, [&](Index i) JAXACT_INLINE { map(Constant<kLanes>{}, i); });
}

// Writes one example's coefficients for each of its first `length` values.
Coefficients spread(const Coefficients& c, const Reduction& r, Index example, Index length,
                    float* table) {
  const Index period = r.kept * r.inner;
  float* to = table;
  for (const float* from : {c.prescale, c.center, c.slope, c.intercept}) {
    for (Index k = 0; k < r.kept; ++k) {
      std::fill_n(to + k * r.inner, r.inner, from[example * r.kept + k]);
    }
    for (Index i = period; i < length; i += period) std::copy_n(to, period, to + i);
    to += length;
  }
  return {table, table + length, table + 2 * length, table + 3 * length};
}

template <class T>
void plan_affine(Attributes& attributes, Plan& plan) {
  constexpr Index kLeastTable = 256;

  const Reduction r(attributes);
  const Epilogue activation = read_activation(attributes);
  const auto x = plan.operand<T>(r.elements);
  const auto prescale = plan.operand<float>(r.outputs), center = plan.operand<float>(r.outputs);
  const auto slope = plan.operand<float>(r.outputs), intercept = plan.operand<float>(r.outputs);
  const auto y = plan.result<T>(r.elements);
  const Index period = r.kept * r.inner, per_example = r.rows * period;
  const bool across = r.inner < kLongRun;
  const Index length = across ? std::min(r.rows, ceil_div(kLeastTable, period)) * period : 0;
  const auto table = plan.worker_scratch<float>(product({4, length}));
  const Index chunks = ceil_div(r.elements, kChunk);

  plan.add_stage(task_count(chunks, r.elements), [=](const Task& task) {
    const Coefficients given{task[prescale], task[center], task[slope], task[intercept]};
    Coefficients per_value{};
    Index example = -1;
    alignas(kCacheLineBytes) float buffer[kChunk];
    const Range own = task.share(chunks);
    for (Index chunk = own.start; chunk < own.stop; ++chunk) {
      const Index start = chunk * kChunk, stop = std::min(start + kChunk, r.elements);
      float* values = buffer;
      if constexpr (std::is_same_v<T, float>) values = task[y] + start;
      for (Index i = start, count; i < stop; i += count) {
        const Index within = i % per_example;
        if (across) {
          if (example != i / per_example) {
            example = i / per_example;
            per_value = spread(given, r, example, length, task[table]);
          }
          count = std::min({stop - i, length - within % length, per_example - within});
          map_run<true>(task[x] + i, count, per_value, within % length, activation,
                        values + (i - start));
        } else {
          count = std::min(stop - i, r.inner - within % r.inner);
          map_run<false>(task[x] + i, count, given,
                         i / per_example * r.kept + within % period / r.inner, activation,
                         values + (i - start));
        }
      }
      activation.finish(values, stop - start);
      if constexpr (!std::is_same_v<T, float>) convert(values, stop - start, task[y] + start);
    }
  });
}

const Kernel kAffine("affine", plan_by_type<plan_affine<float>, plan_affine<Bf16>>);

}  // namespace
}  // namespace jaxact::normalization
