// The gradients of attention, in the same tiles, from each row's saved top and total.
//
// A score's gradient is `weight * (dweight - mean)`, where `mean` is the row's `dy . y`. For a
// dominant weight that difference cancels. Since a row's gradients sum to 0, the tiles leave that
// one out, and it is added at the end as minus the sum of the others. A sink is one of those.

#include "tiles.h"

namespace jaxact::attention {
namespace {

// What the forward pass left, and the cotangent.
struct Inputs {
  FloatOperand dy;
  Operand<float> top, total, y;
};

// Where a task adds its gradients. The last two may be null. `sinks` has one for each row.
struct Gradients {
  float *query, *key, *value, *bias, *sinks;
};

// The gradients of one block's keys and values.
struct BlockSums {
  float *key, *value;
};

void add_row(const float* __restrict from, float factor, Index width, float* __restrict to) {
  for (Index i = 0; i < width; ++i) to[i] += factor * from[i];
}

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
  static Index floats_per_row(const Problem& p) {
    return pitch_for(p.width) + pitch_for(p.value_width) + 2 * p.width + p.value_width;
  }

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
           float* dbias, float* slopes) {
    const Index keys = tile.keys.size(), skipped = tile.keys.start - block.keys.start;
    const Index key_pitch = pitch_for(p.width), value_pitch = pitch_for(p.value_width);
    tile.score(p, *this, block, true);
    assign({block.value + skipped * value_pitch, value_pitch, 1, dy_, kSide, slopes, kSide, keys,
            lanes, p.value_width});
    if (p.has_dropout()) {
      tile.draw(p, *this);
      tile.multiply(*this, slopes, tile.factors);
    }
    for (Index i = 0; i < lanes; i += kLanes) differentiate(tile.scores, slopes, tile.keys, i);
    if (p.has_dropout()) tile.multiply(*this, tile.scores, tile.factors);
    if (dbias) add_to_bias(p, task, tile, slopes, dbias);
    if (p.soft_cap) tile.multiply(*this, slopes, tile.cap_slopes);
    accumulate({tile.scores, kSide, 1, dy_rows_, value_pitch, sums.value + skipped * value_pitch,
                value_pitch, keys, p.value_width, count},
               finite_);
    accumulate({slopes, kSide, 1, query_rows_, key_pitch, sums.key + skipped * key_pitch, key_pitch,
                keys, p.width, count},
               finite_);
    accumulate({block.key + skipped * key_pitch, 1, key_pitch, slopes, kSide, dqueries_, kSide,
                p.width, lanes, keys},
               block.finite);
  }

  void finish(const Problem& p, const Task& task, Index unit, Gradients to, float* by_row) {
    float scales[kSide];
    std::fill_n(scales, kSide, p.scale);
    write(dqueries_, scales, p.width, by_row, to.query);
    for (Index i = 0; i < count; ++i) {
      if (to.sinks) to.sinks[rows[i].index] = sink_slopes_[i];
      if (dominant_[i] < 0) continue;
      // The mean passes on a NaN in a row with a single key.
      float slope = 0 * means_[i] - others_[i];
      if (to.bias) to.bias[rows[i].bias - p.bias.data(task) + dominant_[i]] += slope;
      const Index key = p.key_row(unit / p.key_heads, dominant_[i], unit % p.key_heads) * p.width;
      const float* query = query_rows_ + i * pitch_for(p.width);
      p.key.read(task, key, p.width, 1, by_row);
      if (p.soft_cap) slope *= (*p.soft_cap)(splat<kLanes>(dot(query, by_row, p.width))).slope[0];
      add_row(by_row, slope * p.scale, p.width, to.query + rows[i].index * p.width);
      add_row(query, slope, p.width, to.key + key);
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
  void differentiate(float* scores, float* slopes, Range keys, Index first) {
    const F top = load<kLanes>(tops + first), inverse = load<kLanes>(inverses_ + first);
    const F mean = load<kLanes>(means_ + first);
    Ints<kLanes> dominant = load<kLanes>(dominant_ + first);
    F others{};
    Index at = first;
    for (int32_t key = keys.start; key < keys.stop; ++key, at += kSide) {
      const F e = exp_nonpositive(below(load<kLanes>(scores + at), top));
      const F weight = e == 0 ? F{} : e * inverse;
      const F any_slope = e == 0 ? F{} : weight * (load<kLanes>(slopes + at) - mean);
      const F slope = weight > kDominant ? F{} : any_slope;
      dominant = weight > kDominant ? splat<kLanes>(key) : dominant;
      others += slope;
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

void run_chunk(const Problem& p, const Task& task, const Bounds& bounds, const Inputs& inputs,
               Gradients to, Index unit, Range rows, Arena arena) {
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
  for_each_block(seen, [&](Range keys) {
    bool is_read = false;
    for (Index i = 0; i < count; ++i) {
      if (!tile.select(p, panels[i], keys) || tile.has_no_weight(p, panels[i])) continue;
      if (!std::exchange(is_read, true)) {
        block.read(p, task, unit, keys);
        std::fill_n(sums.key, keys.size() * key_pitch, 0.f);
        std::fill_n(sums.value, keys.size() * value_pitch, 0.f);
      }
      panels[i].add(p, task, tile, block, sums, to.bias, slopes);
    }
    Index row = p.key_row(unit / p.key_heads, keys.start, unit % p.key_heads);
    for (Index j = 0; is_read && j < keys.size(); ++j, row += p.key_heads) {
      add_row(sums.key + j * key_pitch, 1, p.width, to.key + row * p.width);
      add_row(sums.value + j * value_pitch, 1, p.value_width, to.value + row * p.value_width);
    }
  });
  for (Index i = 0; i < count; ++i) panels[i].finish(p, task, unit, to, block.key);
}

// No two tasks may add to the same entry. A team of units has tasks of its own, and is one unit
// unless several share entries of a wanted bias. With few teams, their rows are split into parts,
// and each part after the first has its own copy of the gradients of the keys and values.
class Backward {
 public:
  Backward(Attributes& attributes, Plan& plan)
      : p_(attributes, plan),
        key_floats_(product({p_.key_rows, p_.width})),
        value_floats_(product({p_.key_rows, p_.value_width})),
        inputs_{FloatOperand(plan, p_.query.type(), product({p_.rows, p_.value_width})),
                plan.operand<float>(p_.rows), plan.operand<float>(p_.rows),
                plan.operand<float>(product({p_.rows, p_.value_width}))},
        bounds_(p_, plan),
        dquery_(plan.result<float>(product({p_.rows, p_.width}))),
        dkey_(plan.result<float>(key_floats_)),
        dvalue_(plan.result<float>(value_floats_)),
        chunks_(p_, kWantedTasks, BackwardPanel::floats_per_row(p_)),
        teams_(chunks_.units) {
    constexpr Index kMostCopiedFloats = Index{1} << 24;
    Index most_parts = 1 + kMostCopiedFloats / (key_floats_ + value_floats_);
    if (attributes.flag("bias_gradient")) {
      const Broadcast<float>& bias = p_.bias;
      require(bias.differs_by_key(), "the bias must vary along the keys");
      dbias_ = plan.result<float>(bias.elements());
      team_floats_ = p_.keys * (bias.differs_by_query() ? p_.queries : 1);
      if (bias.differs_by_head()) team_floats_ *= p_.group;
      teams_ = bias.elements() / team_floats_;
      // Parts must not share a row of the bias.
      if (!bias.differs_by_query() || chunks_.panels * kSide % p_.group) most_parts = 1;
    }
    if (p_.sinks) dsinks_ = plan.result<float>(p_.rows);
    const Index tasks = task_count(kWantedTasks, 2 * work_of(p_));
    parts_ = std::min({ceil_div(tasks, teams_), chunks_.per_unit, most_parts});
    copies_ = plan.shared_scratch<float>((parts_ - 1) * (key_floats_ + value_floats_));
    scratch_ = plan.worker_scratch<float>(
        2 * Block::floats(p_) + Tile::kFloats + kTileValues +
        product({chunks_.panels, kSide, BackwardPanel::floats_per_row(p_)}));
  }

  void add_stages(Plan& plan) const {
    const Index floats = parts_ * (key_floats_ + value_floats_);
    plan.add_stage(task_count(floats, floats), [*this](const Task& task) { clear(task); });
    plan.add_stage(task_count(teams_ * parts_, 2 * work_of(p_)),
                   [*this](const Task& task) { run(task); });
    if (parts_ == 1) return;
    plan.add_stage(task_count(floats, floats), [*this](const Task& task) { add_up(task); });
  }

 private:
  static constexpr Index kWantedTasks = 16;

  Gradients gradients_of(const Task& task, Index part) const {
    float* dbias = dbias_ ? task[*dbias_] : nullptr;
    float* dsinks = dsinks_ ? task[*dsinks_] : nullptr;
    if (part == 0) return {task[dquery_], task[dkey_], task[dvalue_], dbias, dsinks};
    float* copy = task[copies_] + (part - 1) * (key_floats_ + value_floats_);
    return {task[dquery_], copy, copy + key_floats_, dbias, dsinks};
  }

  void clear(const Task& task) const {
    auto clear_share = [&](float* array, Index size) {
      std::fill_n(array + task.share(size).start, task.share(size).size(), 0.f);
    };
    for (Index part = 0; part < parts_; ++part) {
      clear_share(gradients_of(task, part).key, key_floats_);
      clear_share(gradients_of(task, part).value, value_floats_);
    }
    if (dbias_) clear_share(task[*dbias_], p_.bias.elements());
  }

  void run(const Task& task) const {
    const Range own = task.share(teams_ * parts_);
    for (Index item = own.start; item < own.stop; ++item) {
      const Index team = item / parts_, part = item % parts_;
      if (!dbias_) {
        run_part(task, team, part);
        continue;
      }
      for (Index unit = 0; unit < chunks_.units; ++unit) {
        const Entries<float> own = p_.bias.of_example(task, unit / p_.key_heads);
        const Index bias = own.of_row(unit % p_.key_heads * p_.group, 0) - p_.bias.data(task);
        if (bias / team_floats_ == team) run_part(task, unit, part);
      }
    }
  }

  // The parts take chunks in turn, which evens out a causal mask. The last rows go first.
  void run_part(const Task& task, Index unit, Index part) const {
    for (Index chunk = chunks_.per_unit - 1 - part; chunk >= 0; chunk -= parts_) {
      run_chunk(p_, task, bounds_, inputs_, gradients_of(task, part), unit, chunks_.rows_of(chunk),
                {task[scratch_]});
    }
  }

  void add_up(const Task& task) const {
    const Range keys = task.share(key_floats_), values = task.share(value_floats_);
    for (Index part = 1; part < parts_; ++part) {
      const Gradients copy = gradients_of(task, part);
      add_row(copy.key + keys.start, 1, keys.size(), task[dkey_] + keys.start);
      add_row(copy.value + values.start, 1, values.size(), task[dvalue_] + values.start);
    }
  }

  Problem p_;
  Index key_floats_, value_floats_;
  Inputs inputs_;
  Bounds bounds_;
  Result<float> dquery_, dkey_, dvalue_;
  std::optional<Result<float>> dbias_, dsinks_;
  Chunks chunks_;
  Index teams_, team_floats_ = 0, parts_;
  SharedScratch<float> copies_;
  WorkerScratch<float> scratch_;
};

// (*operands, dy, top, total, y) -> (dquery, dkey, dvalue, any dbias, any dsinks), all in float32
void plan_attention_grad(Attributes& attributes, Plan& plan) {
  Backward(attributes, plan).add_stages(plan);
}

const Kernel kAttentionGrad("attention_grad", plan_attention_grad);

}  // namespace
}  // namespace jaxact::attention
