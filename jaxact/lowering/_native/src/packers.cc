#include "packers.h"

#include "pairs.h"

namespace jaxact::matrix {
namespace {

template <Type T>
void widen_rows(const char* from, Index pitch, Index rows, Index count, float* to, Index to_pitch) {
  const Index whole = count / kLanes * kLanes;
  for (Index r = 0; r < rows; ++r, from += bytes_of(T, pitch), to += to_pitch) {
    const char* next = from;
    for (Index i = 0; i < whole; i += kLanes, next += bytes_of(T, kLanes)) {
      store(opaque(to + i), widen<T>(next));
    }
    if (whole < count) store(to + whole, widen_first<T>(next, count - whole));
  }
}

// These two pack a patch as it lies.

void copy_floats(const Stored& matrix, const Patch& patch, float* to, Index pitch) {
  const Range rows = matrix.terms_are_adjacent ? patch.lines : patch.terms;
  const Range across = matrix.terms_are_adjacent ? patch.terms : patch.lines;
  with_matrix_type(matrix.type, [&](auto type) {
    widen_rows<type>(matrix.at(patch.lines.start, patch.terms.start), matrix.pitch, rows.size(),
                     across.size(), to, pitch);
  });
}

void copy_pairs(const Stored& matrix, const Patch& patch, float* to, Index pitch) {
  const auto [lines, terms] = patch;
  if (matrix.terms_are_adjacent) {
    for (Index line = lines.start; line < lines.stop; ++line, to += pitch) {
      to[(terms.size() - 1) / 2] = 0;
      std::memcpy(to, matrix.at(line, terms.start), terms.size() * sizeof(Bf16));
    }
    return;
  }
  for (Index term = terms.start; term < terms.stop; term += 2, to += pitch) {
    const Bf16* first = reinterpret_cast<const Bf16*>(matrix.at(lines.start, term));
    store(to + round_up(lines.size(), kLanes) - kLanes, Lanes{});
    pair_up(first, term + 1 < terms.stop ? first + matrix.pitch : nullptr, lines.size(), to);
  }
}

// Transposes `rows` by `count` words. Lanes that no word fills become 0, as after a plain copy.
void transpose_words(const float* from, Index rows, Index count, Index pitch, float* to,
                     Index to_pitch) {
  for (Index i = 0; rows % kLanes != 0 && i < count; ++i) {
    store(to + i * to_pitch + rows / kLanes * kLanes, Lanes{});
  }
  transpose_matrix(from, rows, count, pitch, to, to_pitch);
}

template <int TermsPerWord, auto copy>
void pack(const Stored& matrix, const Patch& patch, const Packed& to) {
  if (matrix.terms_are_adjacent == to.terms_are_adjacent) {
    return copy(matrix, patch, to.data, to.pitch);
  }
  // It goes through a strip that stays in the L1 cache, and reads few rows of memory at a time.
  constexpr Index kStripRows = kMostLanes, kStripWords = 128;
  alignas(kCacheLineBytes) float strip[kStripRows * kStripWords];
  const bool by_line = matrix.terms_are_adjacent;
  const Index lines = patch.lines.size(), words = ceil_div(patch.terms.size(), TermsPerWord);
  const Index all_rows = by_line ? lines : words, all_across = by_line ? words : lines;
  for (Index row = 0; row < all_rows; row += kStripRows) {
    for (Index first = 0; first < all_across; first += kStripWords) {
      const Range rows{row, std::min(all_rows, row + kStripRows)};
      const Range across{first, std::min(all_across, first + kStripWords)};
      const Range own_lines = by_line ? rows : across, own_words = by_line ? across : rows;
      const Patch part{
          .lines = {patch.lines.start + own_lines.start, patch.lines.start + own_lines.stop},
          .terms = {patch.terms.start + own_words.start * TermsPerWord,
                    std::min(patch.terms.stop, patch.terms.start + own_words.stop * TermsPerWord)},
      };
      const bool is_wide = matrix.type == Type::kF32;
      if (!is_wide) copy(matrix, part, strip, kStripWords);
      const char* in_place = matrix.at(part.lines.start, part.terms.start);
      transpose_words(is_wide ? reinterpret_cast<const float*>(in_place) : strip, rows.size(),
                      across.size(), is_wide ? matrix.pitch : kStripWords,
                      to.data + first * to.pitch + row, to.pitch);
    }
  }
}

}  // namespace

void pack_floats(const Stored& matrix, const Patch& patch, const Packed& to) {
  pack<1, copy_floats>(matrix, patch, to);
}

void pack_pairs(const Stored& matrix, const Patch& patch, const Packed& to) {
  pack<2, copy_pairs>(matrix, patch, to);
}

}  // namespace jaxact::matrix
