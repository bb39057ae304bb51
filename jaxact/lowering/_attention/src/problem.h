// The shapes and operands that the kernels of attention share, and which keys each query sees.
#pragma once

#include <optional>

#include "operands.h"
#include "scores.h"

namespace jaxact::attention {

// The operands are those of `Operands` in shapes/_attention.py. The query is
// (examples, queries, heads, width), and the key (examples, keys, key_heads, width).
struct Problem {
  Problem(Attributes& attributes, Plan& plan);

  Index key_row(Index example, Index position, Index key_head) const {
    return (example * keys + position) * key_heads + key_head;
  }

  // Such a call takes the time of reading its keys and values, so it must read none in vain.
  bool has_few_queries() const { return queries <= 16; }
  bool has_dropout() const { return dropout || kept; }

  Index examples = 1, queries, keys, heads, key_heads, group, width, value_width, rows, key_rows;
  Index left, right;  // Query t sees at most the keys from t - left to t + right.
  float scale;
  std::optional<SoftCap> soft_cap;
  std::optional<Dropout> dropout;
  FloatOperand query, key, value;
  Broadcast<float> bias, sinks;
  Broadcast<Bool> mask, kept;
  Broadcast<int32_t> starts, stops, seeds;
};

// The results of a forward pass. A row's weights are exp(score - top) / total.
struct Outputs {
  Outputs(const Problem& p, Plan& plan)
      : y(plan.result<float>(product({p.rows, p.value_width}))),
        top(plan.result<float>(p.rows)),
        total(plan.result<float>(p.rows)) {}

  Result<float> y, top, total;
};

// One query of one head.
struct Row {
  Index index;  // Among the rows of (examples, queries, heads).
  Range keys;   // It sees no others.
  // Its entries for the first key, or null.
  const float* bias;
  const Bool *mask, *kept;
  float sink;
  uint32_t seed;
};

// The rows of one example.
class Example {
 public:
  Example(const Problem& p, const Task& task, Index index);

  // With few queries, its keys are also without those at either end that the mask or the bias
  // hides.
  Row row(Index position, Index head);

 private:
  const Problem& p_;
  Index index_;
  Entries<float> bias_, sinks_;
  Entries<Bool> mask_, kept_;
  Entries<int32_t> starts_, stops_, seeds_;
  // The last row that was trimmed, and its keys after that. Most heads have the same.
  Row last_{};
  Range trimmed_{0, 0};
};

inline Range overlap(Range a, Range b) {
  const Index start = std::max(a.start, b.start);
  return {start, std::max(start, std::min(a.stop, b.stop))};
}

// The least range that holds both.
inline Range hull(Range a, Range b) {
  if (a.size() == 0 || b.size() == 0) return a.size() == 0 ? b : a;
  return {std::min(a.start, b.start), std::max(a.stop, b.stop)};
}

// A row's terms for some keys: the bias, or -inf where the mask is false.
inline void read_terms(const Problem& p, const Row& row, Range keys, float* __restrict terms) {
  const Index count = keys.size();
  if (p.bias.differs_by_key()) {
    convert(row.bias + keys.start, count, terms);
  } else {
    std::fill_n(terms, count, row.bias ? *row.bias : 0.f);
  }
  const Bool* __restrict mask = row.mask;
  if (p.mask.differs_by_key()) {
    for (Index i = 0; i < count; ++i) terms[i] = mask[keys.start + i] ? terms[i] : -kInfinity;
  } else if (mask && !*mask) {
    std::fill_n(terms, count, -kInfinity);
  }
}

}  // namespace jaxact::attention
