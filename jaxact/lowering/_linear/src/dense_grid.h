// Cuts a dense layer's product into cells: by rows, by columns, and into parts of the terms.
//
// Only the parts change how the sums round, so they follow the shape alone. The other cuts follow
// the number of threads, since each of them packs an operand once more.
#pragma once

#include "dense_block.h"

namespace jaxact::linear {

struct Sizes {
  explicit Sizes(const Index* all) : rows(all[0]), terms(all[1]), columns(all[2]) {}

  Index rows, terms, columns;
};

struct Cell {
  Range rows, columns, terms;
  Index part;
};

class Grid {
 public:
  Grid(const Sizes& sizes, const matrix::Stored& weights, bool is_in_place, Index threads)
      : sizes_(sizes), bits_(bits_of(weights.type)), is_in_place_(is_in_place) {
    // Weights that are read in place are best read in whole rows of their memory, as long as the
    // sums stay in the L2 cache.
    const Index widest = is_in_place ? std::min(kLongRowBytes * 8 / bits_,
                                                kL2Floats / 4 / std::max<Index>(sizes.rows, 4))
                                     : 512;
    row_cuts_ = ceil_div(sizes.rows, kBlockRows);
    column_cuts_ = ceil_div(sizes.columns, widest);
    parts = is_in_place && !weights.terms_are_adjacent ? band_parts() : spare_parts();
    // A longer sum of passes would lose accuracy.
    parts = std::max(parts, ceil_div(sizes.terms, is_in_place ? 1 << 13 : 1 << 16));

    // Each task starts with cold caches, so a thread gets several only if they are long.
    const Index busy = std::min(worthwhile_tasks(), threads);
    const Index wanted = busy * std::clamp<Index>(long_tasks() / threads, 1, 4);
    while (busy > 1 && (cells() < wanted || !is_even(busy)) && cut_once_more()) continue;
    tasks = busy == 1 ? 1 : std::min(cells(), 16 * threads);
  }

  Index cells() const { return product({parts, row_cuts_, column_cuts_}); }
  Index most_rows() const { return piece(sizes_.rows, matrix::kRows, row_cuts_, 0).size(); }
  Index most_columns() const {
    return piece(sizes_.columns, matrix::kMostColumns, column_cuts_, 0).size();
  }

  Cell cell(Index number) const {
    const Index part = number / column_cuts_ / row_cuts_;
    return {
        .rows = piece(sizes_.rows, matrix::kRows, row_cuts_, number / column_cuts_ % row_cuts_),
        .columns = piece(sizes_.columns, matrix::kMostColumns, column_cuts_, number % column_cuts_),
        .terms = piece(sizes_.terms, kTerms, parts, part),
        .part = part,
    };
  }

  Index parts, tasks;

 private:
  // Terms are cut at multiples of this, which whole vectors and bands divide.
  static constexpr Index kTerms = 64;

  // Piece `i` of `total` items, which are cut at multiples of `unit`. None is larger than the
  // first.
  static Range piece(Index total, Index unit, Index pieces, Index i) {
    const Range units = split_range(ceil_div(total, unit), pieces, i);
    return {units.start * unit, std::min(total, units.stop * unit)};
  }

  // The work in units of so many multiply-adds, if a weight takes at least `least_each` of those.
  Index units(double unit, Index least_each) const {
    const double per_weight = std::max(sizes_.rows, least_each);
    return std::clamp(per_weight * sizes_.terms * sizes_.columns / unit, 1., 0x1p20);
  }

  // How many would each repay waking a thread. A task's first weights come slowly in any type.
  Index worthwhile_tasks() const { return units(is_in_place_ ? 0x1p21 : 0x1p20, 32); }

  // How many would each be long beside that start. A bit from memory then takes a multiply-add.
  Index long_tasks() const { return units(0x1p25, bits_); }

  // Two or more threads each read a stretch of the weights, if the parts' sums are far smaller.
  Index band_parts() const {
    const Index least_terms = std::max(kTerms, 1024 * sizes_.rows / bits_);
    if (worthwhile_tasks() < 2 * column_cuts_ || sizes_.terms < 2 * least_terms) return 1;
    const Index pairs = std::min(long_tasks(), kMostTasks / 16) / column_cuts_;
    return 2 * std::clamp<Index>(pairs, 1, sizes_.terms / least_terms / 2);
  }

  // Only a small result with long sums, such as a small kernel's gradient, needs several parts.
  Index spare_parts() const {
    const Index squares = ceil_div(sizes_.rows, 64) * ceil_div(sizes_.columns, 64);
    const Index most = std::min(std::min(worthwhile_tasks(), kMostTasks / 2) / squares,
                                sizes_.terms / (4 * kPassWords));
    return most < 2 ? 1 : Index{1} << (63 - __builtin_clzll(most));
  }

  // Whether so many threads end at about the same time.
  bool is_even(Index threads) const {
    const double largest = static_cast<double>(most_rows()) * most_columns();
    const double all = static_cast<double>(parts) * sizes_.rows * sizes_.columns;
    return cells() >= 8 * threads || all >= 0.9 * largest * round_up(cells(), threads);
  }

  // Keeps the cells about square. False if they are as small as they may be.
  bool cut_once_more() {
    const bool may_cut_rows = !is_in_place_ && row_cuts_ < sizes_.rows / (4 * matrix::kRows);
    const bool may_cut_columns = column_cuts_ < ceil_div(sizes_.columns, matrix::kMostColumns);
    if (may_cut_columns && (!may_cut_rows || most_columns() > most_rows())) {
      ++column_cuts_;
    } else if (may_cut_rows) {
      ++row_cuts_;
    }
    return may_cut_rows || may_cut_columns;
  }

  Sizes sizes_;
  Index bits_;  // Of a weight.
  bool is_in_place_;
  Index row_cuts_, column_cuts_;
};

}  // namespace jaxact::linear
