// The gradients of attention, in the same tiles, from each row's saved top and total.
//
// A score's gradient is `weight * (dweight - mean)`, where `mean` is the row's `dy . y`. For a
// dominant weight that difference cancels. Since a row's gradients sum to 0, the tiles leave that
// one out, and it is added at the end as minus the sum of the others. A sink is one of those.

#include "backward.h"

namespace jaxact::attention {
namespace {

// The gradients of one block's keys and values.
struct BlockSums {
  float *key, *value;
};

float dot(const float* a, const float* b, Index width) {
  F sum{};
  for (Index i = 0; i < width; i += kLanes) {
    const Index count = std::min<Index>(kLanes, width - i);
    sum += load_first(a + i, count) * load_first(b + i, count);
  }
  return sum_lanes(sum);
}

class BackwardPanel : public Panel {
 public:
  void start(const Problem& p, const Task& task, const Inputs& inputs, Arena& arena) {
    const Index pitch = pitch_for(p.value_width);
    query_rows_ = arena.take(kSide * pitch_for(p.width));
    dy_rows_ = arena.take(kSide * pitch);
    dy_ = arena.take(p.value_width * kSide);
    dqueries_ = arena.take(p.width * kSide);
    finite_ = read_queries(p, task, arena, query_rows_);
    finite_ &= read(inputs.dy, task, p.value_width, 1, dy_rows_, dy_);
    std::fill_n(dqueries_, p.width * kSide, 0.f);
    std::fill_n(others_, kSide, 0.f);
    std::fill_n(dominant_, kSide, -1);
    for (Index i = 0; i < count; ++i) {
      const Index row = rows[i].index;
      tops[i] = task[inputs.top][row];
      inverses_[i] = inverse_of_total(task[inputs.total][row]);
      const float* y = task[inputs.y] + row * p.value_width;
      means_[i] = dot(dy_rows_ + i * pitch, y, p.value_width);
      if (p.sinks) others_[i] = sink_slopes_[i] = sink_slope(i, y, p.value_width);
    }
    for (Index i = count; i < lanes; ++i) tops[i] = inverses_[i] = means_[i] = 0;
  }

  // `slopes` is room for a tile.
  void add(const Problem& p, const Task& task, Tile& tile, const Block& block, BlockSums sums,
           float* dbias, float* slopes, Fetches& fetches) {
    const Index keys = tile.keys.size(), skipped = tile.keys.start - block.keys.start;
    const Index key_pitch = pitch_for(p.width), value_pitch = pitch_for(p.value_width);
    tile.score(p, *this, block, true, fetches);
    assign({block.value + skipped * value_pitch, value_pitch, 1, dy_, kSide, slopes, kSide, keys,
            lanes, p.value_width},
           fetches);
    if (p.has_dropout()) {
      tile.draw(p, *this);
      tile.multiply(*this, slopes, tile.factors);
    }
    for (Index i = 0; i < lanes; i += kLanes) {
      if (any_lane<kLanes>(load<kLanes>(inverses_ + i) > kDominant)) {
        differentiate<true>(tile.scores, slopes, tile.keys, i);
      } else {
        differentiate<false>(tile.scores, slopes, tile.keys, i);
      }
    }
    if (p.has_dropout()) tile.multiply(*this, tile.scores, tile.factors);
    if (dbias) add_to_bias(p, task, tile, slopes, dbias);
    if (p.soft_cap) tile.multiply(*this, slopes, tile.cap_slopes);
    accumulate({tile.scores, kSide, 1, dy_rows_, value_pitch, sums.value + skipped * value_pitch,
                value_pitch, keys, p.value_width, count},
               finite_, fetches);
    accumulate({slopes, kSide, 1, query_rows_, key_pitch, sums.key + skipped * key_pitch, key_pitch,
                keys, p.width, count},
               finite_, fetches);
    accumulate({block.key + skipped * key_pitch, 1, key_pitch, slopes, kSide, dqueries_, kSide,
                p.width, lanes, keys},
               block.finite, fetches);
  }

  void finish(const Problem& p, const Task& task, Index unit, Gradients to, float* by_row) {
    float scales[kSide];
    std::fill_n(scales, kSide, p.scale);
    write(dqueries_, scales, p.width, by_row, to.query);
    for (Index i = 0; i < count; ++i) {
      if (to.sinks) to.sinks[rows[i].index] = sink_slopes_[i];
      to.dominant[rows[i].index].key = dominant_[i];
      if (dominant_[i] < 0) continue;
      // The mean passes on a NaN in a row with a single key.
      float slope = 0 * means_[i] - others_[i];
      if (to.bias) to.bias[rows[i].bias - p.bias.data(task) + dominant_[i]] += slope;
      const Index key = p.key_row(unit / p.key_heads, dominant_[i], unit % p.key_heads) * p.width;
      const float* query = query_rows_ + i * pitch_for(p.width);
      p.key.read(task, key, p.width, 1, by_row);
      if (p.soft_cap) slope *= (*p.soft_cap)(splat<kLanes>(dot(query, by_row, p.width))).slope[0];
      add_row(by_row, slope * p.scale, p.width, to.query + rows[i].index * p.width);
      to.dominant[rows[i].index].slope = slope;
    }
  }

 private:
  // A row without keys has a `y` of zeros, and no gradient even if its `dy` is not finite.
  float sink_slope(Index i, const float* y, Index width) const {
    if (std::all_of(y, y + width, [](float entry) { return entry == 0; })) return 0;
    const F weight = exp_nonpositive(below(splat<kLanes>(rows[i].sink), splat<kLanes>(tops[i])));
    return -weight[0] * inverses_[i] * means_[i];
  }

  void add_to_bias(const Problem& p, const Task& task, const Tile& tile, const float* slopes,
                   float* dbias) const {
    transpose_matrix(slopes, tile.keys.size(), lanes, kSide, tile.by_row, kSide);
    for (Index i = 0; i < count; ++i) {
      const Index first = rows[i].bias - p.bias.data(task) + tile.keys.start;
      add_row(tile.by_row + i * kSide, 1, tile.keys.size(), dbias + first);
    }
  }

  // For one vector of rows, turns scores into weights, and the weights' gradients into the scores'.
  template <bool HasDominant>
  void differentiate(float* scores, float* slopes, Range keys, Index first) {
    const F top = load<kLanes>(tops + first), inverse = load<kLanes>(inverses_ + first);
    const F mean = load<kLanes>(means_ + first);
    Ints<kLanes> dominant = load<kLanes>(dominant_ + first);
    F others{};
    Index at = first;
    for (int32_t key = keys.start; key < keys.stop; ++key, at += kSide) {
      const F e = relative_weight(load<kLanes>(scores + at), top);
      const F weight = e == 0 ? F{} : e * inverse;
      F slope = e == 0 ? F{} : weight * (load<kLanes>(slopes + at) - mean);
      if constexpr (HasDominant) {
        slope = weight > kDominant ? F{} : slope;
        dominant = weight > kDominant ? splat<kLanes>(key) : dominant;
        others += slope;
      }
      store(scores + at, weight);
      store(slopes + at, slope);
    }
    store(dominant_ + first, dominant);
    store(others_ + first, load<kLanes>(others_ + first) + others);
  }

  float *query_rows_, *dy_rows_;  // [row][width]
  float *dy_, *dqueries_;         // [width][row]
  float inverses_[kSide], means_[kSide], others_[kSide], sink_slopes_[kSide];
  int32_t dominant_[kSide];  // The key with a dominant weight, or -1.
  bool finite_;
};

}  // namespace

Index floats_per_backward_row(const Problem& p) {
  return pitch_for(p.width) + pitch_for(p.value_width) + 2 * p.width + p.value_width;
}

Index backward_floats(const Problem& p, Index panels) {
  return 2 * Block::floats(p) + Tile::kFloats + kTileValues +
         product({panels, kSide, floats_per_backward_row(p)});
}

void add_gradients(const Problem& p, const Task& task, const Bounds& bounds, const Inputs& inputs,
                   Gradients to, Chunk chunk, Chunk next, Arena arena) {
  const Index unit = chunk.unit;
  const Range rows = chunk.rows;
  const Index key_pitch = pitch_for(p.width), value_pitch = pitch_for(p.value_width);
  Block block(p, arena);
  Tile tile(arena);
  float* slopes = arena.take(kTileValues);
  const BlockSums sums{arena.take(kSide * key_pitch), arena.take(kSide * value_pitch)};
  BackwardPanel panels[kMostPanels];
  const Index count = ceil_div(rows.size(), kSide);
  Range seen{0, 0};
  for (Index i = 0; i < count; ++i) {
    panels[i].select(p, task, bounds, unit, {rows.start + i * kSide, rows.stop});
    panels[i].start(p, task, inputs, arena);
    seen = hull(seen, panels[i].any_row_sees);
  }
  Fetches fetches;
  for_each_block(seen, [&](Range keys) {
    bool is_read = false;
    for (Index i = 0; i < count; ++i) {
      if (!tile.select(p, panels[i], keys) || tile.has_no_weight(p, panels[i])) continue;
      if (!std::exchange(is_read, true)) {
        block.read(p, task, unit, keys);
        fetch_keys(p, unit, keys, to.key, Type::kF32, p.width, fetches);
        fetch_keys(p, unit, keys, to.value, Type::kF32, p.value_width, fetches);
        if (block.fetch_next(p, task, unit, seen, next, fetches)) {
          fetch_rows(p, chunk, to.query, Type::kF32, p.width, fetches);
          fetch_rows(p, next, inputs.dy.data(task), inputs.dy.type(), p.value_width, fetches);
          fetch_rows(p, next, task[inputs.y], Type::kF32, p.value_width, fetches);
        }
        std::fill_n(sums.key, keys.size() * key_pitch, 0.f);
        std::fill_n(sums.value, keys.size() * value_pitch, 0.f);
      }
      panels[i].add(p, task, tile, block, sums, to.bias, slopes, fetches);
    }
    Index row = p.key_row(unit / p.key_heads, keys.start, unit % p.key_heads);
    for (Index j = 0; is_read && j < keys.size(); ++j, row += p.key_heads) {
      add_row(sums.key + j * key_pitch, 1, p.width, to.key + row * p.width);
      add_row(sums.value + j * value_pitch, 1, p.value_width, to.value + row * p.value_width);
    }
  });
  for (Index i = 0; i < count; ++i) panels[i].finish(p, task, unit, to, block.key);
}

}  // namespace jaxact::attention
