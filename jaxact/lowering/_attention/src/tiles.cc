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
    const F v = load_some(from + i, width - i) * factor;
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

void fetch_rows(const Problem& p, Chunk chunk, const void* data, Type type, Index width,
                Fetches& fetches) {
  const Index first = chunk.unit / p.key_heads * p.queries, own = p.group * width;
  const Index column = chunk.unit % p.key_heads * own;
  fetches.add(data, type, p.heads * width,
              {first + chunk.rows.start / p.group, first + ceil_div(chunk.rows.stop, p.group)},
              {column, column + own});
}

void fetch_keys(const Problem& p, Index unit, Range keys, const void* data, Type type, Index width,
                Fetches& fetches) {
  const Index first = unit / p.key_heads * p.keys, column = unit % p.key_heads * width;
  fetches.add(data, type, p.key_heads * width, {first + keys.start, first + keys.stop},
              {column, column + width});
}

bool Block::fetch_next(const Problem& p, const Task& task, Index unit, Range seen, Chunk next,
                       Fetches& fetches) const {
  const bool is_last = keys.stop == seen.stop;
  if (is_last && next.rows.size() == 0) return true;
  if (is_last) fetch_rows(p, next, p.query.data(task), p.query.type(), p.width, fetches);
  const Range later = is_last ? Range{0, std::min(kSide, p.keys)}
                              : Range{keys.stop, std::min(keys.stop + kSide, seen.stop)};
  unit = is_last ? next.unit : unit;
  fetch_keys(p, unit, later, p.key.data(task), p.key.type(), p.width, fetches);
  fetch_keys(p, unit, later, p.value.data(task), p.value.type(), p.value_width, fetches);
  return is_last;
}

void Panel::select(const Problem& p, const Task& task, const Bounds& bounds, Index unit,
                   Range wanted) {
  Example example(p, task, unit / p.key_heads);
  const Index first_head = unit % p.key_heads * p.group;
  count = std::min(wanted.size(), kSide);
  lanes = round_up(count, kLanes);
  any_row_sees = {0, 0};
  every_row_sees = {0, p.keys};
  rows_share_terms = true;
  Index position = wanted.start / p.group, member = wanted.start % p.group;
  for (Index i = 0; i < count; ++i) {
    rows[i] = example.row(position, first_head + member);
    any_row_sees = hull(any_row_sees, rows[i].keys);
    every_row_sees = overlap(every_row_sees, rows[i].keys);
    rows_share_terms &= rows[i].bias == rows[0].bias && rows[i].mask == rows[0].mask;
    if (bounds) biases[i] = bounds.of_bias(p, task, rows[i]);
    if (++member == p.group) member = 0, ++position;
  }
  key_sizes = bounds ? bounds.of_keys(task, unit / p.key_heads) : nullptr;
}

bool Panel::read_queries(const Problem& p, const Task& task, Arena& arena, float* by_row) {
  queries = arena.take(p.width * kSide);
  const bool finite = read(p.query, task, p.width, p.scale, by_row, queries);
  for (Index i = 0; key_sizes && i < lanes; i += kLanes) {
    F sum{};
    for (Index j = 0; j < p.width; ++j) {
      sum += size_of(load<kLanes>(queries + j * kSide + i));
    }
    store(query_sizes + i, sum);
  }
  return finite;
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

bool Tile::select(const Problem& p, const Panel& panel, Range offered) {
  keys = overlap(offered, panel.any_row_sees);
  has_terms_ = bool(p.bias);
  has_low_bias_ = false;
  return keys.size() > 0 && (!panel.key_sizes || look_at_bias(panel)) &&
         (!p.mask || look_at_mask(p, panel));
}

bool Tile::look_at_bias(const Panel& panel) {
  Extremes all{kInfinity, -kInfinity};
  for (Index i = 0, block = keys.start / kSide; i < panel.count; ++i) {
    all.least = std::min(all.least, panel.biases[i][block].least);
    all.greatest = std::max(all.greatest, panel.biases[i][block].greatest);
  }
  has_terms_ = all.least != 0 || all.greatest != 0;
  has_low_bias_ = all.greatest < kLowBias;
  return all.greatest > -kInfinity;
}

bool Tile::has_no_weight(const Problem& p, const Panel& panel) const {
  if (!has_low_bias_) return false;
  constexpr float kRoomForRounding = 2;
  const Index block = keys.start / kSide;
  const float key_size = kRoomForRounding * panel.key_sizes[block];
  const float limit = p.soft_cap ? kRoomForRounding * p.soft_cap->limit() : kInfinity;
  bool all = true;
  for (Index i = 0; i < panel.count; ++i) {
    const float product = panel.query_sizes[i] * key_size;
    const float score = panel.biases[i][block].greatest + std::min(product, limit);
    all &= product < kInfinity && score - panel.tops[i] < kUnderflow;
  }
  return all;
}

bool Tile::look_at_mask(const Problem& p, const Panel& panel) {
  const Index stride = p.mask.differs_by_key(), count = stride ? keys.size() : 1;
  const Index rows = panel.rows_share_terms ? 1 : panel.count, first = keys.start * stride;
  bool any = false, all = true;
  auto scan = [&](auto bytes) JAXACT_INLINE {
    constexpr int N = decltype(bytes)::value;
    auto least = splat<N>(Bool{1}), greatest = splat<N>(Bool{0});
    for (Index i = 0; i < rows; ++i) {
      jaxact::for_each_vector<N>(count, [&](Index j) JAXACT_INLINE {
        const auto v = load<N>(panel.rows[i].mask + first + j);
        least = v < least ? v : least;
        greatest |= v;
      });
    }
    for (int j = 0; j < N; ++j) all &= least[j] != 0, any |= greatest[j] != 0;
  };
  count >= 16 ? scan(Constant<16>{}) : scan(Constant<1>{});
  has_terms_ |= !all;
  return any;
}

void Tile::score(const Problem& p, const Panel& panel, const Block& block, bool with_slopes,
                 Fetches& fetches) {
  const Index pitch = pitch_for(p.width);
  fetch_next_terms(p, panel, fetches);
  assign({block.key + (keys.start - block.keys.start) * pitch, pitch, 1, panel.queries, kSide,
          scores, kSide, keys.size(), panel.lanes, p.width},
         fetches);
  if (p.soft_cap) apply_cap(p, panel, with_slopes);
  if (has_terms_) add_terms(p, panel);
  if (overlap(keys, panel.every_row_sees).size() < keys.size()) apply_ranges(panel);
}

void Tile::fetch_next_terms(const Problem& p, const Panel& panel, Fetches& fetches) const {
  const Range later = overlap(panel.any_row_sees, {keys.stop, keys.stop + kSide});
  auto fetch = [&](const auto& operand, Type type, auto entries) {
    if (later.size() == 0 || !operand.differs_by_query() || !operand.differs_by_key()) return;
    const Index heads = operand.differs_by_head() ? std::min(p.group, panel.count) : 1;
    for (Index i = 0; i < heads; ++i) {
      fetches.add(panel.rows[i].*entries, type, p.keys, {0, ceil_div(panel.count - i, p.group)},
                  later);
    }
  };
  if (has_terms_) fetch(p.bias, Type::kF32, &Row::bias);
  fetch(p.kept, Type::kBool, &Row::kept);
}

void Tile::apply_cap(const Problem& p, const Panel& panel, bool with_slopes) {
  const SoftCap cap = *p.soft_cap;
  float *const values = scores, *const slopes = cap_slopes;
  auto apply = [&](auto function) JAXACT_INLINE {
    if (!with_slopes) {
      return for_each_vector(panel, [&](Index at) JAXACT_INLINE {
        store(values + at, function(load<kLanes>(values + at)).value);
      });
    }
    for_each_vector(panel, [&](Index at) JAXACT_INLINE {
      const Capped capped = function(load<kLanes>(values + at));
      store(values + at, capped.value);
      store(slopes + at, capped.slope);
    });
  };
  Ints<kLanes> is_far{};
  for_each_vector(panel, [&](Index at) JAXACT_INLINE {
    is_far |= size_of(load<kLanes>(values + at)) > cap.near();
  });
  if (any_lane<kLanes>(is_far)) return apply(cap);
  apply([&](F product) JAXACT_INLINE { return cap.near_zero(product); });
}

void Tile::add_terms(const Problem& p, const Panel& panel) {
  float *const values = scores, *const terms = factors;  // Those are drawn later.
  if (panel.rows_share_terms) {
    read_terms(p, panel.rows[0], keys, terms);
    return for_each_vector(panel, [&](Index at) JAXACT_INLINE {
      store(values + at, with_term(load<kLanes>(values + at), splat<kLanes>(terms[at / kSide])));
    });
  }
  for (Index i = 0; i < panel.count; ++i) read_terms(p, panel.rows[i], keys, by_row + i * kSide);
  transpose_rows(panel, terms);
  for_each_vector(panel, [&](Index at) JAXACT_INLINE {
    store(values + at, with_term(load<kLanes>(values + at), load<kLanes>(terms + at)));
  });
}

void Tile::draw(const Problem& p, const Panel& panel) {
  const Range own = keys;
  if (p.kept) {
    for (Index i = 0; i < panel.count; ++i) {
      const Bool* __restrict kept = panel.rows[i].kept;
      float* __restrict row = by_row + i * kSide;
      if (p.kept.differs_by_key()) {
        for (Index j = 0; j < own.size(); ++j) row[j] = kept[own.start + j] ? 1.f : 0.f;
      } else {
        std::fill_n(row, own.size(), *kept ? 1.f : 0.f);
      }
    }
    return transpose_rows(panel, factors);
  }
  const Dropout dropout = *p.dropout;
  uint32_t seeds[kSide] = {};
  for (Index i = 0; i < panel.count; ++i) seeds[i] = panel.rows[i].seed;
  for (Index i = 0; i < panel.lanes; i += kLanes) {
    float* at = factors + i;
    for (Index key = own.start; key < own.stop; ++key, at += kSide) {
      store(at, dropout.factor(load<kLanes>(seeds + i), key));
    }
  }
}

void Tile::multiply(const Panel& panel, float* values, const float* by) const {
  for_each_vector(panel, [&](Index at) JAXACT_INLINE {
    const F a = load<kLanes>(values + at), b = load<kLanes>(by + at);
    store(values + at, a == 0 ? a : b == 0 ? b : a * b);
  });
}

void Tile::transpose_rows(const Panel& panel, float* to) {
  std::fill(by_row + panel.count * kSide, by_row + panel.lanes * kSide, 0.f);
  transpose_matrix(by_row, panel.lanes, keys.size(), kSide, to, kSide);
}

void Tile::apply_ranges(const Panel& panel) {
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
