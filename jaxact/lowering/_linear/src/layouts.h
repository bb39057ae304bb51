// The two layouts of images. Kernels compute on channels-last rows, and move channels-first data
// there and back in pieces that stay in the cache.
#pragma once

#include "_native/src/tiles.h"

namespace jaxact::linear {

struct Layout {
  Layout(bool channels_first, Index channels, Index image_pixels)
      : channels_first(channels_first),
        image_pixels(image_pixels),
        image_step(product({channels, image_pixels})),
        pixel_step(channels_first ? 1 : channels),
        channel_step(channels_first ? image_pixels : 1) {}

  // Where the first channel of a pixel is. Pixels count on through the batch.
  Index offset(Index pixel) const {
    return pixel / image_pixels * image_step + pixel % image_pixels * pixel_step;
  }

  // The rest is for channels-first data. Each copies some channels of `count` adjacent pixels,
  // which start at `data`, to or from rows that are `pitch` apart.

  void to_rows(const float* data, Index count, Index channels, float* rows, Index pitch) const {
    transpose_matrix(data, channels, count, channel_step, rows, pitch);
  }
  void from_rows(const float* rows, Index pitch, Index count, Index channels, float* data) const {
    transpose_matrix(rows, count, channels, pitch, data, channel_step);
  }

  // Fetches the same. The hardware does not follow so many planes.
  matrix::Stream stream(const float* data, Index count, Index channels) const {
    const matrix::Stored planes{reinterpret_cast<const char*>(data), Type::kF32, channel_step,
                                true};
    return {planes,
            {{0, channels}, {0, count + kLineFloats - 1}},
            1,
            matrix::kStreamBytes,
            matrix::kStreamBytes};
  }

  bool channels_first;
  Index image_pixels;
  Index image_step, pixel_step, channel_step;  // In elements.
};

// Calls `f(first, count)` for each run of offsets that are `step` apart.
template <class F>
void for_each_run(const Index* offsets, Index count, Index step, F f) {
  for (Index start = 0, stop = 1; start < count; start = stop++) {
    while (stop < count && offsets[stop] == offsets[stop - 1] + step) ++stop;
    f(start, stop - start);
  }
}

}  // namespace jaxact::linear
