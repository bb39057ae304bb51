#include "problem.h"

namespace jaxact::attention {
namespace {

// No score of a working model makes up for a bias that is this far below another in its row.
constexpr float kHidingGap = 1e29f;
// Trimming tests so many keys at once.
constexpr Index kStride = 256;

// `keys`, less those at either end of which `are_hidden(first, count)`.
template <class Test>
JAXACT_INLINE inline Range trim(Range keys, Test are_hidden) {
  auto by_steps_of = [&](auto step) JAXACT_INLINE {
    while (keys.size() >= step && are_hidden(keys.stop - step, step)) keys.stop -= step;
    while (keys.size() >= step && are_hidden(keys.start, step)) keys.start += step;
  };
  by_steps_of(Constant<kStride>{});
  by_steps_of(Constant<16>{});
  by_steps_of(Constant<1>{});
  return keys;
}

Range without_masked(const Bool* mask, Range keys) {
  return trim(keys, [&](Index first, auto count) JAXACT_INLINE {
    Bool any = 0;
    for (Index i = 0; i < count; ++i) any |= mask[first + i];
    return !any;
  });
}

float greatest_term(const Problem& p, const Row& row, Range keys) {
  F greatest = splat<kLanes>(-kInfinity);
  float terms[kStride + kLanes];
  for (Index start = keys.start; start < keys.stop; start += kStride) {
    const Index count = std::min(kStride, keys.stop - start);
    const float* from = row.bias + start;
    if (row.mask || count < kStride) {
      read_terms(p, row, {start, start + count}, terms);
      store(terms + count, splat<kLanes>(-kInfinity));
      from = terms;
    }
    F own = load<kLanes>(from);
    own = own == own ? own : greatest;
    for (Index i = kLanes; i < count; i += kLanes) own = maximum(own, load<kLanes>(from + i));
    greatest = maximum(greatest, own);
  }
  return greatest_lane(greatest);
}

Range without_hidden(const Problem& p, const Row& row) {
  Range keys = p.mask.differs_by_key() ? without_masked(row.mask, row.keys) : row.keys;
  if (!p.bias.differs_by_key()) return keys;
  const float floor = std::max(greatest_term(p, row, keys) - kHidingGap, kLeastTop);
  return trim(keys, [&](Index first, auto count) JAXACT_INLINE {
    int32_t all = 1;
    for (Index i = 0; i < count; ++i) all &= row.bias[first + i] < floor;
    return all;
  });
}

}  // namespace

Problem::Problem(Attributes& attributes, Plan& plan) {
  const Index rank = attributes.integer("rank", 3, 64);
  const Index* sizes = attributes.integers("scores", rank);
  std::vector<Index> shape(sizes, sizes + rank);
  for (Index axis = 0; axis < rank - 3; ++axis) examples = product({examples, sizes[axis]});
  heads = sizes[rank - 3];
  queries = sizes[rank - 2];
  keys = sizes[rank - 1];
  require(keys <= std::numeric_limits<int32_t>::max(), "there are too many keys");
  key_heads = attributes.integer("key_heads");
  require(heads % key_heads == 0, "the key's heads do not divide the query's");
  group = heads / key_heads;
  width = attributes.integer("width");
  value_width = attributes.integer("value_width");
  left = attributes.integer("left", -Attributes::kLargest);
  right = attributes.integer("right", -Attributes::kLargest);
  scale = attributes.real("scale");
  if (attributes.has("soft_cap")) soft_cap.emplace(attributes.real("soft_cap"));
  rows = product({examples, queries, heads});
  key_rows = product({examples, keys, key_heads});

  const Index* types = attributes.integers("types", 3, 0, static_cast<Index>(Type::kF16));
  query = {plan, static_cast<Type>(types[0]), product({rows, width})};
  key = {plan, static_cast<Type>(types[1]), product({key_rows, width})};
  value = {plan, static_cast<Type>(types[2]), product({key_rows, value_width})};
  bias = {attributes, plan, "bias", shape};
  mask = {attributes, plan, "mask", shape};
  kept = {attributes, plan, "kept", shape};
  shape.back() = 1;
  starts = {attributes, plan, "starts", shape};
  stops = {attributes, plan, "stops", shape};
  sinks = {attributes, plan, "sinks", shape};
  seeds = {attributes, plan, "seeds", shape};
  if (seeds) dropout.emplace(attributes);
  require(!seeds || !kept, "there are two kinds of dropout");
}

Example::Example(const Problem& p, const Task& task, Index index)
    : p_(p),
      index_(index),
      bias_(p.bias.of_example(task, index)),
      sinks_(p.sinks.of_example(task, index)),
      mask_(p.mask.of_example(task, index)),
      kept_(p.kept.of_example(task, index)),
      starts_(p.starts.of_example(task, index)),
      stops_(p.stops.of_example(task, index)),
      seeds_(p.seeds.of_example(task, index)) {}

Row Example::row(Index position, Index head) {
  const Range band{position - p_.left, position + p_.right + 1};
  const Range given{starts_.value_or(head, position, 0), stops_.value_or(head, position, p_.keys)};
  const Range keys = overlap(overlap(band, given), {0, p_.keys});
  Row row{.index = (index_ * p_.queries + position) * p_.heads + head,
          .keys = keys.size() > 0 ? keys : Range{0, 0},
          .bias = bias_.of_row(head, position),
          .mask = mask_.of_row(head, position),
          .kept = kept_.of_row(head, position),
          .sink = sinks_.value_or(head, position, -kInfinity),
          .seed = static_cast<uint32_t>(seeds_.value_or(head, position, 0))};
  if (!p_.has_few_queries()) return row;
  const bool is_like_last = row.bias == last_.bias && row.mask == last_.mask &&
                            row.keys.start == last_.keys.start && row.keys.stop == last_.keys.stop;
  if (!is_like_last) trimmed_ = without_hidden(p_, last_ = row);
  row.keys = trimmed_;
  return row;
}

}  // namespace jaxact::attention
