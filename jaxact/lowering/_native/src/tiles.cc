#include "tiles.h"

#include "pairs.h"

namespace jaxact::matrix {
namespace {

// The kinds of arithmetic. kSums is how many sums leave registers for it.

struct Singles {
  static constexpr int kSums = kRows * kVectors;
  JAXACT_INLINE static void add(Lanes& sum, Lanes a, Lanes b) { sum += a * b; }
};

// NEON has no load that is as cheap as x86's broadcast, but multiplies by one lane of a vector.
struct SinglesByLane : Singles {};

struct EmulatedPairs {
  static constexpr int kSums = 2 * kVectors;
  JAXACT_INLINE static void add(Lanes& sum, Lanes a, Lanes b) {
    const Words x = bit_cast<Words>(a), y = bit_cast<Words>(b);
    sum += bit_cast<Lanes>(x & 0xffff0000) * bit_cast<Lanes>(y & 0xffff0000);
    sum += bit_cast<Lanes>(x << 16) * bit_cast<Lanes>(y << 16);
  }
};

#ifdef JAXACT_AVX512
struct Pairs : Singles {
  JAXACT_INLINE static void add(Lanes& sum, Lanes a, Lanes b) {
    Lanes own = sum;
    asm("vdpbf16ps %2, %1, %0" : "+v"(own) : "v"(a), "v"(b));
    sum = own;
  }
};
#endif

template <class Arithmetic, int R, int V, class Fetch>
JAXACT_INLINE inline void add_terms(const Product& p, const Terms& terms,
                                    const float* const (&rows)[R], Lanes (&sums)[R][V],
                                    Fetch fetch) {
  const Index step = terms.step, pitch = p.panel_pitch;
  const float* b = p.panel + terms.first * pitch;
  Index at = terms.offset, left = terms.count;
  if constexpr (std::is_same_v<Arithmetic, SinglesByLane>) {
    for (; step == 1 && left >= kLanes; left -= kLanes, at += kLanes) {
      Lanes a[R];
      unroll<R>([&](int r) JAXACT_INLINE { a[r] = load<kLanes>(rows[r] + at); });
      unroll<kLanes>([&](int lane) JAXACT_INLINE {
        unroll<V>([&](int v) JAXACT_INLINE {
          const Lanes column = load<kLanes>(b + v * kLanes);
          unroll<R>([&](int r) JAXACT_INLINE { sums[r][v] += column * a[r][lane]; });
        });
        b += pitch;
        fetch();
      });
    }
  }
#pragma GCC unroll 2
  for (; left > 0; --left, at += step, b += pitch) {
    fetch();
    Lanes columns[V];
    unroll<V>([&](int v) JAXACT_INLINE { columns[v] = load<kLanes>(b + v * kLanes); });
    unroll<R>([&](int r) JAXACT_INLINE {
      const Lanes a = splat_word(rows[r] + at);
      unroll<V>([&](int v) JAXACT_INLINE { Arithmetic::add(sums[r][v], a, columns[v]); });
    });
  }
}

template <class Arithmetic, int R, int V>
void multiply_tile(const Product& p, Index first_row) {
  const float* rows[R];
  Lanes sums[R][V] = {};
  unroll<R>([&](int r) JAXACT_INLINE { rows[r] = opaque(p.a + p.sources[first_row + r]); });
  if (p.epilogue.residual) {
    unroll<R * V>([&](int i) JAXACT_INLINE {
      __builtin_prefetch(p.epilogue.residual + p.targets[first_row + i / V] + i % V * kLanes);
    });
  }
  for (const Terms* terms = p.terms; terms != p.terms_end; ++terms) {
    Stream* due = p.next_panels;
    while (due && !due->wants(terms->count)) due = due->then;
    if (due) {
      Stream stream = *due;  // A copy stays in registers.
      add_terms<Arithmetic>(p, *terms, rows, sums,
                            [&]() JAXACT_INLINE { stream.step<kStreamBytes>(); });
      *due = stream;
    } else {
      add_terms<Arithmetic>(p, *terms, rows, sums, []() JAXACT_INLINE {});
    }
  }
  float* results[R];
  unroll<R>([&](int r) JAXACT_INLINE { results[r] = p.c + p.targets[first_row + r]; });
  const float* bias = p.bias;
  const Epilogue epilogue = p.epilogue;
  const Index last_lanes = p.columns - (V - 1) * kLanes;
  auto finish = [&](int v, auto lanes) JAXACT_INLINE {
    const Index c = v * kLanes;
    unroll<R>([&](int r) JAXACT_INLINE {
      sums[r][v] += load_first((bias ? bias : results[r]) + c, lanes);
    });
    if (epilogue) {
      const Lanes scale = load_first(epilogue.scale + c, lanes);
      const Lanes shift = load_first(epilogue.shift + c, lanes);
      unroll<R>([&](int r) JAXACT_INLINE { sums[r][v] = sums[r][v] * scale + shift; });
      if (epilogue.residual) {
        unroll<R>([&](int r) JAXACT_INLINE {
          sums[r][v] += load_first(epilogue.residual + (results[r] - p.c) + c, lanes);
        });
      }
      unroll<R>([&](int r) JAXACT_INLINE { sums[r][v] = epilogue.clamp(sums[r][v]); });
    }
  };
  unroll<V - 1>([&](int v) JAXACT_INLINE { finish(v, Constant<kLanes>{}); });
  auto write = [&](auto lanes) JAXACT_INLINE {
    finish(V - 1, lanes);
    unroll<R>([&](int r) JAXACT_INLINE {
      unroll<V - 1>([&](int v) JAXACT_INLINE { store(results[r] + v * kLanes, sums[r][v]); });
      store_first(results[r] + (V - 1) * kLanes, sums[r][V - 1], lanes);
    });
  };
  if (last_lanes == kLanes) {
    write(Constant<kLanes>{});
  } else {
    write(last_lanes);
  }
}

template <class Arithmetic, int V = kVectors>
void multiply(const Product& p) {
  if constexpr (V > 1) {
    if (p.columns <= (V - 1) * kLanes) return multiply<Arithmetic, V - 1>(p);
  }
  auto tile = [&](auto size, Index first) {
    if (p.next_rows) p.next_rows->step();
    multiply_tile<Arithmetic, decltype(size)::value, V>(p, first);
  };
  if constexpr (Arithmetic::kSums < kRows * kVectors) {
    for_each_tile<Arithmetic::kSums / kVectors, 1>(p.rows, tile);
  } else {
    for_each_tile<rows_of_tile(V), 4, 2, 1>(p.rows, tile);
  }
}

template <class Arithmetic, int R, int C>
void multiply_few_columns_tile(const Product& p, Index first_row) {
  const float* rows[R];
  Lanes sums[R][C] = {};
  unroll<R>([&](int r) JAXACT_INLINE { rows[r] = p.a + p.sources[first_row + r]; });
  for (const Terms* terms = p.terms; terms != p.terms_end; ++terms) {
    const float* b = p.panel + terms->first * C * kLanes;
    auto add = [&](auto keep) JAXACT_INLINE {
      for (Index i = 0, at = terms->offset; i < terms->count; ++i, at += terms->step) {
        unroll<R>([&](int r) JAXACT_INLINE {
          const Lanes a = keep(load<kLanes>(rows[r] + at));
          unroll<C>([&](int c) JAXACT_INLINE {
            Arithmetic::add(sums[r][c], a, load<kLanes>(b + c * kLanes));
          });
        });
        b += C * kLanes;
      }
    };
    if (terms->skipped == 0) {
      add([](Lanes a) JAXACT_INLINE { return a; });
    } else {
      Words mask;
      for (int lane = 0; lane < kLanes; ++lane) mask[lane] = lane < terms->skipped ? 0 : ~0u;
      add([&](Lanes a) JAXACT_INLINE { return bit_cast<Lanes>(bit_cast<Words>(a) & mask); });
    }
  }
  unroll<R * C>([&](int i) JAXACT_INLINE {
    const Index column = i % C, element = p.targets[first_row + i / C] + column;
    const float earlier = p.bias ? p.bias[column] : p.c[element];
    const float sum = sum_lanes(sums[i / C][column]) + earlier;
    p.c[element] = p.epilogue ? p.epilogue.of_one(sum, column, element) : sum;
  });
}

template <class Arithmetic, int C = kFewColumns>
void multiply_few_columns(const Product& p) {
  if constexpr (C > 1) {
    if (p.columns < C) return multiply_few_columns<Arithmetic, C - 1>(p);
  }
  for_each_tile<C == 4 ? 3 : 4, 1>(p.rows, [&](auto size, Index first) {
    multiply_few_columns_tile<Arithmetic, decltype(size)::value, C>(p, first);
  });
}

template <class Arithmetic>
constexpr Tile tile(Type operands, Feature needs, Packer* pack) {
  return {
      .operands = operands,
      .terms_per_word = bits_of(Type::kF32) / bits_of(operands),
      .rows = Arithmetic::kSums / kVectors,
      .columns = kColumns,
      .needs = needs,
      .pack = pack,
      .multiply = multiply<Arithmetic>,
      .multiply_few_columns = multiply_few_columns<Arithmetic>,
  };
}

// The best first. A program may be loaded on another CPU than it was compiled for, so each type has
// a tile that needs nothing.
constexpr Tile kTiles[] = {
#ifdef JAXACT_NEON
    tile<SinglesByLane>(Type::kF32, Feature::kNone, pack_floats),
#else
    tile<Singles>(Type::kF32, Feature::kNone, pack_floats),
#endif
#ifdef JAXACT_AVX512
    tile<Pairs>(Type::kBF16, Feature::kBfloat16Products, pack_pairs),
#endif
    tile<EmulatedPairs>(Type::kBF16, Feature::kNone, pack_pairs),
};

}  // namespace

const Tile& tile_for(Type operands) {
  for (const Tile& tile : kTiles) {
    if (tile.operands == operands && has(tile.needs)) return tile;
  }
  fail("no tile takes this type");
}

}  // namespace jaxact::matrix
