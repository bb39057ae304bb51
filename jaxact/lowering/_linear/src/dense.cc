// A dense layer and its two gradients: `activation((x @ weights + bias) * scale + shift)`, for
// operands in either layout and of any type in widen.h.

#include <memory>
#include <optional>

#include "dense_block.h"
#include "dense_grid.h"

namespace jaxact::linear {
namespace {

using namespace matrix;

Type read_type(Attributes& attributes, const char* name, Type last) {
  return static_cast<Type>(attributes.integer(name, 0, static_cast<Index>(last)));
}

// An operand's place in the plan, and its layout.
struct StoredOperand {
  StoredOperand(Type type, bool terms_are_adjacent, Index lines, Index terms, Index layers,
                Plan& plan)
      : layout{nullptr, type, terms_are_adjacent ? terms : lines, terms_are_adjacent},
        count(product({lines, terms})),
        buffer(plan.operand(type, product({layers, count}))) {
    require(layout.pitch * bits_of(type) % 8 == 0, "a row must fill whole bytes");
  }

  Stored in(const Task& task, Index layer = 0) const {
    Stored own = layout;
    own.data = task[buffer] + layer * bytes_of(own.type, count);
    return own;
  }

  Stored layout;
  Index count;
  Operand<char> buffer;
};

// An operand that a call may leave out.
class Optional {
 public:
  Optional(bool is_given, Index count, Plan& plan) {
    if (is_given) operand_ = plan.operand<float>(count);
  }

  explicit operator bool() const { return operand_.has_value(); }
  const float* in(const Task& task, Index first = 0) const {
    return operand_ ? task[*operand_] + first : nullptr;
  }

 private:
  std::optional<Operand<float>> operand_;
};

// The scales or the zero points. They have the weights' layout, with a number for each block.
class BlockOperand {
 public:
  // `counts` are the blocks along the terms and along the columns, or 0 if there is no operand.
  BlockOperand(const Index* counts, const Sizes& sizes, const Stored& weights, const float* neutral,
               Plan& plan)
      : operand_(counts[0] > 0, product({counts[0], counts[1]}), plan) {
    require((counts[0] == 0) == (counts[1] == 0), "there are no blocks");
    const Index deep = std::max<Index>(counts[0], 1), wide = std::max<Index>(counts[1], 1);
    require(sizes.terms % deep == 0 && sizes.columns % wide == 0, "the blocks must be equal");
    layout = {
        .data = neutral,
        .terms = sizes.terms / deep,
        .columns = sizes.columns / wide,
        .term_stride = deep == 1                    ? 0
                       : weights.terms_are_adjacent ? 1
                                                    : wide,
        .column_stride = wide == 1                    ? 0
                         : weights.terms_are_adjacent ? deep
                                                      : 1,
    };
  }

  explicit operator bool() const { return static_cast<bool>(operand_); }
  BlockValues in(const Task& task) const {
    BlockValues own = layout;
    if (operand_) own.data = operand_.in(task);
    return own;
  }

  BlockValues layout;

 private:
  Optional operand_;
};

// What becomes of the finished sums.
class Ending {
 public:
  Ending(Attributes& attributes, const Sizes& sizes, Plan& plan)
      : columns_(sizes.columns),
        type_(read_type(attributes, "result_type", Type::kF16)),
        scale_(attributes.flag("scale"), columns_, plan),
        shift_(attributes.flag("shift"), columns_, plan),
        activation_(read_activation(attributes)),
        result_(plan.result(type_, product({sizes.rows, columns_}))) {}

  // Whether a block may be summed where it is to end up.
  bool holds_sums() const { return type_ == Type::kF32; }
  char* at(const Task& task, Index row, Index column) const {
    return task[result_] + bytes_of(type_, row * columns_ + column);
  }

  // Takes the sums of some rows and columns, and overwrites them.
  void finish(const Task& task, Range rows, Range columns, float* sums, Index pitch) const {
    const Index count = columns.size();
    if (scale_ || shift_ || activation_.low > -kInfinity || activation_.high < kInfinity) {
      for (Index r = 0; r < rows.size(); ++r) scale_and_clamp(task, columns, sums + r * pitch);
    }
    // Whole rows without gaps count as one.
    const Index joined = pitch == columns_ && count == columns_ ? rows.size() : 1;
    for (Index r = rows.start; r < rows.stop; r += joined, sums += joined * pitch) {
      activation_.finish(sums, joined * count);
      write(sums, joined * count, at(task, r, columns.start));
    }
  }

 private:
  void scale_and_clamp(const Task& task, Range columns, float* sums) const {
    const float *scale = scale_.in(task, columns.start), *shift = shift_.in(task, columns.start);
    const Epilogue limits = activation_;
    for_each_tile<kLanes, 4, 1>(columns.size(), [&](auto lanes, Index c) JAXACT_INLINE {
      constexpr int N = decltype(lanes)::value;
      // Unlike 0, adding -0 changes no value.
      const Floats<N> factor = scale ? load<N>(scale + c) : splat<N>(1.f);
      const Floats<N> term = shift ? load<N>(shift + c) : splat<N>(-0.f);
      store(sums + c, limits.clamp(load<N>(sums + c) * factor + term));
    });
  }

  void write(const float* values, Index count, char* to) const {
    if (type_ == Type::kBF16) return convert(values, count, reinterpret_cast<Bf16*>(to));
    if (type_ == Type::kF32) {
      float* own = reinterpret_cast<float*>(to);
      if (own != values) convert(values, count, own);
      return;
    }
    Index i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      store(to + bytes_of(type_, i), to_float16(load<kLanes>(values + i)));
    }
    const Shorts last = to_float16(load_first(values + i, count - i));
    std::memcpy(to + bytes_of(type_, i), &last, bytes_of(type_, count - i));
  }

  Index columns_;
  Type type_;
  Optional scale_, shift_;
  Epilogue activation_;
  Result<char> result_;
};

constexpr float kOne = 1, kZero = 0;

class Dense {
 public:
  Dense(Attributes& attributes, Plan& plan)
      : sizes_(attributes.integers("sizes", 3)),
        layers_(attributes.integer("layers", 0)),
        x_(read_type(attributes, "x_type", kLastMatrixType), !attributes.flag("x_transposed"),
           sizes_.rows, sizes_.terms, 1, plan),
        weights_(read_type(attributes, "weight_type", kLastMatrixType),
                 attributes.flag("weights_transposed"), sizes_.columns, sizes_.terms,
                 std::max<Index>(layers_, 1), plan),
        layer_(layers_ > 0 ? plan.operand<int32_t>(1) : Operand<int32_t>{}),
        scale_(attributes.integers("scales", 2, 0), sizes_, weights_.layout, &kOne, plan),
        zero_(attributes.integers("zero_points", 2, 0), sizes_, weights_.layout, &kZero, plan),
        bias_(attributes.flag("bias"), sizes_.columns, plan),
        ending_(attributes, sizes_, plan),
        method_(choose_method()),
        grid(sizes_, weights_.layout, method_.is_in_place, plan.threads),
        packed_x_(plan.worker_scratch<float>(packed_x_words(grid.most_rows(), sizes_.terms))),
        packed_panel_(plan.worker_scratch<float>(packed_panel_words(sizes_.terms))),
        sums_(plan.worker_scratch<float>(grid.parts > 1 || sums_in_result()
                                             ? 0
                                             : grid.most_rows() * pitch_for(grid.most_columns()))),
        part_sums_(plan.shared_scratch<float>(
            grid.parts > 1 ? product({grid.parts, sizes_.rows, pitch_for(sizes_.columns)}) : 0)) {}

  // Computes one cell of the grid, and finishes it unless it has only a part of the terms.
  void compute(const Task& task, Index number) const {
    const Cell cell = grid.cell(number);
    const Index width = cell.columns.size();
    DenseBlock block{
        .rows = cell.rows,
        .columns = cell.columns,
        .terms = cell.terms,
        .bias = cell.part == 0 ? bias_.in(task, cell.columns.start) : nullptr,
        .sums = task[sums_],
        .sums_pitch = width <= 2 * kMostColumns ? width : pitch_for(width),
        .packed_x = task[packed_x_],
        .packed_panel = task[packed_panel_],
    };
    if (grid.parts > 1) {
      block.sums = sums_of_part(task, cell.part, cell.rows.start) + cell.columns.start;
      block.sums_pitch = pitch_for(sizes_.columns);
    } else if (sums_in_result()) {
      block.sums = reinterpret_cast<float*>(ending_.at(task, cell.rows.start, cell.columns.start));
      block.sums_pitch = sizes_.columns;
    }
    // As by a dynamic slice, an index is clamped.
    const Index layer = layers_ > 0 ? std::clamp<Index>(*task[layer_], 0, layers_ - 1) : 0;
    const Scales scales{scale_.in(task), zero_.in(task), bool(zero_)};
    compute_block({x_.in(task), weights_.in(task, layer), is_scaled() ? &scales : nullptr}, method_,
                  block);
    if (grid.parts == 1)
      ending_.finish(task, cell.rows, cell.columns, block.sums, block.sums_pitch);
  }

  // Adds up the parts for a task's share of the outputs, and finishes those.
  void add_parts(const Task& task) const {
    const Index per_row = ceil_div(sizes_.columns, kAddedColumns);
    const Range own = task.share(sizes_.rows * per_row);
    for (Index i = own.start; i < own.stop; ++i) {
      const Index row = i / per_row, first = i % per_row * kAddedColumns;
      const Range columns{first, std::min(sizes_.columns, first + kAddedColumns)};
      float* sums = sums_of_part(task, 0, row) + first;
      for (Index part = 1; part < grid.parts; ++part) {
        const float* more = sums_of_part(task, part, row) + first;
        for (Index c = 0; c < columns.size(); ++c) sums[c] += more[c];
      }
      ending_.finish(task, {row, row + 1}, columns, sums, columns.size());
    }
  }

  // Other cores wrote the parts, which makes them slow to read.
  Index adding_tasks() const {
    return task_count(sizes_.rows * ceil_div(sizes_.columns, kAddedColumns),
                      4 * grid.parts * sizes_.rows * sizes_.columns);
  }

 private:
  static constexpr Index kAddedColumns = kL1Floats / 8;

  // Sums that are added to as often as those in place are better in rows of their own pitch.
  bool sums_in_result() const { return ending_.holds_sums() && !method_.is_in_place; }

  bool is_scaled() const { return scale_ || zero_; }

  Method choose_method() const {
    const Stored& weights = weights_.layout;
    const Scales scales{scale_.layout, zero_.layout, bool(zero_)};
    const bool pairs = x_.layout.type == Type::kBF16 && weights.type == Type::kBF16 &&
                       !is_scaled() && has(Feature::kBfloat16Products);
    // Up to so many rows, widening the weights again for each few is faster than packing them.
    const Index few_rows = pairs ? 16 : 32;
    if (sizes_.rows <= few_rows && reads_in_place(weights, is_scaled() ? &scales : nullptr)) {
      return {&tile_for(Type::kF32), true, kPassWords};
    }
    // Shorter passes have wider patches, which matters while memory sets the pace.
    const Index pass_words = sizes_.rows <= 3 * few_rows ? kPassWords / 2 : kPassWords;
    return {&tile_for(pairs ? Type::kBF16 : Type::kF32), false, pass_words};
  }

  float* sums_of_part(const Task& task, Index part, Index row) const {
    return task[part_sums_] + (part * sizes_.rows + row) * pitch_for(sizes_.columns);
  }

  const Sizes sizes_;
  // The weights may be a stack of layers, of which the operand after them picks one.
  const Index layers_;
  const StoredOperand x_, weights_;
  const Operand<int32_t> layer_;
  const BlockOperand scale_, zero_;
  const Optional bias_;
  const Ending ending_;
  const Method method_;

 public:
  const Grid grid;

 private:
  const WorkerScratch<float> packed_x_, packed_panel_, sums_;
  const SharedScratch<float> part_sums_;
};

const Kernel kDense("dense", [](Attributes& attributes, Plan& plan) {
  const auto dense = std::make_shared<const Dense>(attributes, plan);
  plan.add_stage(dense->grid.tasks, [=](const Task& task) {
    const Range cells = task.share(dense->grid.cells());
    for (Index i = cells.start; i < cells.stop; ++i) dense->compute(task, i);
  });
  if (dense->grid.parts > 1) {
    plan.add_stage(dense->adding_tasks(), [=](const Task& task) { dense->add_parts(task); });
  }
});

}  // namespace
}  // namespace jaxact::linear
