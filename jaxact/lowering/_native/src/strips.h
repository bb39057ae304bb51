// Visits a windowed operator's outputs in memory order, for kernels that are bound by memory.
#pragma once

#include "simd.h"
#include "windows.h"

namespace jaxact {

// A run along the last axis, with its taps listed.
struct Strip {
  Index src_image, dst_image;  // The first pixels of its image.
  Index src, dst, count;       // Within that image.
  const List<Tap>& taps;
  Index taps_per_row;
};

// How a thread moves through the data, in steps of one output value.
class Traversal {
 public:
  Traversal(const Windows& windows, Index channels, Index element_bytes, const void* src,
            const void* dst);

  // Prefetches from these pixels on.
  void seek(Index src_pixel, Index dst_pixel) {
    src_ahead_.seek(src_ + src_pixel * pixel_bytes_);
    dst_ahead_.seek(dst_ + dst_pixel * pixel_bytes_);
  }
  JAXACT_INLINE void advance(Index values) {
    src_ahead_.advance(values);
    dst_ahead_.advance(values);
  }

  const Index channels, src_step, dst_step, tap_spacing;

 private:
  const char *src_, *dst_;
  Index pixel_bytes_;
  Lookahead src_ahead_, dst_ahead_;
};

class Strips {
 public:
  Strips(const Windows& windows, Index channels, Plan& plan);

  const Windows& windows() const { return windows_; }

  // Rows are cut into pieces, so that a single long row can be shared among threads.
  Index pieces() const { return windows_.dst_pixels / windows_.w.dst_size * per_row_; }

  // Calls `f(strip, walk)` for the strips of the task's share. Before each piece, `walk` seeks the
  // first pixels that lie past all that the piece reads and writes.
  template <class F>
  void visit(const Task& task, Traversal& walk, const F& f) const {
    visit(task, walk, &f, [](const void* f, const Strip& strip, Traversal& walk) {
      (*static_cast<const F*>(f))(strip, walk);
    });
  }

 private:
  // The loop is no template, since dozens of kernels' variants would each compile it.
  using Call = void(const void* f, const Strip&, Traversal&);
  void visit(const Task& task, Traversal& walk, const void* f, Call* call) const;

  Windows windows_;
  Index longest_piece_, per_row_;
  WorkerScratch<Run> runs_;
  WorkerScratch<Tap> taps_;
};

}  // namespace jaxact
