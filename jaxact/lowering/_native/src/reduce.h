// Sums over the axes `rows` and `inner` of data shaped [outer][rows][kept][inner]. Totals are
// doubles, so that they neither overflow nor stall.
//
// An `Op` takes two sums at once, and has
//   Constants constants(output): what it needs to know of an output while it sums
//   add<N>(Sums<N>&, first constant, second constant, offset, stride, count <= kBurst)
//   prefetch(offset)
//   finish(Range outputs, const Totals*)
#pragma once

#include <numeric>

#include "sums.h"

namespace jaxact {

struct Reduction {
  explicit Reduction(Attributes& attributes)
      : outer(attributes.integer("outer")),
        rows(attributes.integer("rows")),
        kept(attributes.integer("kept")),
        inner(attributes.integer("inner")),
        elements(product({outer, rows, kept, inner})),
        outputs(outer * kept) {}

  Index first_element(Index output) const {
    if (outer == 1) return output * inner;  // The division takes as long as a short sum.
    return (output / kept * rows * kept + output % kept) * inner;
  }

  Index outer, rows, kept, inner, elements, outputs;
};

struct Constants {
  float first, second;
};

// Vectors run along `inner`. Sums some of one output's elements, counted over both reduced axes.
template <class Op>
Totals sum_along(const Op& op, const Reduction& r, Index output, Range elements) {
  constexpr Index kPrefetchDistance = 512;  // In elements: about the latency of memory.
  const auto [p, q] = op.constants(output);
  Sums<kLanes> wide{};
  Sums<4> narrow{};
  Sums<1> rest{};
  const Index base = r.first_element(output);
  Index row = elements.start == 0 ? 0 : elements.start / r.inner;
  for (Index start = elements.start, i = start - row * r.inner; start < elements.stop; ++row) {
    Index count = std::min(r.inner - i, elements.stop - start);
    Index offset = base + row * r.kept * r.inner + i;
    start += count;
    while (count >= kLanes) {
      const Index vectors = std::min(count / kLanes, kBurst);
      for (Index k = 0; k < vectors * kLanes; k += kLineFloats) {
        op.prefetch(offset + kPrefetchDistance + k);
      }
      op.add(wide, splat<kLanes>(p), splat<kLanes>(q), offset, kLanes, vectors);
      count -= vectors * kLanes;
      offset += vectors * kLanes;
    }
    if (count >= 4) op.add(narrow, splat<4>(p), splat<4>(q), offset, 4, count / 4);
    if (count % 4 > 0) op.add(rest, splat<1>(p), splat<1>(q), offset + count / 4 * 4, 1, count % 4);
    i = 0;
  }
  Totals totals{narrow.a.sum() + rest.a[0], narrow.b.sum() + rest.b[0]};
  if (r.inner >= kLanes) totals += wide.totals();
  return totals;
}

// The sums and constants of this many columns fit in the L1 cache.
inline constexpr Index kMostSummedColumns = kL1Floats / 8;

// Vectors run across outputs. Adds some rows of adjacent outputs to their totals, taking `fold`
// whole rows as one.
template <int N, class Op>
void sum_across(const Op& op, const Reduction& r, Range outputs, Range unfolded, Index fold,
                Totals* totals) {
  const Index width = outputs.size() * r.inner;
  const Index columns = fold * width, stride = fold * r.kept * r.inner;
  const Index base = r.first_element(outputs.start) + unfolded.start * r.kept * r.inner;
  const Range rows{0, unfolded.size() / fold};
  float p[kMostSummedColumns], q[kMostSummedColumns];
  for (Index c = 0; c < outputs.size(); ++c) {
    const Constants constants = op.constants(outputs.start + c);
    p[c * r.inner] = constants.first, q[c * r.inner] = constants.second;
    if (r.inner == 1) continue;
    std::fill_n(p + c * r.inner, r.inner, constants.first);
    std::fill_n(q + c * r.inner, r.inner, constants.second);
  }
  for (Index c = width; c < columns; ++c) p[c] = p[c - width], q[c] = q[c - width];
  Sums<N> sums[kMostSummedColumns / N];
  std::fill_n(sums, ceil_div(columns, N), Sums<N>{});
  const Index burst = rows_per_burst(columns);
  for (Index row = rows.start; row < rows.stop; row += burst) {
    Sums<N>* sum = sums;
    // The next burst of rows is fetched in order, while this one is read by columns.
    Index ahead = base + (row + burst) * stride;
    for_each_vector<N>(columns, [&](Index c) JAXACT_INLINE {
      if (columns == stride) {
        for (Index i = 0; i < burst * N; i += kLineFloats) op.prefetch(ahead + i);
        ahead += burst * N;
      }
      Sums<N> held = *sum;
      op.add(held, load<N>(p + c), load<N>(q + c), base + row * stride + c, stride,
             std::min(burst, rows.stop - row));
      *sum++ = held;
    });
  }
  for (Index column = 0; column < columns;) {
    for (Index c = 0; c < outputs.size(); ++c) {
      for (const Index stop = column + r.inner; column < stop; ++column) {
        const Index slot = slot_of<N>(columns, column);
        totals[c] += {sums[slot / N].a[slot % N], sums[slot / N].b[slot % N]};
      }
    }
  }
}

// Sums some rows of adjacent outputs. Short rows are folded until they fill whole vectors.
template <class Op>
void sum_rows(const Op& op, const Reduction& r, Range outputs, Range rows, Totals* totals) {
  constexpr Index kShortRow = 64, kLeastFoldedRows = 8;
  const Index width = outputs.size() * r.inner;
  auto add = [&](Range part, Index fold) {
    with_lanes(fold * width, [&](auto lanes) {
      sum_across<decltype(lanes)::value>(op, r, outputs, part, fold, totals);
    });
  };
  std::fill_n(totals, outputs.size(), Totals{});
  const Index fold = kLanes / std::gcd<Index>(width, kLanes);
  if (outputs.size() == r.kept && width < kShortRow && rows.size() >= fold * kLeastFoldedRows) {
    add(rows, fold);
    rows.start += rows.size() / fold * fold;
  }
  if (rows.size() > 0) add(rows, 1);
}

// How a reduction is split. An item is a block of adjacent outputs if the vectors run across them,
// and otherwise one output. With few items, each one's terms are split into shares.
struct ReductionTasks {
  // Each share adds totals that a single task then has to combine.
  static constexpr Index kMostTasks = 128;
  // From this length, a row of one output is a few vectors long.
  static constexpr Index kLongInner = 64;
  // Fewer rows than this do not repay spreading each output's constants over its columns.
  static constexpr Index kManyRows = 8;
  // Up to this many rows are better shared out by columns, which leaves nothing to combine.
  static constexpr Index kFewRows = 1024;
  // Narrower blocks would read too little of each row, and shorter shares would not repay a task.
  static constexpr Index kLeastColumns = 128, kLeastTerms = 32;

  explicit ReductionTasks(const Reduction& r)
      : across(r.kept > 1 && r.inner < kLongInner && (r.rows >= kManyRows || r.inner == 1)),
        terms(across ? r.rows : r.rows * r.inner) {
    const Index wanted = task_count(kMostTasks, r.elements);
    blocks = across ? ceil_div(r.kept, kMostSummedColumns / r.inner) : r.kept;
    if (across && r.rows <= kFewRows) {
      blocks = std::max(blocks, std::min(wanted / r.outer, r.kept * r.inner / kLeastColumns));
    }
    items = r.outer * blocks;
    shares = std::clamp<Index>(terms / kLeastTerms, 1, ceil_div(wanted, items));
    parts = std::min(items, ceil_div(wanted, shares));
  }

  bool across;
  Index terms, blocks, items, shares, parts;
};

// Adds the stages and the scratch space of a reduction with the `Op` that `make_op(task)` returns.
template <class MakeOp>
void reduce(Plan& plan, const Reduction& r, MakeOp make_op) {
  const ReductionTasks split(r);
  const Index shares = split.shares;
  const auto partial = plan.shared_scratch<Totals>(shares > 1 ? product({shares, r.outputs}) : 0);

  plan.add_stage(split.parts * shares, [=](const Task& task) {
    const auto op = make_op(task);
    const Index share = task.index % shares;
    const Range terms = split_range(split.terms, shares, share);
    const Range items = split_range(split.items, split.parts, task.index / shares);
    Totals totals[kMostSummedColumns];
    for (Index item = items.start; item < items.stop;) {
      Range outputs{item, std::min(items.stop, item + kMostSummedColumns)};
      if (split.across) {
        const Range block = split_range(r.kept, split.blocks, item % split.blocks);
        const Index first = item++ / split.blocks * r.kept;
        outputs = {first + block.start, first + block.stop};
        sum_rows(op, r, outputs, terms, totals);
      } else {
        for (; item < outputs.stop; ++item)
          totals[item - outputs.start] = sum_along(op, r, item, terms);
      }
      if (shares > 1) {
        std::copy_n(totals, outputs.size(), task[partial] + share * r.outputs + outputs.start);
      } else {
        op.finish(outputs, totals);
      }
    }
  });
  if (shares == 1) return;

  plan.add_stage(1, [=](const Task& task) {
    const auto op = make_op(task);
    Totals* totals = task[partial];
    for (Index share = 1; share < shares; ++share) {
      for (Index i = 0; i < r.outputs; ++i) totals[i] += totals[share * r.outputs + i];
    }
    op.finish({0, r.outputs}, totals);
  });
}

}  // namespace jaxact
