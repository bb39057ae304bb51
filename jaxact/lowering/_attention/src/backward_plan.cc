// How the gradients of attention are shared among threads.
//
// No two tasks may add to the same entry. So a task has a *team*: one unit, or all those that share
// entries of a wanted bias. If there are too few teams for the threads, several chunks of each run
// at once, in *waves*. All but the first chunk of a wave then add to copies of the gradients of the
// keys and values. The copies are added up in the chunks' order, so the sums are the same either
// way.

#include <memory>

#include "backward.h"

namespace jaxact::attention {
namespace {

class Backward : public std::enable_shared_from_this<Backward> {
 public:
  Backward(Attributes& attributes, Plan& plan)
      : p_(attributes, plan),
        inputs_(p_, plan),
        bounds_(p_, plan),
        chunks_(p_, wanted_chunks(p_), floats_per_backward_row(p_)),
        key_floats_(product({p_.key_rows, p_.width})),
        value_floats_(product({p_.key_rows, p_.value_width})),
        threads_(plan.threads),
        teams_(chunks_.units),
        dquery_(plan.result<float>(product({p_.rows, p_.width}))),
        dkey_(plan.result<float>(key_floats_)),
        dvalue_(plan.result<float>(value_floats_)) {
    bool chunks_share_bias = false;
    if (attributes.flag("bias_gradient")) {
      const Broadcast<float>& bias = p_.bias;
      require(bias.differs_by_key(), "the bias must vary along the keys");
      dbias_ = plan.result<float>(bias.elements());
      team_floats_ = p_.keys * (bias.differs_by_query() ? p_.queries : 1);
      if (bias.differs_by_head()) team_floats_ *= p_.group;
      teams_ = bias.elements() / team_floats_;
      chunks_share_bias = !bias.differs_by_query() || chunks_.panels * kSide % p_.group;
    }
    if (p_.sinks) dsinks_ = plan.result<float>(p_.rows);
    at_once_ = chunks_share_bias ? 1 : chunks_in_a_wave();
    copies_ = plan.shared_scratch<float>((at_once_ - 1) * (key_floats_ + value_floats_));
    dominant_ = plan.shared_scratch<Dominant>(p_.rows);
    scratch_ = plan.worker_scratch<float>(backward_floats(p_, chunks_.panels));
  }

  void add_stages(Plan& plan) const {
    const auto self = shared_from_this();
    const Index floats = at_once_ * (key_floats_ + value_floats_), work = 2 * work_of(p_);
    plan.add_stage(task_count(floats, floats), [self](const Task& task) { self->clear(task); });
    if (at_once_ == 1) {
      plan.add_stage(task_count(teams_, work), [self](const Task& task) { self->run_teams(task); });
    }
    for (Index first = 0; at_once_ > 1 && first < chunks_.per_unit; first += at_once_) {
      const Range turns{first, std::min(first + at_once_, chunks_.per_unit)};
      plan.add_stage(
          task_count(teams_ * turns.size(), work / chunks_.per_unit * turns.size()),
          [self, turns](const Task& task) { self->run_wave(task, turns); }, Order::kAsListed);
      plan.add_stage(task_count(floats, floats),
                     [self, turns](const Task& task) { self->add_up(task, turns); });
    }
    plan.add_stage(task_count(chunks_.units, p_.rows * p_.width),
                   [self](const Task& task) { self->add_dominant(task); });
  }

 private:
  // They set the order of the sums, so their number follows the shapes alone.
  static Index wanted_chunks(const Problem& p) {
    constexpr Index kFew = 16, kMany = 128, kEnoughRows = 6 * kSide, kLeastRows = 4 * kSide;
    if (p.rows >= kMany * kLeastRows) return kMany;  // Such a call could fill a large machine.
    return std::clamp(p.rows / kEnoughRows, kFew, kMany);
  }

  Index chunks_in_a_wave() const {
    constexpr Index kTasksPerThread = 4, kFreeFloats = Index{1} << 18;
    const Index room = std::max<Index>(threads_, 32) << 20;  // For the copies.
    const Index wanted = teams_ % threads_ == 0 ? 1 : ceil_div(kTasksPerThread * threads_, teams_);
    if (wanted == 1 || task_count(2, 2 * work_of(p_)) == 1) return 1;
    const Index floats = key_floats_ + value_floats_;
    const Index most = std::min(std::max(wanted, kFreeFloats / floats), 1 + room / floats);
    return ceil_div(chunks_.per_unit, ceil_div(chunks_.per_unit, most));
  }

  Gradients gradients_of(const Task& task, Index copy) const {
    float* key = copy ? task[copies_] + (copy - 1) * (key_floats_ + value_floats_) : task[dkey_];
    return {.query = task[dquery_],
            .key = key,
            .value = copy ? key + key_floats_ : task[dvalue_],
            .bias = dbias_ ? task[*dbias_] : nullptr,
            .sinks = dsinks_ ? task[*dsinks_] : nullptr,
            .dominant = task[dominant_]};
  }

  static void clear_share(const Task& task, float* array, Index size) {
    std::fill_n(array + task.share(size).start, task.share(size).size(), 0.f);
  }

  void clear(const Task& task) const {
    for (Index copy = 0; copy < at_once_; ++copy) {
      clear_share(task, gradients_of(task, copy).key, key_floats_);
      clear_share(task, gradients_of(task, copy).value, value_floats_);
    }
    if (dbias_) clear_share(task, task[*dbias_], p_.bias.elements());
  }

  template <class Visit>
  void for_each_unit(const Task& task, Index team, Visit visit) const {
    if (!dbias_) return visit(team);
    for (Index unit = 0; unit < chunks_.units; ++unit) {
      const Entries<float> own = p_.bias.of_example(task, unit / p_.key_heads);
      const Index bias = own.of_row(unit % p_.key_heads * p_.group, 0) - p_.bias.data(task);
      if (bias / team_floats_ == team) visit(unit);
    }
  }

  void run(const Task& task, Index copy, Chunk chunk, Chunk next) const {
    add_gradients(p_, task, bounds_, inputs_, gradients_of(task, copy), chunk, next,
                  {task[scratch_]});
  }

  void run_teams(const Task& task) const {
    const Range own = task.share(teams_);
    for (Index team = own.start; team < own.stop; ++team) {
      const Chunk after = dbias_ ? Chunk{} : chunks_.at(team + 1, 0);
      for_each_unit(task, team, [&](Index unit) {
        for (Index turn = 0; turn < chunks_.per_unit; ++turn) {
          const bool is_last = turn + 1 == chunks_.per_unit;
          run(task, 0, chunks_.at(unit, turn), is_last ? after : chunks_.at(unit, turn + 1));
        }
      });
    }
  }

  void run_wave(const Task& task, Range turns) const {
    const Range own = task.share(teams_ * turns.size());
    for (Index item = own.start; item < own.stop; ++item) {
      const Index copy = item / teams_;
      for_each_unit(task, item % teams_,
                    [&](Index unit) { run(task, copy, chunks_.at(unit, turns.start + copy), {}); });
    }
  }

  void add_up(const Task& task, Range turns) const {
    auto move_share = [&](float* from, Index size, float* to) {
      const Range own = task.share(size);
      add_row(from + own.start, 1, own.size(), to + own.start);
      if (turns.stop < chunks_.per_unit) clear_share(task, from, size);
    };
    for (Index copy = 1; copy < turns.size(); ++copy) {
      move_share(gradients_of(task, copy).key, key_floats_, task[dkey_]);
      move_share(gradients_of(task, copy).value, value_floats_, task[dvalue_]);
    }
  }

  void add_dominant(const Task& task) const {
    const Range own = task.share(chunks_.units);
    float* query = task[scratch_];
    for (Index unit = own.start; unit < own.stop; ++unit) {
      const Index example = unit / p_.key_heads, key_head = unit % p_.key_heads;
      for (Index position = 0; position < p_.queries; ++position) {
        const Index first = (example * p_.queries + position) * p_.heads + key_head * p_.group;
        for (Index row = first; row < first + p_.group; ++row) {
          const Dominant dominant = task[dominant_][row];
          if (dominant.key < 0) continue;
          p_.query.read(task, row * p_.width, p_.width, p_.scale, query);
          add_row(query, dominant.slope, p_.width,
                  task[dkey_] + p_.key_row(example, dominant.key, key_head) * p_.width);
        }
      }
    }
  }

  Problem p_;
  Inputs inputs_;
  Bounds bounds_;
  Chunks chunks_;
  Index key_floats_, value_floats_, threads_, teams_, team_floats_ = 0, at_once_;
  Result<float> dquery_, dkey_, dvalue_;
  std::optional<Result<float>> dbias_, dsinks_;
  SharedScratch<float> copies_;
  SharedScratch<Dominant> dominant_;
  WorkerScratch<float> scratch_;
};

// (*operands, dy, top, total, y) -> (dquery, dkey, dvalue, any dbias, any dsinks), all in float32
void plan_attention_grad(Attributes& attributes, Plan& plan) {
  std::make_shared<Backward>(attributes, plan)->add_stages(plan);
}

const Kernel kAttentionGrad("attention_grad", plan_attention_grad);

}  // namespace
}  // namespace jaxact::attention
