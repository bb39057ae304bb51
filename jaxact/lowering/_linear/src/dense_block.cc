// The block's terms are cut into slabs, and x is packed once for each. A slab's weights are cut
// into patches, and each patch is fetched from memory while the one before is multiplied.

#include "dense_block.h"

namespace jaxact::linear {
namespace {

using namespace matrix;

// A slab of x stays in the L2 cache, beside two patches.
constexpr Index kSlabWords = kL2Floats / 2;
// A patch that is packed, and one that is read in place through the L1 cache.
constexpr Index kPatchBytes = 128 << 10, kNearPatchBytes = 32 << 10;
// Fetching more slowly than this, in bytes for each term of a tile, costs more than it spreads out.
constexpr Index kLeastPace = 16;

// Whole passes, as many as fit.
Index most_slab_words(Index rows) {
  return std::max<Index>(kSlabWords / rows / kPassWords, 1) * kPassWords;
}

Range first_of(Range range, Index count) {
  return {range.start, std::min(range.stop, range.start + count)};
}

// Some rows of words, packed or where they lie.
struct View {
  const float* data;
  Index pitch;
  Index step = 1;  // From one word of a row to the next.
};

class BlockProduct {
 public:
  BlockProduct(const Factors& factors, Method method, const DenseBlock& block)
      : factors_(factors),
        tile_(*method.tile),
        is_in_place_(method.is_in_place),
        pass_terms_(method.pass_words * tile_.terms_per_word),
        block_(block) {
    // A patch reads long stretches of memory: it is deep if the terms are adjacent, or else wide.
    const Type type = factors.weights.type;
    if (!factors.weights.terms_are_adjacent) {
      slab_terms_ = is_in_place_ ? band_terms() : pass_terms_;
      patch_columns_ =
          is_in_place_ ? block.columns.size() : kPatchBytes / bytes_of(type, pass_terms_);
      return;
    }
    slab_terms_ = most_slab_words(block.rows.size()) * tile_.terms_per_word;
    patch_columns_ = tile_.columns;
    if (is_in_place_) {
      // Several tiles of rows find the weights in the L1 cache only if a slab is shallow.
      if (block.rows.size() > kRows) slab_terms_ = std::min(slab_terms_, 16384 / bits_of(type));
      const Index bytes = bytes_of(type, std::min(slab_terms_, block.terms.size()));
      patch_columns_ =
          round_up(ceil_div(kNearPatchBytes, bytes), in_place_multiples(factors.weights).columns);
    }
  }

  void compute() {
    if (is_in_place_) start_sums();
    Patch patch{first_of(block_.columns, patch_columns_), first_of(block_.terms, slab_terms_)};
    while (patch.terms.size() > 0) {
      if (patch.lines.start == block_.columns.start) x_ = rows_of_x(patch.terms);
      const Patch next = after(patch);
      const Patch* to_fetch = next.terms.size() > 0 ? &next : nullptr;
      if (is_in_place_) {
        add_in_place(patch, to_fetch);
      } else {
        add_packed(patch, x_.data, to_fetch);
      }
      patch = next;
    }
  }

 private:
  // Shallow bands stay in the L1 cache, which matters while memory sets the pace. Deep ones add to
  // the sums less often, but two must fit in the L2 cache. The depth sets the order of the sums, so
  // it does not depend on the block's columns.
  Index band_terms() const {
    const Stored& weights = factors_.weights;
    const Index row_bytes = std::min(bytes_of(weights.type, weights.pitch), kLongRowBytes);
    const Index per_word = bits_of(Type::kF32) / bits_of(weights.type);
    const Index wanted =
        std::max(block_.rows.size() * per_word * per_word, kNearPatchBytes / row_bytes);
    Index terms = 64;
    while (terms > 8 && (terms > wanted || terms * row_bytes > 3 * kPatchBytes)) terms /= 2;
    return terms;
  }

  Patch after(const Patch& patch) const {
    const auto [columns, terms] = patch;
    if (columns.stop < block_.columns.stop) {
      return {first_of({columns.stop, block_.columns.stop}, patch_columns_), terms};
    }
    return {first_of(block_.columns, patch_columns_),
            first_of({terms.stop, block_.terms.stop}, slab_terms_)};
  }

  void start_sums() const {
    for (Index r = 0; r < block_.rows.size(); ++r) {
      float* sums = block_.sums + r * block_.sums_pitch;
      if (block_.bias) {
        std::copy_n(block_.bias, block_.columns.size(), sums);
      } else {
        std::fill_n(sums, block_.columns.size(), 0.f);
      }
    }
  }

  View rows_of_x(Range terms) const {
    const Stored& x = factors_.x;
    // Rows that lie whole pages apart would crowd into one set of the cache.
    const bool is_spread = x.pitch % (kL1Floats / 8) != 0 || block_.rows.size() < kRows;
    if (x.type == Type::kF32 && x.terms_are_adjacent && is_spread) {
      return {reinterpret_cast<const float*>(x.at(block_.rows.start, terms.start)), x.pitch};
    }
    // A tile may also read across the rows of memory. Transposing those repays only if they lie far
    // apart, or if many panels use them.
    const bool is_near = x.pitch <= (block_.columns.size() <= 256 ? 2048 : 512);
    if (x.type == Type::kF32 && !x.terms_are_adjacent && is_spread && is_near && !is_in_place_) {
      return {reinterpret_cast<const float*>(x.at(block_.rows.start, terms.start)), 1, x.pitch};
    }
    const Index pitch = pitch_for(ceil_div(terms.size(), tile_.terms_per_word));
    tile_.pack(x, {block_.rows, terms}, {block_.packed_x, pitch, true});
    return {block_.packed_x, pitch};
  }

  View panel_of(const Patch& patch) const {
    const Stored& weights = factors_.weights;
    const Index width = round_up(patch.lines.size(), kLanes);
    if (weights.type == Type::kF32 && !weights.terms_are_adjacent && !factors_.scales &&
        width == patch.lines.size() && weights.pitch <= 2 * kMostColumns) {
      const char* first = weights.at(patch.lines.start, patch.terms.start);
      return {reinterpret_cast<const float*>(first), weights.pitch};
    }
    tile_.pack(weights, patch, {block_.packed_panel, width, false});
    if (factors_.scales) scale_panel(patch, width);
    return {block_.packed_panel, width};
  }

  void scale_panel(const Patch& patch, Index width) const {
    const Scales& scales = *factors_.scales;
    alignas(kCacheLineBytes) float scale[kColumns] = {}, zero[kColumns] = {};
    float* row = block_.packed_panel;
    for (Range terms = patch.terms; terms.size() > 0; terms = {terms.stop, patch.terms.stop}) {
      terms = scales.first_run(terms);
      scales.scale.spread(terms.start, patch.lines, scale);
      scales.zero.spread(terms.start, patch.lines, zero);
      for (Index c = 0; c < width; c += kLanes) {
        const Lanes own_scale = load<kLanes>(scale + c), own_zero = load<kLanes>(zero + c);
        for (float *at = row + c, *end = at + terms.size() * width; at != end; at += width) {
          store(at, (load<kLanes>(at) - own_zero) * own_scale);
        }
      }
      row += terms.size() * width;
    }
  }

  // `x` is at the patch's first term.
  void add_packed(const Patch& patch, const float* x, const Patch* next) const {
    const auto [all_columns, all_terms] = patch;
    const Index per_word = tile_.terms_per_word, rows = block_.rows.size();
    const Index steps = ceil_div(all_columns.size(), tile_.columns) * ceil_div(rows, tile_.rows) *
                        ceil_div(all_terms.size(), per_word);
    Stream stream(factors_.weights, next ? *next : patch, steps, kLeastPace, kStreamBytes);
    for (Index c = all_columns.start; c < all_columns.stop; c += tile_.columns) {
      const Range columns = first_of({c, all_columns.stop}, tile_.columns);
      const Index own_column = c - block_.columns.start;
      for (Index t = all_terms.start; t < all_terms.stop; t += pass_terms_) {
        const Range terms = first_of({t, all_terms.stop}, pass_terms_);
        const View panel = panel_of({columns, terms});
        const Terms run{
            .offset = 0, .step = x_.step, .first = 0, .count = ceil_div(terms.size(), per_word)};
        const bool is_first = t == block_.terms.start && !is_in_place_;
        tile_.multiply({
            .a = x + (t - all_terms.start) / per_word * x_.step,
            .sources = {x_.pitch},
            .terms = &run,
            .terms_end = &run + 1,
            .panel = panel.data,
            .panel_pitch = panel.pitch,
            .rows = rows,
            .columns = columns.size(),
            .bias = !is_first     ? nullptr
                    : block_.bias ? block_.bias + own_column
                                  : kZeros,
            .c = block_.sums + own_column,
            .targets = {block_.sums_pitch},
            .next_panels = next ? &stream : nullptr,
        });
      }
    }
  }

  // The edges of the patch, which fill no tile, are packed after all.
  void add_in_place(const Patch& patch, const Patch* next) const {
    const Multiples multiples = in_place_multiples(factors_.weights);
    const auto [columns, terms] = patch;
    const Index last_column = columns.stop - columns.size() % multiples.columns;
    const Index last_term = terms.stop - terms.size() % multiples.terms;
    const Patch whole{{columns.start, last_column}, {terms.start, last_term}};
    if (whole.lines.size() > 0 && whole.terms.size() > 0) {
      const FewRows product{
          .x = x_.data,
          .x_pitch = x_.pitch,
          .rows = block_.rows.size(),
          .weights = factors_.weights,
          .patch = whole,
          .scales = factors_.scales,
          .sums = block_.sums + (columns.start - block_.columns.start),
          .sums_pitch = block_.sums_pitch,
      };
      multiply_in_place(product, next ? *next : patch);
    }
    if (last_term < terms.stop) {
      add_packed({whole.lines, {last_term, terms.stop}}, x_.data + whole.terms.size(), nullptr);
    }
    if (last_column < columns.stop) {
      add_packed({{last_column, columns.stop}, terms}, x_.data, nullptr);
    }
  }

  const Factors& factors_;
  const Tile& tile_;
  const bool is_in_place_;
  const Index pass_terms_;
  const DenseBlock& block_;
  Index slab_terms_, patch_columns_;
  View x_{};  // The current slab's.
};

}  // namespace

Index packed_x_words(Index rows, Index terms) {
  // A block with fewer rows has deeper slabs.
  const Index deepest = std::min(rows * terms, std::max(kSlabWords, rows * kPassWords));
  return deepest + rows * 2 * kLineFloats;
}

void compute_block(const Factors& factors, Method method, const DenseBlock& block) {
  BlockProduct(factors, method, block).compute();
}

}  // namespace jaxact::linear
