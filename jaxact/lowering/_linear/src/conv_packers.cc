#include "conv_packers.h"

namespace jaxact::linear {
namespace {

// These two take a kernel of [tap][input][output].

void pack_forward(const Layer& l, const float* kernel, const Panel& panel, float* to) {
  constexpr Index kRowsAhead = 24;  // The rows lie too far apart for the hardware to follow.
  const Index pitch = l.dst_channels;
  if (l.paired) {
    const Bf16* from = reinterpret_cast<const Bf16*>(kernel) + panel.column;
    for (Index row = 0; row < l.depth; ++row, from += 2 * pitch, to += panel.width()) {
      for (Index c = 0; c <= panel.columns; c += 2 * kLineFloats) {
        prefetch_to_l2(from + kRowsAhead * pitch + c);
        prefetch_to_l2(from + (kRowsAhead + 1) * pitch + c);
      }
      store(to + panel.width() - kLanes, Lanes{});
      pair_up(from, from + pitch, panel.columns, to);
    }
    return;
  }
  const float* from = kernel + panel.column;
  for (Index row = 0; row < l.depth; ++row, from += pitch, to += panel.width()) {
    for (Index c = 0; c <= panel.columns; c += kLineFloats) {
      prefetch_to_l2(from + kRowsAhead * pitch + c);
    }
    pack_row(from, panel, to);
  }
}

void pack_transposed(const Layer& l, const float* kernel, const Panel& panel, float* to) {
  const Index width = panel.width(), pitch = l.src_channels;
  for (Index tap = 0; tap < l.windows.taps; ++tap, to += l.in * width) {
    const float* from = kernel + (tap * l.out + panel.column % l.out) * pitch + panel.group * l.in;
    if (panel.columns < width) std::fill_n(to, l.in * width, 0.f);
    // A few rows of the source at a time, so that it is read in order.
    for_each_tile<16, 4, 1>(panel.columns, [&](auto rows, Index c) {
      transpose_matrix(from + c * pitch, rows, l.in, pitch, to + c, width);
    });
  }
}

// These two take one of [output][input][tap].

// It reads a vector's worth of outputs at a time, which are as many streams as the hardware
// follows.
void pack_forward_by_output(const Layer& l, const float* kernel, const Panel& panel, float* to) {
  constexpr Index kTerms = 32, kTermsAhead = 128;
  alignas(kCacheLineBytes) float rows[kTerms * kLanes];
  const Index width = panel.width();
  for (Index c = 0; c < panel.columns; c += kLanes) {
    const Index lanes = std::min<Index>(kLanes, panel.columns - c);
    const float* from = kernel + (panel.column + c) * l.depth;
    if (lanes < kLanes) std::fill_n(rows, kTerms * kLanes, 0.f);
    for (Index first = 0, channel = 0, tap = 0; first < l.depth; first += kTerms) {
      const Index count = std::min(kTerms, l.depth - first);
      for (Index i = 0; i < lanes * kTerms; i += kLineFloats) {
        prefetch_to_l2(from + i / kTerms * l.depth + first + kTermsAhead + i % kTerms);
      }
      transpose_matrix(from + first, lanes, count, l.depth, rows, kLanes);
      for (Index i = 0; i < count; ++i) {
        store(to + (tap * l.in + channel) * width + c, load<kLanes>(rows + i * kLanes));
        if (++tap == l.windows.taps) tap = 0, ++channel;
      }
    }
  }
}

void pack_transposed_by_output(const Layer& l, const float* kernel, const Panel& panel, float* to) {
  const Index width = panel.width(), taps = l.windows.taps;
  if (panel.columns < width) std::fill_n(to, l.depth * width, 0.f);
  const float* from = kernel + (panel.group * l.in * l.out + panel.column % l.out) * taps;
  for (Index i = 0; i < l.in; ++i, from += l.out * taps, to += width) {
    if (taps == 1) {
      copy_columns(from, panel.columns, to);
    } else {
      transpose_matrix(from, panel.columns, taps, taps, to, l.in * width);
    }
  }
}

}  // namespace

void pack_panel(const Layer& l, const float* kernel, const Panel& panel, float* to) {
  if (l.outputs_first) {
    (l.transposed ? pack_transposed_by_output : pack_forward_by_output)(l, kernel, panel, to);
  } else {
    (l.transposed ? pack_transposed : pack_forward)(l, kernel, panel, to);
  }
}

void pack_narrow_panel(const Layer& l, const float* kernel, const Panel& panel, float* to) {
  for (Index tap = 0; tap < l.windows.taps; ++tap) {
    for (Index first = 0; first < l.in; first += kLanes) {
      for (Index c = 0; c < l.out; ++c) {
        const Index start = std::min(first, l.in - kLanes);
        to = std::fill_n(to, first - start, 0.f);
        for (Index i = first; i < start + kLanes; ++i, ++to) {
          const Index row = (tap * l.in + i) * l.dst_channels, column = panel.column + c;
          if (l.transposed) {
            *to = kernel[(tap * l.out + c) * l.src_channels + panel.group * l.in + i];
          } else if (l.paired) {
            const Bf16* from = reinterpret_cast<const Bf16*>(kernel) + 2 * row + column;
            pair_up(from, from + l.dst_channels, 1, to);
          } else {
            *to = kernel[row + column];
          }
        }
      }
    }
  }
}

}  // namespace jaxact::linear
