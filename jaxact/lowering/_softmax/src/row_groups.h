// Contiguous rows, in the groups that one walk covers: a long row alone, or kLanes short ones.
//
// A formula is written once for both. What it has for each row is a vector, with row `i` in lane
// `i`.
#pragma once

#include "_native/src/short_rows.h"
#include "rows.h"

namespace jaxact::softmax {

class LongRowGroup {
 public:
  static constexpr Index count = 1;

  LongRowGroup(Index row, Index length, bool is_cached)
      : walk(length), row_(row), length_(length), is_cached_(is_cached) {}

  // The group's part of an array, as the walk takes it. A group has room for two.
  template <class T>
  const T* read(const T* array, int = 0) const {
    return array + row_ * length_;
  }
  // Calls `fill` with the place for the group's part of a result.
  template <class T, class Fill>
  JAXACT_INLINE void write(T* array, Fill fill) const {
    fill(array + row_ * length_);
  }
  // Sets such a part to `value(cursor)`.
  template <class T, class Value>
  JAXACT_INLINE void assign(T* part, Value value) const {
#ifdef __x86_64__
    if constexpr (std::is_same_v<T, float>) {
      if (!is_cached_) return stream(part, value);
    }
#endif
    walk.each([&](auto at) JAXACT_INLINE { at.put(part, value(at)); });
  }
  // Where such a part has entry `column` of row `i`.
  static Index place(Index, Index column) { return column; }

  Index first() const { return row_; }
  F read_per_row(const float* values) const { return splat<kLanes>(values[row_]); }
  void write_per_row(float* values, F v) const { values[row_] = v[0]; }
  // The vector that has `value(i)` for row `i`.
  template <class Value>
  JAXACT_INLINE F gather(Value value) const {
    return splat<kLanes>(value(0));
  }

  const LongRow walk;

 private:
#ifdef __x86_64__
  // These stores pass the cache by, and so do not first read the lines that they overwrite.
  template <class Value>
  JAXACT_INLINE void stream(float* row, Value value) const {
    const Index last = length_ - kLanes;
    store(row, value(Cursor{0}));
    for (Index i = -reinterpret_cast<uintptr_t>(row) % sizeof(F) / sizeof(float); i < last;
         i += kLanes) {
      const F v = value(Cursor{i, length_});
#if defined(__AVX512F__) && !defined(JAXACT_LANES)
      _mm512_stream_ps(row + i, v);
#elif defined(__AVX2__) && !defined(JAXACT_LANES)
      _mm256_stream_ps(row + i, v);
#else
      store(row + i, v);
#endif
    }
    store(row + last, value(Cursor{last}));
    __builtin_ia32_sfence();
  }
#endif

  Index row_, length_;
  [[maybe_unused]] bool is_cached_;  // Only x86 streams past the cache.
};

class ShortRowGroup {
 public:
  ShortRowGroup(Range rows, Index length)
      : walk{length, kLanes}, count(rows.size()), row_(rows.start) {}

  template <class T>
  const float* read(const T* array, int room = 0) {
    rooms_[room].read(array + row_ * walk.length, count, walk.length);
    return rooms_[room].values;
  }
  template <class T, class Fill>
  JAXACT_INLINE void write(T* array, Fill fill) const {
    ShortRows<kLongestShortRow> result;
    fill(result.values);
    result.write(array + row_ * walk.length, count, walk.length);
  }
  template <class Value>
  JAXACT_INLINE void assign(float* part, Value value) const {
    walk.each([&](Cursor at) JAXACT_INLINE { at.put(part, value(at)); });
  }
  static Index place(Index i, Index column) { return column * kLanes + i; }

  Index first() const { return row_; }
  F read_per_row(const float* values) const { return load_first(values + row_, count); }
  void write_per_row(float* values, F v) const { store_first(values + row_, v, count); }
  template <class Value>
  JAXACT_INLINE F gather(Value value) const {
    float values[kLanes] = {};
    for (Index i = 0; i < count; ++i) values[i] = value(i);
    return load<kLanes>(values);
  }

  const Columns walk;
  const Index count;

 private:
  Index row_;
  ShortRows<kLongestShortRow> rooms_[2];
};

struct Rows {
  explicit Rows(Attributes& attributes)
      : count(attributes.integer("rows")),
        length(attributes.integer("length")),
        elements(product({count, length})) {}

  // Calls `visit(task, group)` for each group.
  template <class Visit>
  void add_stage(Plan& plan, Visit visit) const {
    // An exponential costs about as much again as moving its value.
    plan.add_stage(task_count(count, 2 * elements), [*this, visit](const Task& task) {
      const Range own = task.share(count);
      if (length > kLongestShortRow) {
        for (Index row = own.start; row < own.stop; ++row)
          visit(task, LongRowGroup(row, length, is_cached()));
        return;
      }
      for (Index row = own.start; row < own.stop; row += kLanes) {
        visit(task, ShortRowGroup({row, std::min(row + kLanes, own.stop)}, length));
      }
    });
  }

  // Whether a result should go through the cache: it may stay there, or its rows are too short to
  // repay the wait at the end of each.
  bool is_cached() const {
    constexpr Index kShortestStream = 2048;
    return elements <= kL3Floats || length < kShortestStream;
  }

  Index count, length, elements;
};

}  // namespace jaxact::softmax
