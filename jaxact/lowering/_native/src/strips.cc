#include "strips.h"

namespace jaxact {
namespace {

// A piece stays in the L2 cache while its phases pass over it, and repays listing its runs.
constexpr Index kPieceValues = kL2Floats / 8, kLeastPiecePixels = 64;

}  // namespace

Traversal::Traversal(const Windows& windows, Index channels, Index element_bytes, const void* src,
                     const void* dst)
    : channels(channels),
      src_step(windows.w.src_step),
      dst_step(windows.w.dst_step),
      tap_spacing(windows.w.tap_spacing),
      src_(static_cast<const char*>(src)),
      dst_(static_cast<const char*>(dst)),
      pixel_bytes_(channels * element_bytes),
      src_ahead_(1.0 * element_bytes * windows.src_pixels / windows.dst_pixels),
      dst_ahead_(element_bytes) {}

Strips::Strips(const Windows& windows, Index channels, Plan& plan)
    : windows_(windows),
      longest_piece_(std::max(kLeastPiecePixels, kPieceValues / channels)),
      per_row_(ceil_div(windows.w.dst_size, longest_piece_)),
      runs_(plan.worker_scratch<Run>(std::min(longest_piece_, windows.w.most_runs()))),
      taps_(plan.worker_scratch<Tap>(windows.taps)) {}

void Strips::visit(const Task& task, Traversal& walk, const void* f, Call* call) const {
  const Windows& g = windows_;
  List<Run> runs = task.empty_list(runs_);
  List<Tap> taps = task.empty_list(taps_);
  Index src_end = 0, dst_end = 0;
  const Range share = task.share(pieces());
  for (Index piece = share.start; piece < share.stop; ++piece) {
    const Index row = piece / per_row_;
    if (runs.empty() || per_row_ > 1) {
      const Range outputs = split_range(g.w.dst_size, per_row_, piece % per_row_);
      runs.clear();
      g.w.list_runs(outputs, runs);
      dst_end = outputs.stop;
      src_end = g.w.last_read(g.w.run_at(dst_end - 1, dst_end)) + 1;
    }
    const Index y = row % g.h.dst_size, z = row / g.h.dst_size % g.d.dst_size;
    const Index n = row / g.h.dst_size / g.d.dst_size;
    Box box = {g.d.run_at(z, z + 1), g.h.run_at(y, y + 1), {}};
    walk.seek(g.src_pixel(n, g.d.last_read(box.z), g.h.last_read(box.y), src_end),
              g.dst_pixel(n, z, y, dst_end));
    for (const Run& run : runs) {
      box.x = run;
      g.list_taps(box, taps);
      const Strip strip{
          .src_image = g.src_pixel(n, 0, 0, 0),
          .dst_image = g.dst_pixel(n, 0, 0, 0),
          .src = taps.empty() ? 0 : g.src_pixel(0, box.z.src, box.y.src, run.src),
          .dst = g.dst_pixel(0, z, y, run.dst),
          .count = run.count,
          .taps = taps,
          .taps_per_row = run.taps,
      };
      call(f, strip, walk);
    }
  }
}

}  // namespace jaxact
