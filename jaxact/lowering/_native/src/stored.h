// An operand of a matrix product as it lies in memory, and how to fetch a part of it early.
#pragma once

#include "widen.h"

namespace jaxact::matrix {

// A product sums over *terms*. An operand's other axis is its *lines*: the rows of the left one,
// and the columns of the right one.
struct Patch {
  Range lines, terms;
};

struct Stored {
  const char* at(Index line, Index term) const {
    return data + bytes_of(type, terms_are_adjacent ? line * pitch + term : term * pitch + line);
  }

  const char* data;
  Type type;
  Index pitch;  // The length of a row in memory.
  bool terms_are_adjacent;
};

enum class Cache { kL1, kL2 };

// Fetches a patch in the order of its memory, a little in each step of the work on the patch
// before. A tile's own order would leave the memory idle most of the time, and bursts would stall
// the tile.
class Stream {
 public:
  // It is to take about so many steps, each of `least` to `most` bytes.
  Stream(const Stored& matrix, const Patch& patch, Index steps, Index least, Index most) {
    const Range across = matrix.terms_are_adjacent ? patch.terms : patch.lines;
    Index rows = (matrix.terms_are_adjacent ? patch.lines : patch.terms).size();
    pitch_ = bytes_of(matrix.type, matrix.pitch);
    length_ = bytes_of(matrix.type, across.size());
    if (length_ == pitch_) pitch_ = length_ *= std::exchange(rows, 1);
    next_ = reinterpret_cast<uintptr_t>(matrix.at(patch.lines.start, patch.terms.start));
    end_ = next_ + length_;
    const Index per_row = std::max<Index>(steps / std::max<Index>(rows, 1), 1);
    pace_ = std::clamp(ceil_div(length_, per_row), least, most);
    steps_left_ = rows * ceil_div(length_, pace_);
  }

  // A line in each step.
  Stream(const Stored& matrix, const Patch& patch)
      : Stream(matrix, patch, 1, kCacheLineBytes, kCacheLineBytes) {}

  // Counts off some steps that are about to be taken. False if the patch needs no more.
  bool wants(Index steps) { return (steps_left_ -= steps) + steps > 0; }

  // `Bytes` is the constructor's `most`.
  template <int Bytes, Cache Into = Cache::kL2>
  JAXACT_INLINE void step() {
    auto fetch = [&](int line) JAXACT_INLINE {
      const void* address = reinterpret_cast<const void*>(next_ + line * kCacheLineBytes);
      __builtin_prefetch(address, 0, Into == Cache::kL1 ? 3 : 2);
    };
    fetch(0);
    if (Bytes > kCacheLineBytes && pace_ > kCacheLineBytes) {
      unroll<(Bytes - 1) / kCacheLineBytes>([&](int i) JAXACT_INLINE { fetch(i + 1); });
    }
    next_ += pace_;
    if (__builtin_expect(next_ >= end_, 0)) next_ = (end_ += pitch_) - length_;
  }

  Stream* then = nullptr;  // The one that a tile of many rows takes up once this has ended.

 private:
  uintptr_t next_, end_;  // Within the current row of memory.
  Index pitch_, length_, pace_, steps_left_;
};

}  // namespace jaxact::matrix
