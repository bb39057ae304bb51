// Rows that run down a slab too large for the cache. Walking down one vector of columns would miss
// the cache on every entry, so each pass of a formula is a stage of its own, whose tasks read their
// parts of the slab in order.
#pragma once

#include "slabs.h"

namespace jaxact::softmax {

inline bool is_tall(const Slabs& slabs) {
  constexpr Index kLeastLength = 128;
  return slabs.inner >= kMostLanes && slabs.length >= kLeastLength && slabs.size >= kL2Floats;
}

// The most sums that a formula takes in one pass.
inline constexpr Index kMostSums = 3;

// A few entries of some rows that lie side by side. A formula runs on them once for each of its
// passes, and this walk makes only that pass: earlier ones give their totals, and later ones zeros.
template <class At>
struct Piece {
  template <class Visit>
  JAXACT_INLINE void each(Visit visit) const {
    if (next++ != pass) return;
    At at = first;
    for (Index i = 0; i < length; ++i, at.offset += stride) visit(at);
  }

  template <class T>
  JAXACT_INLINE F max(const T* x) const {
    if (next != pass) return other_pass<1>()[0];
    F top = splat<kLanes>(-kInfinity);
    each([&](At at) JAXACT_INLINE { top = maximum(top, at.get(x, 0)); });
    store(tops, maximum(load<kLanes>(tops), top));
    return F{};
  }

  template <size_t K, class Term>
  JAXACT_INLINE Several<K> sum(Term term) const {
    static_assert(K <= kMostSums);
    if (next != pass) return other_pass<K>();
    Several<K> burst{};
    each([&](At at) JAXACT_INLINE {
      const Several<K> terms = term(at);
      unroll<K>([&](int k) JAXACT_INLINE { burst[k] += terms[k]; });
    });
    unroll<K>([&](int k) JAXACT_INLINE {
      for (int lane = 0; lane < kLanes; ++lane) sums[k * width + lane] += burst[k][lane];
    });
    return {};
  }

  // Nothing on a formula's stack lasts from one pass to the next.
  Index extent() const { return std::numeric_limits<Index>::max(); }

  At first;
  Index length, stride, width;
  const float* totals;  // [pass][sum][width]
  float* tops;          // The task's maxima so far.
  double* sums;         // Its sums so far, [sum][width].
  int pass;
  mutable int next = 0;

 private:
  template <size_t K>
  JAXACT_INLINE Several<K> other_pass() const {
    Several<K> known{};
    if (next < pass) {
      unroll<K>([&](int k) JAXACT_INLINE {
        known[k] = load<kLanes>(totals + (next * kMostSums + k) * width);
      });
    }
    ++next;
    return known;
  }
};

template <class T, class Op>
class TallSlabs {
 public:
  TallSlabs(const Slabs& slabs, const Buffers<T, Op>& buffers, Plan& plan)
      : slabs_(slabs),
        buffers_(buffers),
        reductions_(Op::reductions(buffers.log)),
        width_(round_up(slabs.inner, kMostLanes)),
        parts_(task_count(slabs.length / kLeastPartLength, slabs.size)),
        totals_(plan.shared_scratch<float>(product({slabs.outer, reductions_, kMostSums, width_}))),
        tops_(plan.shared_scratch<float>(product({slabs.outer, parts_, width_}))),
        sums_(plan.shared_scratch<double>(product({slabs.outer, parts_, kMostSums, width_}))) {}

  void add_stages(Plan& plan) const {
    for (int pass = 0; pass <= reductions_; ++pass) {
      plan.add_stage(slabs_.outer * parts_, [*this, pass](const Task& task) { run(task, pass); });
      if (pass == reductions_) break;
      const Index columns = slabs_.outer * width_;
      plan.add_stage(task_count(columns, columns * parts_),
                     [*this, pass](const Task& task) { add_up(task, pass); });
    }
  }

 private:
  // So many lines fit in one set of the cache, whatever their distance.
  static constexpr Index kPieceLength = 8;
  // A part's own sums are to stay small beside its data.
  static constexpr Index kLeastPartLength = 64;
  // The hardware finds a stream in a page of adjacent values.
  static constexpr Index kStreamedValues = 4096 / sizeof(T);

  // A vector's share of the next piece.
  JAXACT_INLINE void prefetch(Arrays<T, Op::kOperands> ahead, int pass) const {
    const bool writes = pass >= reductions_ - 1;
    for (Index i = 0; i < kPieceLength * kLanes; i += kCacheLineBytes / sizeof(T)) {
      for (const T* operand : ahead.operands) prefetch_to_l2(operand + i);
      if (writes) prefetch_to_l2(ahead.result + i);
    }
  }

  void run(const Task& task, int pass) const {
    const Index slab = task.index / parts_, inner = slabs_.inner;
    const Range own = split_range(slabs_.length, parts_, task.index % parts_);
    const float* totals = task[totals_] + slab * reductions_ * kMostSums * width_;
    float* tops = task[tops_] + task.index * width_;
    double* sums = task[sums_] + task.index * kMostSums * width_;
    std::fill_n(tops, width_, -kInfinity);
    std::fill_n(sums, kMostSums * width_, 0.0);
    const Op op = buffers_.op(task);
    const LongRow across(inner);
    for (Index start = own.start; start < own.stop; start += kPieceLength) {
      const auto data = buffers_.arrays(task) + (slab * slabs_.size + start * inner);
      const Index length = std::min(kPieceLength, own.stop - start);
      Index slot = 0;
      across.each([&](auto at) {
        if (inner < kStreamedValues) prefetch(data + kPieceLength * (inner + slot), pass);
        op(Piece<decltype(at)>{at, length, inner, width_, totals + slot, tops + slot, sums + slot,
                               pass},
           data.operands, data.result);
        slot += kLanes;
      });
    }
  }

  void add_up(const Task& task, int pass) const {
    const Range own = task.share(slabs_.outer * width_);
    for (Index i = own.start; i < own.stop; ++i) {
      const Index slab = i / width_, column = i % width_;
      float top = -kInfinity;
      double sums[kMostSums] = {};
      for (Index part = slab * parts_; part < (slab + 1) * parts_; ++part) {
        top = std::max(top, task[tops_][part * width_ + column]);
        for (Index k = 0; k < kMostSums; ++k) {
          sums[k] += task[sums_][(part * kMostSums + k) * width_ + column];
        }
      }
      float* totals = task[totals_] + (slab * reductions_ + pass) * kMostSums * width_ + column;
      for (Index k = 0; k < kMostSums; ++k) totals[k * width_] = sums[k];
      if (pass == 0 && Op::kStartsWithMaximum) totals[0] = top;
    }
  }

  const Slabs slabs_;
  const Buffers<T, Op> buffers_;
  const Index reductions_, width_, parts_;
  const SharedScratch<float> totals_, tops_;
  const SharedScratch<double> sums_;
};

}  // namespace jaxact::softmax
