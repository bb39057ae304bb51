// Logsumexp and cross-entropy of contiguous rows, and logsumexp of columns, by the formulas of
// losses.py.

#include "row_groups.h"
#include "slabs.h"

namespace jaxact::softmax {
namespace {

// As in shapes/_softmax.py. Any other label that names no class gives NaN.
constexpr int32_t kIgnored = -1;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <class Walk, class T>
JAXACT_INLINE inline F top_of(const Walk& walk, const T* x) {
  return maximum(splat<kLanes>(kLeastTop), walk.max(x));
}

// The sum of exp(x - top), less the 1 of the largest entry. It is -1 for an empty row.
template <class Walk, class T>
JAXACT_INLINE inline F rest_of(const Walk& walk, const T* x, F top) {
  const auto [ties, rest] = walk.template sum<2>([&](auto at) JAXACT_INLINE {
    at.prefetch(x);
    const F v = at.get(x, -kInfinity);
    return Several<2>{v >= top ? splat<kLanes>(1.f) : F{},
                      v >= top ? F{} : exp_nonpositive(v - top)};
  });
  return ties - 1 + rest;
}

// The logarithm of the sum, and its rest.
template <class Walk, class T>
JAXACT_INLINE inline Several<2> logsumexp_of(const Walk& walk, const T* x) {
  const F top = top_of(walk, x), signed_rest = rest_of(walk, x, top);
  const F rest = maximum(signed_rest, F{});
  return {signed_rest < 0 ? F{} - kInfinity : top + log_of_one_plus(rest), rest};
}

// dx = factor * exp(x - top) - offset
template <class Group, class T>
JAXACT_INLINE inline void write_softmax(const Group& group, const T* x, F top, F factor, F offset,
                                        T* dx) {
  group.assign(dx, [&](auto at) JAXACT_INLINE {
    at.prefetch(x);
    const F v = at.get(x, 0), weight = factor * exp_nonpositive(below(v, top));
    return (v == -kInfinity ? F{} : weight) - offset;
  });
}

// x -> (y, rest), in float32
template <class T>
void plan_logsumexp(Attributes& attributes, Plan& plan) {
  const Rows rows(attributes);
  const auto data = plan.operand<T>(rows.elements);
  const auto y = plan.result<float>(rows.count), rests = plan.result<float>(rows.count);
  rows.add_stage(plan, [=](const Task& task, auto&& group) {
    const auto [total, rest] = logsumexp_of(group.walk, group.read(task[data]));
    group.write_per_row(task[y], total);
    group.write_per_row(task[rests], rest);
  });
}

// The same for slabs that are at least a vector wide. Each item is a strip of one of them.
template <class T>
void plan_column_logsumexp(Attributes& attributes, Plan& plan) {
  const Slabs slabs(attributes);
  require(slabs.inner >= kMostLanes, "the slabs are too narrow");
  const Index count = product({slabs.outer, slabs.inner}), per_slab = slabs.inner / kMostLanes;
  const auto data = plan.operand<T>(slabs.elements);
  const auto y = plan.result<float>(count), rests = plan.result<float>(count);
  plan.add_stage(task_count(slabs.outer * per_slab, slabs.elements), [=](const Task& task) {
    const Columns walk{slabs.length, slabs.inner, 2 * kCacheLineBytes / sizeof(T)};
    const Range own = task.share(slabs.outer * per_slab);
    for (Index item = own.start; item < own.stop; ++item) {
      const Index slab = item / per_slab, strip = item % per_slab, first = strip * kMostLanes;
      // A slab's last strip also takes the columns that are left over.
      const Index width = strip + 1 < per_slab ? kMostLanes : slabs.inner - first;
      for_each_vector<kLanes>(width, [&](Index column) {
        const auto [total, rest] =
            logsumexp_of(walk, task[data] + slab * slabs.size + first + column);
        store(task[y] + slab * slabs.inner + first + column, total);
        store(task[rests] + slab * slabs.inner + first + column, rest);
      });
    }
  });
}

// (dy, x, rest) -> dx
template <class T>
void plan_logsumexp_grad(Attributes& attributes, Plan& plan) {
  const Rows rows(attributes);
  const auto dy = plan.operand<float>(rows.count);
  const auto data = plan.operand<T>(rows.elements);
  const auto rests = plan.operand<float>(rows.count);
  const auto result = plan.result<T>(rows.elements);
  rows.add_stage(plan, [=](const Task& task, auto&& group) {
    const auto* x = group.read(task[data]);
    const F factor = group.read_per_row(task[dy]) / (1 + group.read_per_row(task[rests]));
    group.write(task[result], [&](auto* dx) JAXACT_INLINE {
      write_softmax(group, x, top_of(group.walk, x), factor, F{}, dx);
    });
  });
}

// The targets of a row are `keep * labels + spread`.
struct Smoothing {
  Smoothing(float smoothing, Index classes)
      : classes(classes), keep(1 - smoothing), spread(smoothing / double(classes)) {}

  Index classes;
  float keep, spread;
};

// Labels that each name one class.
struct Classes : Smoothing {
  using Label = int32_t;
  using Smoothing::Smoothing;
  static Index labels_per_row(Index) { return 1; }

  template <class Group, class T>
  F loss(Group& group, const Label* labels, const T* x, F top, F rest) const {
    labels += group.first();
    F loss = log_of_one_plus(rest);
    if (keep != 0) loss -= keep * below(pick(group, labels, x), top);
    if (spread != 0) {
      loss -= group.walk.template sum<1>([&](auto at) JAXACT_INLINE {
        return Several<1>{spread * below(at.get(x, kInfinity), top)};
      })[0];
    }
    return group.gather([&](Index i) JAXACT_INLINE {
      return is_class(labels[i]) ? loss[i] : labels[i] == kIgnored ? 0 : kNan;
    });
  }

  template <class Group, class T>
  void gradient(Group& group, const Label* labels, const T* x, F rest, F dy, T* dx) const {
    labels += group.first();
    const F top = top_of(group.walk, x), inverse = 1 / (1 + rest);
    const F spreads =
        group.gather([&](Index i) { return is_class(labels[i]) ? dy[i] * spread : 0; });
    write_softmax(group, x, top, dy * inverse, spreads, dx);
    const F p = exp_nonpositive(below(pick(group, labels, x), top)) * inverse;
    const float others = spread * (classes - 1), target = keep + spread;
    const F slope = dy * (p > kDominant ? p * (others - target * rest) : p - target);
    for (Index i = 0; i < group.count; ++i) {
      if (is_class(labels[i])) store(dx + group.place(i, labels[i]), splat<1>(slope[i]));
      if (labels[i] != kIgnored) continue;
      for (Index column = 0; column < classes; ++column) dx[group.place(i, column)] = T{};
    }
  }

  bool is_class(Label label) const { return label >= 0 && label < classes; }

  template <class Group, class T>
  F pick(const Group& group, const Label* labels, const T* x) const {
    return group.gather([&](Index i) JAXACT_INLINE {
      return is_class(labels[i]) ? load<1>(x + group.place(i, labels[i]))[0] : 0;
    });
  }
};

// Labels that give each class a probability.
struct Probabilities : Smoothing {
  using Label = float;
  using Smoothing::Smoothing;
  static Index labels_per_row(Index classes) { return classes; }

  template <class Group, class T>
  F loss(Group& group, const Label* all_labels, const T* x, F top, F rest) const {
    const Label* labels = group.read(all_labels, 1);
    const F log_total = log_of_one_plus(rest);
    return group.walk.template sum<1>([&](auto at) JAXACT_INLINE {
      at.prefetch(labels);
      const F t = targets(at, labels);
      return Several<1>{t == 0 ? F{} : t * (log_total - below(at.get(x, 0), top))};
    })[0];
  }

  template <class Group, class T>
  void gradient(Group& group, const Label* all_labels, const T* x, F rest, F dy, T* dx) const {
    const Label* labels = group.read(all_labels, 1);
    const F top = top_of(group.walk, x), inverse = 1 / (1 + rest);
    // Only a dominant entry reaches this.
    const F peak = inverse > kDominant ? top : splat<kLanes>(kNan);
    const Several<2> sums = group.walk.template sum<2>([&](auto at) JAXACT_INLINE {
      const F v = at.get(x, -kInfinity), t = targets(at, labels);
      return Several<2>{v >= peak ? F{} : t, v >= peak ? t : F{}};
    });
    const F others = sums[0], factor = (sums[0] + sums[1]) * inverse;
    group.assign(dx, [&](auto at) JAXACT_INLINE {
      at.prefetch(x, labels);
      const F v = at.get(x, 0), t = targets(at, labels);
      const F share = v == -kInfinity ? F{} : exp_nonpositive(below(v, top)) * factor;
      return dy * (v >= peak ? (others - t * rest) * inverse : share - t);
    });
  }

  template <class At>
  JAXACT_INLINE F targets(At at, const Label* labels) const {
    return at.only_fresh(keep * at.get(labels, 0) + spread);
  }
};

// (logits, labels, smoothing) -> (loss, rest), in float32
template <class T, class Kind>
void plan_loss(Attributes& attributes, Plan& plan) {
  const Rows rows(attributes);
  const auto logits = plan.operand<T>(rows.elements);
  const auto labels =
      plan.operand<typename Kind::Label>(rows.count * Kind::labels_per_row(rows.length));
  const auto smoothing = plan.operand<float>(1);
  const auto loss = plan.result<float>(rows.count), rests = plan.result<float>(rows.count);
  rows.add_stage(plan, [=](const Task& task, auto&& group) {
    const Kind kind(*task[smoothing], rows.length);
    const auto* x = group.read(task[logits]);
    const F top = top_of(group.walk, x), rest = maximum(rest_of(group.walk, x, top), F{});
    group.write_per_row(task[loss], kind.loss(group, task[labels], x, top, rest));
    group.write_per_row(task[rests], rest);
  });
}

// (dy, logits, labels, smoothing, rest) -> dlogits
template <class T, class Kind>
void plan_loss_grad(Attributes& attributes, Plan& plan) {
  const Rows rows(attributes);
  const auto dy = plan.operand<float>(rows.count);
  const auto logits = plan.operand<T>(rows.elements);
  const auto labels =
      plan.operand<typename Kind::Label>(rows.count * Kind::labels_per_row(rows.length));
  const auto smoothing = plan.operand<float>(1);
  const auto rests = plan.operand<float>(rows.count);
  const auto result = plan.result<T>(rows.elements);
  rows.add_stage(plan, [=](const Task& task, auto&& group) {
    const Kind kind(*task[smoothing], rows.length);
    const auto* x = group.read(task[logits]);
    group.write(task[result], [&](auto* dx) JAXACT_INLINE {
      kind.gradient(group, task[labels], x, group.read_per_row(task[rests]),
                    group.read_per_row(task[dy]), dx);
    });
  });
}

template <class Kind>
constexpr auto kLoss = plan_by_type<plan_loss<float, Kind>, plan_loss<Bf16, Kind>>;
template <class Kind>
constexpr auto kLossGrad = plan_by_type<plan_loss_grad<float, Kind>, plan_loss_grad<Bf16, Kind>>;

const Kernel kKernels[] = {
    {"logsumexp", plan_by_type<plan_logsumexp<float>, plan_logsumexp<Bf16>>},
    {"column_logsumexp", plan_by_type<plan_column_logsumexp<float>, plan_column_logsumexp<Bf16>>},
    {"logsumexp_grad", plan_by_type<plan_logsumexp_grad<float>, plan_logsumexp_grad<Bf16>>},
    {"class_loss", kLoss<Classes>},
    {"class_loss_grad", kLossGrad<Classes>},
    {"probability_loss", kLoss<Probabilities>},
    {"probability_loss_grad", kLossGrad<Probabilities>},
};

}  // namespace
}  // namespace jaxact::softmax
