// Attention for so few queries that a panel would be mostly empty, as when generating text. The
// time goes to reading the keys and values, so they are read in place and in order.
//
// The keys are split into spans. One stage attends to each span alone, and a second merges them.

#include "problem.h"

namespace jaxact::attention {
namespace {

constexpr Index kSpan = 128;
// How far the prefetches lead the reads, at least.
constexpr Index kBytesAhead = 4096;

template <class V>
JAXACT_INLINE inline Floats<4> folded_to_four(V v) {
  constexpr int kHalf = sizeof(V) / sizeof(float) / 2;
  if constexpr (kHalf == 2) {
    return v;
  } else {
    Floats<kHalf> low, high;
    for (int i = 0; i < kHalf; ++i) {
      low[i] = v[i];
      high[i] = v[kHalf + i];
    }
    return folded_to_four(low + high);
  }
}

// The sum of each vector's lanes.
template <int N>
JAXACT_INLINE inline Floats<N> sum_each(const F* vectors) {
  if constexpr (N == 1) {
    return splat<1>(sum_lanes(vectors[0]));
  } else {
    static_assert(N == 4);
    using Four = Floats<4>;
    Four parts[4];
    unroll<4>([&](int n) JAXACT_INLINE { parts[n] = folded_to_four(vectors[n]); });
    auto add_halves = [](Four a, Four b) JAXACT_INLINE {
      constexpr auto kLaneNumbers = std::make_integer_sequence<int, 4>{};
      return zip<0>(a, b, kLaneNumbers) + zip<2>(a, b, kLaneNumbers);
    };
    return add_halves(add_halves(parts[0], parts[2]), add_halves(parts[1], parts[3]));
  }
}

// Adds to N scores the products of a query with keys that lie `stride` apart. -inf stays.
template <int N, class T>
JAXACT_INLINE inline void add_scores(const float* query, const T* keys, Index stride, Index width,
                                     float* scores) {
  F sums[N] = {};
  float rest[N] = {};
  for_each_tile<kLanes, 1>(width, [&](auto lanes, Index i) JAXACT_INLINE {
    const auto factor = load<lanes>(query + i);
    unroll<N>([&](int n) JAXACT_INLINE {
      if constexpr (lanes == kLanes) {
        sums[n] += factor * load<kLanes>(keys + n * stride + i);
      } else {
        rest[n] += factor[0] * load<1>(keys + n * stride + i)[0];
      }
    });
  });
  const Floats<N> terms = load<N>(scores), products = sum_each<N>(sums) + load<N>(rest);
  store(scores, terms == -kInfinity ? terms : terms + products);
}

// Adds N weighted rows that lie `stride` apart to `sum`.
template <int N, class T>
JAXACT_INLINE inline void add_rows(const float* weights, const T* rows, Index stride, Index width,
                                   float* __restrict sum) {
  for_each_tile<kLanes, 1>(width, [&](auto lanes, Index i) JAXACT_INLINE {
    auto total = load<lanes>(sum + i);
    unroll<N>([&](int n)
                  JAXACT_INLINE { total += weights[n] * load<lanes>(rows + n * stride + i); });
    store(sum + i, total);
  });
}

class Decode {
 public:
  Decode(Attributes& attributes, Plan& plan)
      : p_(attributes, plan),
        rows_(p_.queries * p_.heads),
        spans_(ceil_div(p_.keys, kSpan)),
        y_(plan.result<float>(product({p_.rows, p_.value_width}))),
        sums_(plan.shared_scratch<float>(product({p_.rows, spans_, p_.value_width}))),
        tops_(plan.shared_scratch<float>(product({p_.rows, spans_}))),
        totals_(plan.shared_scratch<float>(product({p_.rows, spans_}))),
        queries_(plan.worker_scratch<float>(product({rows_, p_.width}))),
        scores_(plan.worker_scratch<float>(product({rows_, kSpan}))) {}

  void add_stages(Plan& plan) const {
    const Index items = p_.examples * spans_;
    const Index work = product({p_.rows, p_.keys, p_.width + p_.value_width});
    plan.add_stage(task_count(items, work), [*this, items](const Task& task) {
      const Range own = task.share(items);
      for (Index item = own.start; item < own.stop; ++item) attend(task, item);
    });
    plan.add_stage(task_count(p_.rows, p_.rows * spans_ * p_.value_width),
                   [*this](const Task& task) {
                     const Range own = task.share(p_.rows);
                     for (Index row = own.start; row < own.stop; ++row) merge(task, row);
                   });
  }

 private:
  void attend(const Task& task, Index item) const {
    const Index example = item / spans_, start = item % spans_ * kSpan;
    const Range seen = start_scores(task, example, {start, start + kSpan});
    const Index width = p_.width, value_width = p_.value_width;
    float *queries = task[queries_], *scores = task[scores_];
    float* sums = task[sums_] + item * rows_ * value_width;

    p_.query.read(task, example * rows_ * width, rows_ * width, queries);
    for (Index i = 0; i < rows_ * width; ++i) queries[i] *= p_.scale;
    p_.key.visit(task, [&](auto* keys) JAXACT_INLINE {
      for_each_run(example, seen, keys, width,
                   [&](auto count, Index row, Index key, auto* run, Index stride) JAXACT_INLINE {
                     add_scores<count>(queries + row * width, run, stride, width,
                                       scores + row * kSpan + key - start);
                   });
    });
    for (Index row = 0; row < rows_; ++row) {
      exponentiate(scores + row * kSpan, task[tops_][item * rows_ + row],
                   task[totals_][item * rows_ + row]);
    }
    std::fill_n(sums, rows_ * value_width, 0.f);
    p_.value.visit(task, [&](auto* values) JAXACT_INLINE {
      for_each_run(example, seen, values, value_width,
                   [&](auto count, Index row, Index key, auto* run, Index stride) JAXACT_INLINE {
                     const float* weights = scores + row * kSpan + key - start;
                     float* sum = sums + row * value_width;
                     if (!any_lane<count>(load<count>(weights) == 0)) {
                       return add_rows<count>(weights, run, stride, value_width, sum);
                     }
                     for (int n = 0; n < count; ++n) {  // A weight of 0 hides its value.
                       if (weights[n] != 0)
                         add_rows<1>(weights + n, run + n * stride, 0, value_width, sum);
                     }
                   });
    });
  }

  // Sets each score to its bias, or to -inf if it is ruled out. Gives the keys that any row sees.
  Range start_scores(const Task& task, Index index, Range span) const {
    const Example example(p_, task, index);
    float* scores = task[scores_];
    std::fill_n(scores, rows_ * kSpan, -kInfinity);
    Range seen{0, 0};
    for (Index i = 0; i < rows_; ++i) {
      const Row row = example.row(i / p_.heads, i % p_.heads);
      Range keys = overlap(row.keys, span);
      if (keys.size() == 0) continue;
      float* own = scores + i * kSpan;
      read_terms(p_, task, row, keys, own + keys.start - span.start);
      // A mask hides the part of a cache that is still empty, which then need not be read.
      while (keys.size() > 0 && own[keys.stop - 1 - span.start] == -kInfinity) --keys.stop;
      seen = hull(seen, keys);
    }
    return seen;
  }

  // Goes through keys or values in runs of a few positions, and visits each run of each head with
  // every row that reads it: `visit(count, row, first key, its data, stride)`.
  template <class T, class Visit>
  JAXACT_INLINE void for_each_run(Index example, Range keys, const T* data, Index width,
                                  Visit visit) const {
    const Index heads = p_.heads, group = p_.group, rows = rows_, stride = p_.key_heads * width;
    data += p_.key_row(example, keys.start, 0) * width;
    const Index ahead = std::max<Index>(4 * stride, kBytesAhead / sizeof(T));
    for_each_tile<4, 1>(keys.size(), [&](auto count, Index done) JAXACT_INLINE {
      const T *run = data + done * stride, *next = run + ahead;
      for (Index head = 0; head < heads; head += group, run += width, next += count * width) {
        for (Index i = 0; i < count * width; i += kCacheLineBytes / sizeof(T))
          prefetch_to_l2(next + i);
        for (Index first = head; first < rows; first += heads) {
          for (Index row = first; row < first + group; ++row) {
            visit(count, row, keys.start + done, run, stride);
          }
        }
      }
    });
  }

  static void exponentiate(float* scores, float& top, float& total) {
    F tops = splat<kLanes>(kLeastTop), totals{};
    for (Index i = 0; i < kSpan; i += kLanes) tops = maximum(tops, load<kLanes>(scores + i));
    top = fold_lanes(tops, [](auto a, auto b) JAXACT_INLINE { return maximum(a, b); });
    tops = splat<kLanes>(top);
    for (Index i = 0; i < kSpan; i += kLanes) {
      const F weights = exp_nonpositive(below(load<kLanes>(scores + i), tops));
      store(scores + i, weights);
      totals += weights;
    }
    total = sum_lanes(totals);
  }

  void merge(const Task& task, Index row) const {
    const Index width = p_.value_width;
    const Index first = row / rows_ * spans_ * rows_ + row % rows_, stop = first + spans_ * rows_;
    float top = kLeastTop, total = 0;
    for (Index i = first; i < stop; i += rows_) top = std::max(top, task[tops_][i]);
    float* y = task[y_] + row * width;
    std::fill_n(y, width, 0.f);
    for (Index i = first; i < stop; i += rows_) {
      const F gap = below(splat<kLanes>(task[tops_][i]), splat<kLanes>(top));
      const float shrink = exp_nonpositive(gap)[0];
      total += shrink * task[totals_][i];
      add_rows<1>(&shrink, task[sums_] + i * width, 0, width, y);
    }
    const float inverse = 1 / std::max(total, 1.f);
    for (Index i = 0; i < width; ++i) y[i] *= inverse;
  }

  Problem p_;
  Index rows_, spans_;  // Of one example.
  Result<float> y_;
  SharedScratch<float> sums_, tops_, totals_;  // [example][span][row]
  WorkerScratch<float> queries_, scores_;
};

// (*operands) -> y, in float32
void plan_decode(Attributes& attributes, Plan& plan) { Decode(attributes, plan).add_stages(plan); }

const Kernel kDecode("attention_decode", plan_decode);

}  // namespace
}  // namespace jaxact::attention
