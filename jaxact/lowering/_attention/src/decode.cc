// Attention for so few queries that a panel would be mostly empty, as when generating text. The
// time goes to reading the keys and values, so they are read in place and in order.
//
// One stage finds the keys that each row sees. Those are split into spans. A second stage attends
// to each span alone, and a third merges them.

#include <memory>

#include "problem.h"

namespace jaxact::attention {
namespace {

constexpr Index kSpan = 128;
// How far the prefetches lead the reads, at least.
constexpr Index kBytesAhead = 4096;

// The products of a query with N keys that lie `stride` apart.
template <int N, class T>
JAXACT_INLINE inline void write_products(const float* query, const T* keys, Index stride,
                                         Index width, float* products) {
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
  store(products, sum_each(sums) + load<N>(rest));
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

// The spans in which some keys lie.
Range spans_of(Range keys) {
  return keys.size() > 0 ? Range{keys.start / kSpan, ceil_div(keys.stop, kSpan)} : Range{0, 0};
}

class Decode {
 public:
  Decode(Attributes& attributes, Plan& plan)
      : p_(attributes, plan),
        rows_(p_.queries * p_.heads),
        spans_(ceil_div(p_.keys, kSpan)),
        outputs_(p_, plan),
        described_(plan.shared_scratch<Row>(p_.rows)),
        seen_spans_(plan.shared_scratch<Range>(p_.examples)),
        sums_(plan.shared_scratch<float>(product({p_.rows, spans_, p_.value_width}))),
        tops_(plan.shared_scratch<float>(product({p_.rows, spans_}))),
        totals_(plan.shared_scratch<float>(product({p_.rows, spans_}))),
        queries_(plan.worker_scratch<float>(product({rows_, p_.width}))),
        scores_(plan.worker_scratch<float>(product({rows_, kSpan}))),
        terms_(plan.worker_scratch<float>(product({rows_, kSpan}))) {
    require(!p_.has_dropout(), "this kernel has no dropout");
  }

  void add_stages(Plan& plan) const {
    const auto self = std::make_shared<const Decode>(*this);
    const Index scanned = p_.bias || p_.mask ? p_.examples * p_.keys : 0;
    plan.add_stage(task_count(p_.examples, scanned), [self](const Task& t) { self->describe(t); });
    // Most of a cache may be unseen, and empty tasks are not free.
    constexpr Index kTasksPerThread = 8;
    const Index work = product({p_.rows, p_.keys, p_.width + p_.value_width});
    plan.add_stage(task_count(std::min(p_.examples * spans_, kTasksPerThread * plan.threads), work),
                   [self](const Task& task) { self->attend_to_share(task); });
    plan.add_stage(task_count(p_.rows, p_.rows * spans_ * p_.value_width),
                   [self](const Task& task) {
                     const Range own = task.share(self->p_.rows);
                     for (Index row = own.start; row < own.stop; ++row) self->merge(task, row);
                   });
  }

 private:
  void describe(const Task& task) const {
    const Range own = task.share(p_.examples);
    for (Index index = own.start; index < own.stop; ++index) {
      Example example(p_, task, index);
      Row* rows = task[described_] + index * rows_;
      Range seen{0, 0};
      for (Index i = 0; i < rows_; ++i) {
        rows[i] = example.row(i / p_.heads, i % p_.heads);
        seen = hull(seen, rows[i].keys);
      }
      task[seen_spans_][index] = spans_of(seen);
    }
  }

  void attend_to_share(const Task& task) const {
    const Range* seen = task[seen_spans_];
    Index all = 0;
    for (Index example = 0; example < p_.examples; ++example) all += seen[example].size();
    const Range own = task.share(all);
    for (Index example = 0, before = 0; before < own.stop; before += seen[example++].size()) {
      const Range items = overlap(own, {before, before + seen[example].size()});
      for (Index i = items.start; i < items.stop; ++i) {
        attend(task, example, seen[example].start + i - before);
      }
    }
  }

  void attend(const Task& task, Index example, Index span) const {
    const Index item = example * spans_ + span, start = span * kSpan;
    const Range seen = write_terms(task, example, {start, start + kSpan});
    const Index width = p_.width, value_width = p_.value_width;
    float *queries = task[queries_], *scores = task[scores_];
    float* sums = task[sums_] + item * rows_ * value_width;

    p_.query.read(task, example * rows_ * width, rows_ * width, p_.scale, queries);
    std::fill_n(scores, rows_ * kSpan, 0.f);
    p_.key.visit(task, [&](auto* keys) JAXACT_INLINE {
      for_each_run(example, seen, keys, width,
                   [&](auto count, Index row, Index key, auto* run, Index stride) JAXACT_INLINE {
                     write_products<count>(queries + row * width, run, stride, width,
                                           scores + row * kSpan + key - start);
                   });
    });
    for (Index row = 0; row < rows_; ++row) {
      exponentiate(scores + row * kSpan, task[terms_] + row * kSpan,
                   task[tops_][item * rows_ + row], task[totals_][item * rows_ + row]);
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

  // Gives the keys of the span that any row sees.
  Range write_terms(const Task& task, Index example, Range span) const {
    std::fill_n(task[terms_], rows_ * kSpan, -kInfinity);
    Range seen{0, 0};
    for (Index i = 0; i < rows_; ++i) {
      const Row& row = task[described_][example * rows_ + i];
      Range keys = overlap(row.keys, span);
      if (keys.size() == 0) continue;
      float* own = task[terms_] + i * kSpan;
      read_terms(p_, row, keys, own + keys.start - span.start);
      // A mask may leave a gap, as between the first tokens and a sliding window.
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

  // Turns a row's products into weights that are relative to its top in this span.
  void exponentiate(float* scores, const float* terms, float& top, float& total) const {
    F tops = splat<kLanes>(kLeastTop), totals{};
    for (Index i = 0; i < kSpan; i += kLanes) {
      const F product = load<kLanes>(scores + i);
      const F capped = p_.soft_cap ? (*p_.soft_cap)(product).value : product;
      const F score = with_term(capped, load<kLanes>(terms + i));
      store(scores + i, score);
      tops = maximum(tops, score);
    }
    top = greatest_lane(tops);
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
    const Range spans = spans_of(task[described_][row].keys);
    const Index first = (row / rows_ * spans_ + spans.start) * rows_ + row % rows_;
    const Index stop = first + spans.size() * rows_;
    auto shrunk = [](float from, float to) {
      return exp_nonpositive(below(splat<kLanes>(from), splat<kLanes>(to)))[0];
    };
    const Normalizer sink = Normalizer::of_sinks(splat<kLanes>(task[described_][row].sink));
    float top = sink.top[0];
    for (Index i = first; i < stop; i += rows_) top = std::max(top, task[tops_][i]);
    float total = sink.total[0] * shrunk(sink.top[0], top);
    float* y = task[outputs_.y] + row * width;
    std::fill_n(y, width, 0.f);
    for (Index i = first; i < stop; i += rows_) {
      const float shrink = shrunk(task[tops_][i], top);
      total += shrink * task[totals_][i];
      add_rows<1>(&shrink, task[sums_] + i * width, 0, width, y);
    }
    const float inverse = inverse_of_total(total);
    for (Index i = 0; i < width; ++i) y[i] *= inverse;
    task[outputs_.top][row] = top;
    task[outputs_.total][row] = total;
  }

  Problem p_;
  Index rows_, spans_;  // Of one example.
  Outputs outputs_;
  SharedScratch<Row> described_;
  SharedScratch<Range> seen_spans_;            // Of each example.
  SharedScratch<float> sums_, tops_, totals_;  // [example][span][row]
  WorkerScratch<float> queries_, scores_, terms_;
};

// (*operands) -> (y, top, total), all in float32
void plan_decode(Attributes& attributes, Plan& plan) { Decode(attributes, plan).add_stages(plan); }

const Kernel kDecode("attention_decode", plan_decode);

}  // namespace
}  // namespace jaxact::attention
