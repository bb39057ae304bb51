// The shapes and operands that the kernels of attention share, and which keys each query sees.
#pragma once

#include <optional>

#include "_native/src/exponential.h"

namespace jaxact::attention {

// An operand in float32 or bfloat16. Only the loops that copy it depend on which.
class FloatOperand {
 public:
  FloatOperand() = default;
  FloatOperand(Plan& plan, Index elements, bool bfloat16)
      : index_(bfloat16 ? plan.operand<Bf16>(elements).index : plan.operand<float>(elements).index),
        bfloat16_(bfloat16) {}

  // Calls `f` with a pointer to the data.
  template <class Visit>
  JAXACT_INLINE void visit(const Task& task, Visit f) const {
    if (bfloat16_) {
      f(task[Operand<Bf16>{index_}]);
    } else {
      f(task[Operand<float>{index_}]);
    }
  }

  JAXACT_INLINE void read(const Task& task, Index offset, Index count, float* to) const {
    visit(task, [&](auto* data) JAXACT_INLINE { convert(data + offset, count, to); });
  }

 private:
  size_t index_ = 0;
  bool bfloat16_ = false;
};

// Where the entries of a bias or a mask lie. It broadcasts against (*batch, heads, queries, keys).
class Broadcast {
 public:
  Broadcast(const Index* shape, const std::vector<Index>& full)
      : full_(full), strides_(full.size()) {
    for (size_t axis = full.size(); axis-- > 0;) {
      require(shape[axis] == 1 || shape[axis] == full[axis], "an operand does not broadcast");
      strides_[axis] = shape[axis] == 1 ? 0 : elements_;
      elements_ = product({elements_, shape[axis]});
    }
  }

  Index elements() const { return elements_; }
  Index head_stride() const { return strides_.end()[-3]; }
  Index query_stride() const { return strides_.end()[-2]; }
  Index key_stride() const { return strides_.end()[-1]; }

  // Of an example's first entry.
  Index offset(Index example) const {
    Index offset = 0;
    for (size_t axis = full_.size() - 3; axis-- > 0; example /= full_[axis]) {
      offset += example % full_[axis] * strides_[axis];
    }
    return offset;
  }

 private:
  std::vector<Index> full_, strides_;
  Index elements_ = 1;
};

// One query of one head.
struct Row {
  Index index;       // Among the rows of (examples, queries, heads).
  Range keys;        // Those that the window and the lengths leave it.
  Index bias, mask;  // The offsets of its first key's entries.
};

// The operands are (query, key, value, query lengths, key lengths, bias if any, mask if any).
// The query is (examples, queries, heads, width) and the key (examples, keys, key_heads, width).
struct Problem {
  Problem(Attributes& attributes, Plan& plan) {
    const Index rank = attributes.integer("rank", 3, 64);
    const Index* sizes = attributes.integers("scores", rank);
    const std::vector<Index> scores(sizes, sizes + rank);
    for (Index axis = 0; axis < rank - 3; ++axis) examples = product({examples, sizes[axis]});
    heads = sizes[rank - 3];
    queries = sizes[rank - 2];
    keys = sizes[rank - 1];
    require(keys <= std::numeric_limits<int32_t>::max(), "there are too many keys");
    key_heads = attributes.integer("key_heads");
    require(heads % key_heads == 0, "the key's heads do not divide the query's");
    group = heads / key_heads;
    width = attributes.integer("width");
    value_width = attributes.integer("value_width");
    left = attributes.integer("left", -Attributes::kLargest);
    right = attributes.integer("right", -Attributes::kLargest);
    scale = attributes.real("scale");
    rows = product({examples, queries, heads});
    key_rows = product({examples, keys, key_heads});

    bfloat16 = attributes.flag("bfloat16");
    query = FloatOperand(plan, product({rows, width}), bfloat16);
    key = FloatOperand(plan, product({key_rows, width}), bfloat16);
    value = FloatOperand(plan, product({key_rows, value_width}), bfloat16);
    query_lengths = plan.operand<int32_t>(examples);
    key_lengths = plan.operand<int32_t>(examples);
    if (attributes.has("bias")) {
      bias_layout.emplace(attributes.integers("bias", rank), scores);
      bias = plan.operand<float>(bias_layout->elements());
    }
    if (attributes.has("mask")) {
      mask_layout.emplace(attributes.integers("mask", rank), scores);
      mask = plan.operand<Bool>(mask_layout->elements());
    }
  }

  Index key_row(Index example, Index position, Index key_head) const {
    return (example * keys + position) * key_heads + key_head;
  }

  Index examples = 1, queries, keys, heads, key_heads, group, width, value_width, rows, key_rows;
  Index left, right;  // Query t sees the keys from t - left to t + right.
  float scale;
  bool bfloat16;
  FloatOperand query, key, value;
  Operand<int32_t> query_lengths, key_lengths;
  std::optional<Broadcast> bias_layout, mask_layout;
  Operand<float> bias{};
  Operand<Bool> mask{};
};

// The rows of one example.
class Example {
 public:
  Example(const Problem& problem, const Task& task, Index index)
      : problem_(problem),
        index_(index),
        queries_(task[problem.query_lengths][index]),
        keys_(std::min<Index>(task[problem.key_lengths][index], problem.keys)),
        bias_(problem.bias_layout ? problem.bias_layout->offset(index) : 0),
        mask_(problem.mask_layout ? problem.mask_layout->offset(index) : 0) {}

  Row row(Index position, Index head) const {
    const Problem& p = problem_;
    const Range window{std::max<Index>(position - p.left, 0),
                       std::min(position + p.right + 1, keys_)};
    auto within = [&](const std::optional<Broadcast>& layout) {
      return layout ? head * layout->head_stride() + position * layout->query_stride() : 0;
    };
    return {.index = (index_ * p.queries + position) * p.heads + head,
            .keys = position < queries_ && window.size() > 0 ? window : Range{0, 0},
            .bias = bias_ + within(p.bias_layout),
            .mask = mask_ + within(p.mask_layout)};
  }

 private:
  const Problem& problem_;
  Index index_, queries_, keys_, bias_, mask_;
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

// What a row adds to its scores with some keys: the bias, or -inf where the mask is false.
inline void read_terms(const Problem& p, const Task& task, const Row& row, Range keys,
                       float* __restrict terms) {
  const Index count = keys.size();
  if (p.bias_layout && p.bias_layout->key_stride()) {
    convert(task[p.bias] + row.bias + keys.start, count, terms);
  } else {
    std::fill_n(terms, count, p.bias_layout ? task[p.bias][row.bias] : 0.f);
  }
  if (!p.mask_layout) return;
  const Bool* __restrict mask = task[p.mask] + row.mask;
  if (p.mask_layout->key_stride()) {
    for (Index i = 0; i < count; ++i) terms[i] = mask[keys.start + i] ? terms[i] : -kInfinity;
  } else if (!*mask) {
    std::fill_n(terms, count, -kInfinity);
  }
}

}  // namespace jaxact::attention
