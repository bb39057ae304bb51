// `y[targets[e]] += weights[e] * x[sources[e]]` for edges in any order, starting from zeros.
//
// A task owns a band of y's rows. It looks through all the edges and adds those that end in its
// band, so each row is summed in the order of the edges however many bands there are.

#include "strip.h"

namespace jaxact::sparse {
namespace {

// The edges are looked through in blocks, within which a byte numbers them.
constexpr Index kBlock = 256;

// For each byte, the places of its set bits, one to a byte.
struct PlacesOfBits {
  constexpr PlacesOfBits() {
    for (int bits = 0; bits < 256; ++bits) {
      for (uint64_t place = 0; place < 8; ++place) {
        if (bits >> place & 1) places[bits] |= place << 8 * counts[bits]++;
      }
    }
  }

  uint64_t places[256] = {};
  uint8_t counts[256] = {};
};
constexpr PlacesOfBits kPlaces;

// The edges of a block that end in a band.
struct Picked {
  // A negative target is increased by `wrap`.
  void pick(const int32_t* targets, Index size, int32_t wrap, Range band) {
    uint8_t flags[kBlock] = {}, any = 0;
    const uint32_t start = band.start, length = band.size();
    for (Index i = 0; i < size; ++i) {
      rows[i] = static_cast<uint32_t>(targets[i] + (targets[i] < 0 ? wrap : 0)) - start;
      any |= flags[i] = rows[i] < length;
    }
    // Without a branch for each edge, which no CPU could predict. Bytes are in little-endian order.
    constexpr uint64_t kEachByte = 0x0101010101010101, kBytesToBits = 0x0102040810204080;
    Index found = 0;
    for (Index i = 0; any && i < size; i += 8) {
      const uint64_t bits = bit_cast<uint64_t>(load<8>(flags + i)) * kBytesToBits >> 56;
      store(numbers + found, kPlaces.places[bits] + i * kEachByte);
      found += kPlaces.counts[bits];
    }
    count = found;
  }

  uint32_t rows[kBlock];  // Of each edge of the block, counted from the band's first.
  uint8_t numbers[kBlock];
  Index count;
};

// Edges in a run with one target are summed in registers.
template <class Sums>
void add_edges(Sums sums, const Rows x, const Picked& picked, const int32_t* sources,
               const float* weights, float* band) {
  for (const uint8_t *e = picked.numbers, *end = e + picked.count; e != end;) {
    const uint32_t row = picked.rows[*e];
    sums.read(band + row * x.width);
    do {
      x.with_row(sources[*e],
                 [&](const float* from) JAXACT_INLINE { sums.add(from, weights[*e]); });
    } while (++e != end && picked.rows[*e] == row);
    sums.write(band + row * x.width);
  }
}

// A task's rows. Each gets about as many edges, as far as a sample of their targets tells.
Range band_of(const Task& task, const int32_t* targets, Index edges, Index rows) {
  constexpr Index kSamples = 256;
  if (task.count == 1 || edges < std::max(rows, 64 * kSamples)) return task.share(rows);
  int32_t samples[kSamples];
  for (Index i = 0; i < kSamples; ++i) samples[i] = targets[edges / kSamples * i];
  auto start_of = [&](Index band) {
    if (band == 0 || band == task.count) return band == 0 ? 0 : rows;
    int32_t* sample = samples + kSamples * band / task.count;
    std::nth_element(samples, sample, samples + kSamples);
    return std::clamp<Index>(*sample, 0, rows);
  };
  return {start_of(task.index), start_of(task.index + 1)};
}

void plan_edge_sum(Attributes& attributes, Plan& plan) {
  const Index edges = attributes.integer("edges"), width = attributes.integer("width");
  const auto counts = read_rows(attributes);
  const auto fills = read_fills(attributes);
  const Index rows = counts.second, wrap = fills.second == Fill::kSkip ? rows : 0;
  const RowsOperand x(counts.first, width, fills.first, plan);
  const auto sources = plan.operand<int32_t>(edges), targets = plan.operand<int32_t>(edges);
  const bool has_weights = attributes.flag("weights");
  const auto weights = has_weights ? plan.operand<float>(edges) : Operand<float>{};
  const auto y = plan.result<float>(product({rows, width}));

  // Each task looks through all edges, so a thread gets several only if the rows are long.
  const Index most = std::min(rows, plan.threads * std::clamp<Index>(width / 32, 1, 4));
  plan.add_stage(task_count(most, work_of(edges + rows, width)), [=](const Task& task) {
    const Range band = band_of(task, task[targets], edges, rows);
    float* to = task[y] + band.start * width;
    std::fill_n(to, band.size() * width, 0.f);
    const Rows from = x.in(task);
    float ones[kBlock];
    std::fill_n(ones, kBlock, 1.f);
    Picked picked;
    for (Index first = 0; first < edges; first += kBlock) {
      picked.pick(task[targets] + first, std::min(kBlock, edges - first), wrap, band);
      const float* own_weights = has_weights ? task[weights] + first : ones;
      for_each_strip(width, [&](auto sums) {
        add_edges(sums, from, picked, task[sources] + first, own_weights, to);
      });
    }
  });
}

const Kernel kEdgeSum("edge_sum", plan_edge_sum);

}  // namespace
}  // namespace jaxact::sparse
