// The instructions of a recurrent loop. program.py describes them.
#pragma once

#include "frame.h"

namespace jaxact::recurrence {

enum class Opcode {
  kLoad,
  kStore,
  kCopy,
  kProduct,
  kValue,
  kSlope,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kLess,
  kAtMost,
  kEqual,
  kSelect,
};

// The operation, the target, three sources and five numbers.
inline constexpr Index kInstructionWords = 10;

struct Instruction {
  bool is_product;
  std::function<void(const Frame&)> run;
};

// Checks that it stays within its arrays and registers.
Instruction decode(const Index* words, const Tables& tables);

}  // namespace jaxact::recurrence
