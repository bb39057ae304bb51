#include "separable_layers.h"

namespace jaxact::linear {

void multiply_pointwise(const Task& task, const Weights& layer, const Patch& patch, Product rows,
                        float* packed) {
  const Tile& tile = tile_for(Type::kF32);
  const auto [columns, terms] = patch;
  // Rows that lie a multiple of 1 KiB apart would crowd into a few sets of the cache.
  const bool is_in_place = layer.channels % kMostLanes == 0 && layer.channels % kFloatsPerKiB != 0;
  const Terms run{.offset = 0, .step = 1, .first = 0, .count = terms.size()};
  const Epilogue epilogue = terms.stop == layer.terms ? rows.epilogue : Epilogue{};
  rows.terms = &run;
  rows.terms_end = &run + 1;
  const Index vectors = ceil_div(columns.size(), kLanes), panels = ceil_div(vectors, kVectors);
  for (Index i = 0, c = columns.start; i < panels; ++i, c += rows.columns, rows.c += rows.columns) {
    rows.columns = std::min(split_range(vectors, panels, i).size() * kLanes, columns.stop - c);
    if (is_in_place) {
      rows.panel = task[layer.kernel] + terms.start * layer.channels + c;
      rows.panel_pitch = layer.channels;
    } else {
      rows.panel = packed;
      rows.panel_pitch = round_up(rows.columns, kLanes);
      tile.pack(layer.matrix(task), {{c, c + rows.columns}, terms},
                {packed, rows.panel_pitch, false});
    }
    rows.bias = terms.start == 0 ? layer.epilogues.bias(task) + c : nullptr;
    rows.epilogue = epilogue.from(c);
    tile.multiply(rows);
  }
}

Filters::Filters(const Task& task, const Weights& layer, Range slice, Index pitch, List<Index> taps,
                 float* scratch)
    : pitch_(pitch), taps_(taps), weights_(scratch), epilogue_(layer.epilogues(task)) {
  auto copied = [&](const float* from) {
    std::fill(scratch + slice.size(), scratch + pitch, 0.f);
    copy_columns(from + slice.start, slice.size(), scratch);
    return std::exchange(scratch, scratch + pitch);
  };
  for (Index tap = 0; tap < layer.terms; ++tap) copied(task[layer.kernel] + tap * layer.channels);
  bias_ = copied(layer.epilogues.bias(task));
  if (epilogue_) {
    epilogue_.scale = copied(epilogue_.scale);
    epilogue_.shift = copied(epilogue_.shift);
  }
}

template <int R, int V>
JAXACT_INLINE inline void Filters::apply_tile(Rows windows, Index channel, float* outputs) const {
  const Index pitch = pitch_;
  const float* rows[R];
  Lanes sums[R][V];
  unroll<R>([&](int r) JAXACT_INLINE {
    rows[r] = opaque(windows.data + windows.offsets[r] + channel);
    unroll<V>([&](int v)
                  JAXACT_INLINE { sums[r][v] = load<kLanes>(bias_ + channel + v * kLanes); });
  });
  const float* weights = weights_ + channel;
  for (const Index tap : taps_) {
    unroll<V>([&](int v) JAXACT_INLINE {
      const Lanes weight = load<kLanes>(weights + v * kLanes);
      unroll<R>([&](int r) JAXACT_INLINE {
        sums[r][v] += load<kLanes>(rows[r] + tap + v * kLanes) * weight;
      });
    });
    weights += pitch;
  }
  if (const Epilogue epilogue = epilogue_) {
    unroll<R * V>([&](int i) JAXACT_INLINE {
      sums[i % R][i / R] = epilogue(sums[i % R][i / R], channel + i / R * kLanes);
    });
  }
  unroll<R * V>([&](int i) JAXACT_INLINE {
    store(outputs + i / V * pitch + channel + i % V * kLanes, sums[i / V][i % V]);
  });
}

void Filters::apply(Rows windows, Index pixels, float* outputs, Rows ahead) const {
  for_each_tile<kVectors, kVectors - 1, 2, 1>(pitch_ / kLanes, [&](auto vectors, Index v) {
    constexpr int V = decltype(vectors)::value;
    for_each_tile<rows_of_tile(V), 3, 1>(pixels, [&](auto rows, Index p) JAXACT_INLINE {
      constexpr int R = decltype(rows)::value;
      if (ahead.data) {
        unroll<R * V>([&](int i) JAXACT_INLINE {
          __builtin_prefetch(ahead.data + ahead.offsets[p + i / V] + (v + i % V) * kLanes);
        });
      }
      apply_tile<R, V>({windows.data, windows.offsets + p}, v * kLanes, outputs + p * pitch_);
    });
  });
  epilogue_.finish(outputs, pixels * pitch_);
}

}  // namespace jaxact::linear
