// The rows of a dense operand, for indices that may be out of range.
#pragma once

#include "_native/src/simd.h"

namespace jaxact::sparse {

// What becomes of such an index. shapes/_sparse.py describes the same list.
enum class Fill { kNearest, kZeros, kNan, kSkip };

inline std::pair<Fill, Fill> read_fills(Attributes& attributes) {
  const Index* both = attributes.integers("fills", 2, 0, static_cast<Index>(Fill::kSkip));
  return {static_cast<Fill>(both[0]), static_cast<Fill>(both[1])};
}

// The rows at the sources' end and at the targets'.
inline std::pair<Index, Index> read_rows(Attributes& attributes) {
  const Index* both = attributes.integers("rows", 2, 1, std::numeric_limits<int32_t>::max());
  return {both[0], both[1]};
}

// A row is fetched so many edges before it is used.
inline constexpr Index kEdgesAhead = 12;

struct Rows {
  // Calls `use` with the row, unless the edge is to be skipped.
  template <class Use>
  JAXACT_INLINE void with_row(Index row, Use use) const {
    if (__builtin_expect(static_cast<uint64_t>(row) >= static_cast<uint64_t>(count), 0)) {
      if (fill == Fill::kNearest) {
        row = row < 0 ? 0 : count - 1;
      } else if (fill != Fill::kSkip) {
        return use(filled);
      } else if (row >= 0 || (row += count) < 0) {
        return;
      }
    }
    use(data + row * width);
  }

  // The index may be anything, since a prefetch never faults.
  JAXACT_INLINE void fetch(Index row, Index column, Index floats) const {
    const uint64_t first = static_cast<uint64_t>(row) * width + column;
    for (Index i = 0; i < floats; i += kLineFloats) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(data) + (first + i) * sizeof(float);
      __builtin_prefetch(reinterpret_cast<const void*>(address));
    }
  }

  const float *data, *filled;
  Index count, width;
  Fill fill;
};

class RowsOperand {
 public:
  RowsOperand(Index count, Index width, Fill fill, Plan& plan)
      : layout_{nullptr, nullptr, count, width, fill},
        data_(plan.operand<float>(product({count, width}))),
        filled_(plan.worker_scratch<float>(width)) {}

  Rows in(const Task& task) const {
    Rows rows = layout_;
    rows.data = task[data_], rows.filled = task[filled_];
    const float nan = std::numeric_limits<float>::quiet_NaN();
    std::fill_n(task[filled_], rows.width, rows.fill == Fill::kNan ? nan : 0);
    return rows;
  }

 private:
  Rows layout_;
  Operand<float> data_;
  WorkerScratch<float> filled_;
};

// The work of some edges or rows, in the units of `task_count`.
inline Index work_of(Index count, Index width) { return product({count, width + kLineFloats}) / 4; }

}  // namespace jaxact::sparse
