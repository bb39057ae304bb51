// A dense layer and its two gradients: `activation((x @ weights + bias) * scale + shift)`, for
// operands in either layout and of any type in widen.h.

#include <memory>

#include "dense_buffers.h"

namespace jaxact::linear {
namespace {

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
        grid_(sizes_, weights_.layout, method_.is_in_place, plan.threads),
        packed_x_(plan.worker_scratch<float>(packed_x_words(grid_.most_rows(), sizes_.terms))),
        packed_panel_(plan.worker_scratch<float>(packed_panel_words(sizes_.terms))),
        sums_(
            plan.worker_scratch<float>(grid_.parts > 1 || sums_in_result()
                                           ? 0
                                           : grid_.most_rows() * pitch_for(grid_.most_columns()))),
        part_sums_(plan.shared_scratch<float>(
            grid_.parts > 1 ? product({grid_.parts, sizes_.rows, pitch_for(sizes_.columns)}) : 0)) {
  }

  const Grid& grid() const { return grid_; }

  // Computes one cell of the grid, and finishes it unless it has only a part of the terms.
  void compute(const Task& task, Index number) const {
    const Cell cell = grid_.cell(number);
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
    if (grid_.parts > 1) {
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
    if (grid_.parts == 1)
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
      for (Index part = 1; part < grid_.parts; ++part) {
        const float* more = sums_of_part(task, part, row) + first;
        for (Index c = 0; c < columns.size(); ++c) sums[c] += more[c];
      }
      ending_.finish(task, {row, row + 1}, columns, sums, columns.size());
    }
  }

  // Other cores wrote the parts, which makes them slow to read.
  Index adding_tasks(const Plan& plan) const {
    return task_count(
        sizes_.rows * ceil_div(sizes_.columns, kAddedColumns),
        (plan.has_many_threads() ? 16 : 4) * grid_.parts * sizes_.rows * sizes_.columns);
  }

 private:
  static constexpr Index kAddedColumns = kL1Floats / 8;

  // Sums that are added to as often as those in place are better in rows of their own pitch.
  bool sums_in_result() const { return ending_.holds_sums() && !method_.is_in_place; }

  bool is_scaled() const { return scale_ || zero_; }

  // Up to so many rows, widening the weights again for each few is faster than packing them.
  Index most_rows_in_place(bool pairs) const {
    const Stored& weights = weights_.layout;
    const Index few_rows = pairs ? 16 : 32;
    // Each sum then ends in an addition across a vector, which only a long one repays.
    if (weights.terms_are_adjacent) return std::min(few_rows, sizes_.terms / 8);
    if (sizes_.columns < kMostColumns) return 0;
    return !pairs && bits_of(weights.type) > 8 ? 2 * few_rows : few_rows;
  }

  Method choose_method() const {
    const Stored& weights = weights_.layout;
    const Scales scales{scale_.layout, zero_.layout, bool(zero_)};
    const bool pairs = x_.layout.type == Type::kBF16 && weights.type == Type::kBF16 &&
                       !is_scaled() && has(Feature::kBfloat16Products);
    if (sizes_.rows <= most_rows_in_place(pairs) &&
        reads_in_place(weights, is_scaled() ? &scales : nullptr)) {
      return {&tile_for(Type::kF32), true, kPassWords};
    }
    // Shorter passes have wider patches, which matters while memory sets the pace.
    const Index pass_words = sizes_.rows <= (pairs ? 48 : 96) ? kPassWords / 2 : kPassWords;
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
  const Grid grid_;
  const WorkerScratch<float> packed_x_, packed_panel_, sums_;
  const SharedScratch<float> part_sums_;
};

const Kernel kDense("dense", [](Attributes& attributes, Plan& plan) {
  const auto dense = std::make_shared<const Dense>(attributes, plan);
  plan.add_stage(dense->grid().tasks, [=](const Task& task) {
    const Range cells = task.share(dense->grid().cells());
    for (Index i = cells.start; i < cells.stop; ++i) dense->compute(task, i);
  });
  if (dense->grid().parts > 1) {
    plan.add_stage(dense->adding_tasks(plan), [=](const Task& task) { dense->add_parts(task); });
  }
});

}  // namespace
}  // namespace jaxact::linear
