// A convolution's kernel as the matrix core takes it: in panels of output channels.
#pragma once

#include "_native/src/pairs.h"
#include "_native/src/tiles.h"

namespace jaxact::linear {

using namespace matrix;

// Up to kColumns output channels of one group. Packed, its rows are whole vectors wide.
struct Panel {
  Index group, column, columns;
  Index start;  // The sum of the widths of the panels before it.
  Index width() const { return round_up(columns, kLanes); }
};

inline std::vector<Panel> make_panels(Index groups, Index per_group) {
  std::vector<Panel> panels;
  Index start = 0;
  for (Index group = 0; group < groups; ++group) {
    for (Index c = 0; c < per_group; c += kColumns) {
      panels.push_back({
          .group = group,
          .column = group * per_group + c,
          .columns = std::min(kColumns, per_group - c),
          .start = start,
      });
      start += panels.back().width();
    }
  }
  return panels;
}

// Copies a row of a panel. A call to memcpy would cost more than these few values.
JAXACT_INLINE inline void copy_columns(const float* from, Index count, float* to) {
  for_each_tile<kLanes, 4, 1>(count, [&](auto n, Index i) JAXACT_INLINE {
    store(to + i, load<decltype(n)::value>(from + i));
  });
}

JAXACT_INLINE inline void pack_row(const float* from, const Panel& panel, float* to) {
  store(to + panel.width() - kLanes, Lanes{});
  copy_columns(from, panel.columns, to);
}

inline const Tile& tile_for_words(bool paired) {
  return tile_for(paired ? Type::kBF16 : Type::kF32);
}

}  // namespace jaxact::linear
