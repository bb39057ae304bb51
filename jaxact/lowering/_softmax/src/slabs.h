// The shape and the buffers of a call of softmax or its gradient.
#pragma once

#include "rows.h"

namespace jaxact::softmax {

// The data is `outer` slabs of `length` by `inner`, and a row runs along `length`.
struct Slabs {
  explicit Slabs(Attributes& attributes)
      : outer(attributes.integer("outer")),
        length(attributes.integer("length")),
        inner(attributes.integer("inner")),
        size(product({length, inner})),
        elements(product({outer, size})) {}

  Index outer, length, inner, size, elements;
};

// The operands and the result, from some entry on.
template <class T, int K>
struct Arrays {
  Arrays operator+(Index offset) const {
    Arrays moved = *this;
    for (const T*& operand : moved.operands) operand += offset;
    moved.result += offset;
    return moved;
  }

  const T* operands[K];
  T* result;
};

template <class T, class Op>
struct Buffers {
  Buffers(const Slabs& slabs, Attributes& attributes, Plan& plan) : log(attributes.flag("log")) {
    for (Operand<T>& operand : operands) operand = plan.operand<T>(slabs.elements);
    scale = plan.operand<float>(1);
    result = plan.result<T>(slabs.elements);
  }

  Op op(const Task& task) const { return {.log = log, .inverse_temperature = *task[scale]}; }

  Arrays<T, Op::kOperands> arrays(const Task& task) const {
    Arrays<T, Op::kOperands> data{.result = task[result]};
    for (int k = 0; k < Op::kOperands; ++k) data.operands[k] = task[operands[k]];
    return data;
  }

  bool log;
  std::array<Operand<T>, Op::kOperands> operands;
  Operand<float> scale;
  Result<T> result;
};

}  // namespace jaxact::softmax
