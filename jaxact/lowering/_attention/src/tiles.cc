#include "tiles.h"

namespace jaxact::attention {
namespace {

// Copies a row times `factor`, with zeros up to a whole vector. Adds a NaN to `probe` if a value is
// not finite.
template <class T>
JAXACT_INLINE inline void copy_row(const T* from, Index width, float factor, float* to, F& probe) {
  F own{};
  Index i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    const F v = load<kLanes>(from + i) * factor;
    store(to + i, v);
    own += v * 0;
  }
  if (i < width) {
    F v;
    if constexpr (std::is_same_v<T, float>) {
      v = load_first(from + i, width - i) * factor;
    } else {
      T tail[kLanes] = {};
      std::copy(from + i, from + width, tail);
      v = load<kLanes>(tail) * factor;
    }
    store(to + i, v);
    own += v * 0;
  }
  probe += own;
}

// Rows of one head lie too far apart for the hardware to fetch them in time.
constexpr Index kRowsAhead = 8;

template <class T>
JAXACT_INLINE inline void prefetch_row(const T* row, Index width) {
  for (Index i = 0; i < width; i += kCacheLineBytes / sizeof(T)) __builtin_prefetch(row + i);
}

}  // namespace

void Panel::select(const Problem& p, const Task& task, Index unit, Range wanted) {
  const Example example(p, task, unit / p.key_heads);
  const Index first_head = unit % p.key_heads * p.group;
  count = std::min(wanted.size(), kSide);
  lanes = round_up(count, kLanes);
  any_row_sees = {0, 0};
  every_row_sees = {0, p.keys};
  Index position = wanted.start / p.group, member = wanted.start % p.group;
  for (Index i = 0; i < count; ++i) {
    rows[i] = example.row(position, first_head + member);
    any_row_sees = hull(any_row_sees, rows[i].keys);
    every_row_sees = overlap(every_row_sees, rows[i].keys);
    if (++member == p.group) member = 0, ++position;
  }
}

bool Panel::read(const FloatOperand& operand, const Task& task, Index width, float factor,
                 float* by_row, float* transposed) const {
  const Index pitch = pitch_for(width);
  F probe{};
  operand.visit(task, [&](auto* data) JAXACT_INLINE {
    for (Index i = 0; i < count; ++i) {
      if (i + kRowsAhead < count) prefetch_row(data + rows[i + kRowsAhead].index * width, width);
      copy_row(data + rows[i].index * width, width, factor, by_row + i * pitch, probe);
    }
  });
  std::fill(by_row + count * pitch, by_row + lanes * pitch, 0.f);
  transpose_matrix(by_row, lanes, width, pitch, transposed, kSide);
  return !any_lane<kLanes>(probe != 0);
}

void Panel::write(float* transposed, const float* factors, Index width, float* by_row,
                  float* result) const {
  for (Index j = 0; j < width; ++j) {
    for (Index i = 0; i < lanes; i += kLanes) {
      float* at = transposed + j * kSide + i;
      store(at, load<kLanes>(at) * load<kLanes>(factors + i));
    }
  }
  const Index pitch = pitch_for(width);
  transpose_matrix(transposed, width, lanes, kSide, by_row, pitch);
  for (Index i = 0; i < count; ++i)
    convert(by_row + i * pitch, width, result + rows[i].index * width);
}

void Block::read(const Problem& p, const Task& task, Index unit, Range wanted) {
  keys = wanted;
  const Index first = p.key_row(unit / p.key_heads, keys.start, unit % p.key_heads);
  F probe{};
  auto copy = [&](const FloatOperand& operand, Index width, float* to) {
    const Index stride = p.key_heads * width, pitch = pitch_for(width), count = keys.size();
    operand.visit(task, [&](auto* data) JAXACT_INLINE {
      data += first * width;
      for (Index i = 0; i < count; ++i, data += stride) {
        if (i + kRowsAhead < count) prefetch_row(data + kRowsAhead * stride, width);
        copy_row(data, width, 1, to + i * pitch, probe);
      }
    });
  };
  copy(p.key, p.width, key);
  copy(p.value, p.value_width, value);
  finite = !any_lane<kLanes>(probe != 0);
}

bool Tile::select(const Problem& p, const Task& task, const Panel& panel, Range offered) {
  keys = overlap(offered, panel.any_row_sees);
  has_terms_ = p.bias_layout.has_value();
  if (keys.size() == 0 || !p.mask_layout) return keys.size() > 0;

  // The least and the greatest byte of each column say whether all or none of the mask is true.
  const Index stride = p.mask_layout->key_stride(), count = stride ? keys.size() : 1;
  const Bool* mask = task[p.mask] + keys.start * stride;
  Bool least[kSide], greatest[kSide] = {};
  std::fill_n(least, kSide, 1);
  auto scan = [&](auto columns) JAXACT_INLINE {
    for (Index i = 0; i < panel.count; ++i) {
      const Bool* row = mask + panel.rows[i].mask;
      for (Index j = 0; j < columns; ++j) {
        least[j] = std::min(least[j], row[j]);
        greatest[j] = std::max(greatest[j], row[j]);
      }
    }
  };
  count == kSide ? scan(Constant<kSide>{}) : scan(count);
  Bool all = 1, any = 0;
  for (Index j = 0; j < kSide; ++j) {
    all = std::min(all, least[j]);
    any = std::max(any, greatest[j]);
  }
  has_terms_ |= !all;
  return any;
}

void Tile::score(const Problem& p, const Task& task, const Panel& panel, const float* queries,
                 const Block& block) {
  const Index pitch = pitch_for(p.width);
  assign({block.key + (keys.start - block.keys.start) * pitch, pitch, 1, queries, kSide, scores,
          kSide, keys.size(), panel.lanes, p.width});
  if (has_terms_) add_terms(p, task, panel);
  if (overlap(keys, panel.every_row_sees).size() < keys.size()) apply_windows(panel);
}

void Tile::add_terms(const Problem& p, const Task& task, const Panel& panel) {
  const Index count = keys.size(), lanes = panel.lanes;
  for (Index i = 0; i < panel.count; ++i)
    read_terms(p, task, panel.rows[i], keys, by_row + i * kSide);
  std::fill(by_row + panel.count * kSide, by_row + lanes * kSide, 0.f);
  transpose_matrix(by_row, lanes, count, kSide, terms_, kSide);
  for (Index j = 0; j < count; ++j) {
    for (Index i = j * kSide; i < j * kSide + lanes; i += kLanes) {
      const F term = load<kLanes>(terms_ + i);
      store(scores + i, term == -kInfinity ? term : load<kLanes>(scores + i) + term);
    }
  }
}

void Tile::apply_windows(const Panel& panel) {
  int32_t starts[kSide] = {}, stops[kSide] = {};
  for (Index i = 0; i < panel.count; ++i) {
    starts[i] = panel.rows[i].keys.start;
    stops[i] = panel.rows[i].keys.stop;
  }
  const Range own = keys;
  for (Index i = 0; i < panel.lanes; i += kLanes) {
    const Ints<kLanes> start = load<kLanes>(starts + i), stop = load<kLanes>(stops + i);
    float* at = scores + i;
    for (int32_t key = own.start; key < own.stop; ++key, at += kSide) {
      const F from_start = key >= start ? load<kLanes>(at) : splat<kLanes>(-kInfinity);
      store(at, key < stop ? from_start : splat<kLanes>(-kInfinity));
    }
  }
}

}  // namespace jaxact::attention
