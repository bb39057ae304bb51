// The operands and the result of a dense layer's call: their places in the plan, and their layouts.
#pragma once

#include <optional>

#include "dense_grid.h"

namespace jaxact::linear {

using namespace matrix;

inline Type read_type(Attributes& attributes, const char* name, Type last) {
  return static_cast<Type>(attributes.integer(name, 0, static_cast<Index>(last)));
}

// An operand's place in the plan, and its layout.
struct StoredOperand {
  StoredOperand(Type type, bool terms_are_adjacent, Index lines, Index terms, Index layers,
                Plan& plan)
      : layout{nullptr, type, terms_are_adjacent ? terms : lines, terms_are_adjacent},
        count(product({lines, terms})),
        buffer(plan.operand(type, product({layers, count}))) {
    require(layout.pitch * bits_of(type) % 8 == 0, "a row must fill whole bytes");
  }

  Stored in(const Task& task, Index layer = 0) const {
    Stored own = layout;
    own.data = task[buffer] + layer * bytes_of(own.type, count);
    return own;
  }

  Stored layout;
  Index count;
  Operand<char> buffer;
};

// An operand that a call may leave out.
class Optional {
 public:
  Optional(bool is_given, Index count, Plan& plan) {
    if (is_given) operand_ = plan.operand<float>(count);
  }

  explicit operator bool() const { return operand_.has_value(); }
  const float* in(const Task& task, Index first = 0) const {
    return operand_ ? task[*operand_] + first : nullptr;
  }

 private:
  std::optional<Operand<float>> operand_;
};

// The scales or the zero points. They have the weights' layout, with a number for each block.
class BlockOperand {
 public:
  // `counts` are the blocks along the terms and along the columns, or 0 if there is no operand.
  BlockOperand(const Index* counts, const Sizes& sizes, const Stored& weights, const float* neutral,
               Plan& plan)
      : operand_(counts[0] > 0, product({counts[0], counts[1]}), plan) {
    require((counts[0] == 0) == (counts[1] == 0), "there are no blocks");
    const Index deep = std::max<Index>(counts[0], 1), wide = std::max<Index>(counts[1], 1);
    require(sizes.terms % deep == 0 && sizes.columns % wide == 0, "the blocks must be equal");
    layout = {
        .data = neutral,
        .terms = sizes.terms / deep,
        .columns = sizes.columns / wide,
        .term_stride = deep == 1                    ? 0
                       : weights.terms_are_adjacent ? 1
                                                    : wide,
        .column_stride = wide == 1                    ? 0
                         : weights.terms_are_adjacent ? deep
                                                      : 1,
    };
  }

  explicit operator bool() const { return static_cast<bool>(operand_); }
  BlockValues in(const Task& task) const {
    BlockValues own = layout;
    if (operand_) own.data = operand_.in(task);
    return own;
  }

  BlockValues layout;

 private:
  Optional operand_;
};

// What becomes of the finished sums.
class Ending {
 public:
  Ending(Attributes& attributes, const Sizes& sizes, Plan& plan)
      : columns_(sizes.columns),
        type_(read_type(attributes, "result_type", Type::kF16)),
        scale_(attributes.flag("scale"), columns_, plan),
        shift_(attributes.flag("shift"), columns_, plan),
        activation_(read_activation(attributes)),
        result_(plan.result(type_, product({sizes.rows, columns_}))) {}

  // Whether a block may be summed where it is to end up.
  bool holds_sums() const { return type_ == Type::kF32; }
  char* at(const Task& task, Index row, Index column) const {
    return task[result_] + bytes_of(type_, row * columns_ + column);
  }

  // Takes the sums of some rows and columns, and overwrites them.
  void finish(const Task& task, Range rows, Range columns, float* sums, Index pitch) const {
    const Index count = columns.size();
    if (scale_ || shift_ || activation_.low > -kInfinity || activation_.high < kInfinity) {
      for (Index r = 0; r < rows.size(); ++r) scale_and_clamp(task, columns, sums + r * pitch);
    }
    // Whole rows without gaps count as one.
    const Index joined = pitch == columns_ && count == columns_ ? rows.size() : 1;
    for (Index r = rows.start; r < rows.stop; r += joined, sums += joined * pitch) {
      activation_.finish(sums, joined * count);
      write(sums, joined * count, at(task, r, columns.start));
    }
  }

 private:
  void scale_and_clamp(const Task& task, Range columns, float* sums) const {
    const float *scale = scale_.in(task, columns.start), *shift = shift_.in(task, columns.start);
    const Epilogue limits = activation_;
    for_each_tile<kLanes, 4, 1>(columns.size(), [&](auto lanes, Index c) JAXACT_INLINE {
      constexpr int N = decltype(lanes)::value;
      // Unlike 0, adding -0 changes no value.
      const Floats<N> factor = scale ? load<N>(scale + c) : splat<N>(1.f);
      const Floats<N> term = shift ? load<N>(shift + c) : splat<N>(-0.f);
      store(sums + c, limits.clamp(load<N>(sums + c) * factor + term));
    });
  }

  void write(const float* values, Index count, char* to) const {
    if (type_ == Type::kBF16) return convert(values, count, reinterpret_cast<Bf16*>(to));
    if (type_ == Type::kF32) {
      float* own = reinterpret_cast<float*>(to);
      if (own != values) convert(values, count, own);
      return;
    }
    Index i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      store(to + bytes_of(type_, i), to_float16(load<kLanes>(values + i)));
    }
    const Shorts last = to_float16(load_first(values + i, count - i));
    std::memcpy(to + bytes_of(type_, i), &last, bytes_of(type_, count - i));
  }

  Index columns_;
  Type type_;
  Optional scale_, shift_;
  Epilogue activation_;
  Result<char> result_;
};

}  // namespace jaxact::linear
