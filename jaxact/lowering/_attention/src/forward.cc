// Attention in tiles. Each row keeps its largest score so far, and sums that are relative to it.

#include "tiles.h"

namespace jaxact::attention {
namespace {

class ForwardPanel : public Panel {
 public:
  static Index floats_per_row(const Problem& p) { return p.width + p.value_width; }

  void start(const Problem& p, const Task& task, Arena& arena, float* by_row) {
    read_queries(p, task, arena, by_row);
    sums_ = arena.take(p.value_width * kSide);
    std::fill_n(sums_, p.value_width * kSide, 0.f);
    for (Index i = 0; i < kSide; ++i) tops[i] = i < count ? rows[i].sink : 0;
    for (Index i = 0; i < kSide; i += kLanes) {
      const Normalizer first = Normalizer::of_sinks(load<kLanes>(tops + i));
      store(tops + i, first.top);
      store(totals_ + i, first.total);
    }
  }

  void add(const Problem& p, Tile& tile, const Block& block, Fetches& fetches) {
    const Index keys = tile.keys.size(), pitch = pitch_for(p.value_width);
    tile.score(p, *this, block, false, fetches);
    for_each_tile<4, 1>(lanes / kLanes, [&](auto vectors, Index first) {
      exponentiate<decltype(vectors)::value>(tile.scores, keys, first * kLanes, p.value_width);
    });
    if (p.has_dropout()) {
      tile.draw(p, *this);
      tile.multiply(*this, tile.scores, tile.factors);
    }
    accumulate({block.value + (tile.keys.start - block.keys.start) * pitch, 1, pitch, tile.scores,
                kSide, sums_, kSide, p.value_width, lanes, keys},
               block.finite, fetches);
  }

  void finish(const Problem& p, const Task& task, const Outputs& outputs, float* by_row) {
    float inverses[kSide];
    for (Index i = 0; i < kSide; ++i) inverses[i] = inverse_of_total(totals_[i]);
    write(sums_, inverses, p.value_width, by_row, task[outputs.y]);
    for (Index i = 0; i < count; ++i) {
      task[outputs.top][rows[i].index] = tops[i];
      task[outputs.total][rows[i].index] = totals_[i];
    }
  }

 private:
  // Turns the scores of V vectors of rows into weights, and makes the sums relative to the new top.
  template <int V>
  void exponentiate(float* scores, Index keys, Index first, Index value_width) {
    F top[V], total[V] = {}, shrink[V];
    float *const begin = scores + first, *const end = begin + keys * kSide;
    unroll<V>([&](int v) JAXACT_INLINE { top[v] = load<kLanes>(tops + first + v * kLanes); });
    for (const float* at = begin; at < end; at += kSide) {
      unroll<V>([&](int v)
                    JAXACT_INLINE { top[v] = maximum(top[v], load<kLanes>(at + v * kLanes)); });
    }
    for (float* at = begin; at < end; at += kSide) {
      unroll<V>([&](int v) JAXACT_INLINE {
        const F weight = relative_weight(load<kLanes>(at + v * kLanes), top[v]);
        store(at + v * kLanes, weight);
        total[v] += weight;
      });
    }
    unroll<V>([&](int v) JAXACT_INLINE {
      const Index i = first + v * kLanes;
      shrink[v] = exp_nonpositive(below(load<kLanes>(tops + i), top[v]));
      store(tops + i, top[v]);
      store(totals_ + i, load<kLanes>(totals_ + i) * shrink[v] + total[v]);
    });
    for (float *at = sums_ + first, *stop = at + value_width * kSide; at < stop; at += kSide) {
      unroll<V>([&](int v) JAXACT_INLINE {
        store(at + v * kLanes, load<kLanes>(at + v * kLanes) * shrink[v]);
      });
    }
  }

  float* sums_;  // [value_width][row]
  float totals_[kSide];
};

void run_chunk(const Problem& p, const Task& task, const Bounds& bounds, const Outputs& outputs,
               Chunk chunk, Chunk next, Arena arena) {
  const Index unit = chunk.unit;
  const Range rows = chunk.rows;
  Block block(p, arena);
  Tile tile(arena);
  ForwardPanel panels[kMostPanels];
  const Index count = ceil_div(rows.size(), kSide);
  Range seen{0, 0};
  for (Index i = 0; i < count; ++i) {
    panels[i].select(p, task, bounds, unit, {rows.start + i * kSide, rows.stop});
    panels[i].start(p, task, arena, block.key);
    seen = hull(seen, panels[i].any_row_sees);
  }
  // Tiles with a low bias come last, when the tops tell whether they have any weight.
  Range put_off{0, 0};
  Fetches fetches;
  for (const bool is_last : {false, true}) {
    for_each_block(is_last ? put_off : seen, [&](Range keys) {
      bool is_read = false;
      for (Index i = 0; i < count; ++i) {
        if (!tile.select(p, panels[i], keys)) continue;
        if (tile.has_low_bias() && !is_last) put_off = hull(put_off, keys);
        if (tile.has_low_bias() != is_last || tile.has_no_weight(p, panels[i])) continue;
        if (!std::exchange(is_read, true)) {
          block.read(p, task, unit, keys);
          if (block.fetch_next(p, task, unit, seen, next, fetches)) {
            fetch_rows(p, chunk, task[outputs.y], Type::kF32, p.value_width, fetches);
          }
        }
        panels[i].add(p, tile, block, fetches);
      }
    });
  }
  for (Index i = 0; i < count; ++i) panels[i].finish(p, task, outputs, block.value);
}

// (*operands) -> (y, top, total), all in float32
void plan_attention(Attributes& attributes, Plan& plan) {
  constexpr Index kChunksPerThread = 4;  // No row's result depends on its chunk.
  const Problem p(attributes, plan);
  const Outputs outputs(p, plan);
  const Bounds bounds(p, plan);
  const Index per_row = ForwardPanel::floats_per_row(p);
  const Chunks chunks(p, kChunksPerThread * plan.threads, per_row);
  const auto scratch = plan.worker_scratch<float>(Block::floats(p) + Tile::kFloats +
                                                  product({chunks.panels, kSide, per_row}));
  const Index items = chunks.units * chunks.per_unit;
  const Index tasks = task_count(items, work_of(p));
  // The longest chunks go first: those of all units if many threads need that, or else those of
  // each, whose keys then stay in the cache.
  const bool by_turn = plan.has_many_threads() && tasks == items;
  auto run = [=](const Task& task) {
    auto chunk_of = [&](Index item) {
      return by_turn ? chunks.at(item % chunks.units, item / chunks.units)
                     : chunks.at(item / chunks.per_unit, item % chunks.per_unit);
    };
    const Range own = task.share(items);
    for (Index item = own.start; item < own.stop; ++item) {
      const Chunk next = by_turn ? Chunk{} : chunk_of(item + 1);
      run_chunk(p, task, bounds, outputs, chunk_of(item), next, {task[scratch]});
    }
  };
  plan.add_stage(tasks, run, by_turn ? Order::kAsListed : Order::kInShares);
}

const Kernel kAttention("attention", plan_attention);

}  // namespace
}  // namespace jaxact::attention
