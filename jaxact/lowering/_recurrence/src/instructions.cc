#include "instructions.h"

namespace jaxact::recurrence {
namespace {

using Run = std::function<void(const Frame&)>;
using V = Floats<kLanes>;

// A tile sums so many terms before it adds them to the result, which bounds the rounding error.
constexpr Index kPassTerms = 256;

// The steps from one row and from one column to the next.
struct Pitches {
  Index row, column;
};

// Between floats, or between floats and truth values.
template <class From, class To>
void copy_rows(const From* from, Pitches source, To* to, Pitches target, Index rows, Index width) {
  for (Index r = 0; r < rows; ++r, from += source.row, to += target.row) {
    if constexpr (std::is_same_v<From, To>) {
      if (source.column == 1 && target.column == 1) {
        convert(from, width, to);
        continue;
      }
    }
    auto value = [](From x) { return std::is_same_v<From, To> ? To(x) : To(x != 0); };
    if (source.column == 1 && target.column == 1) {
      std::transform(from, from + width, to, value);
    } else if (source.column == 0 && target.column == 1) {
      std::fill_n(to, width, value(*from));
    } else {
      for (Index c = 0; c < width; ++c) to[c * target.column] = value(from[c * source.column]);
    }
  }
}

// Where a register's values lie in an array.
struct Place {
  Place(const std::vector<Array>& arrays, const Index* numbers, const Tables& tables, Index width)
      : array(entry(arrays, numbers[0])),
        offset(numbers[1]),
        step(numbers[2]),
        pitches{numbers[3], numbers[4]} {
    Index left = array.size - offset;
    for (Index reach : {product({tables.steps - 1, step}), product({tables.rows - 1, pitches.row}),
                        product({width - 1, pitches.column})}) {
      require(reach < left, "a program reaches beyond an array");
      left -= reach;
    }
  }

  Index first(const Frame& f) const { return offset + f.step * step + f.rows.start * pitches.row; }

  Array array;
  Index offset, step;
  Pitches pitches;
};

template <class T>
Run load_from(Place place, Register to) {
  return [=](const Frame& f) {
    copy_rows(f.task[Operand<T>{place.array.index}] + place.first(f), place.pitches, f[to],
              {to.pitch, 1}, f.rows.size(), to.width);
  };
}

template <class T>
Run store_to(Place place, Register from) {
  return [=](const Frame& f) {
    // All rows hold the value of a result that has none, and the first writes it.
    const Index rows = place.pitches.row > 0 ? f.rows.size() : f.rows.start == 0;
    copy_rows(f[from], {from.pitch, 1}, f.task[Result<T>{place.array.index}] + place.first(f),
              place.pitches, rows, from.width);
  };
}

Run copy(Register to, Register from, const Index* numbers) {
  const Index target = numbers[0], source = numbers[1], width = numbers[2], stride = numbers[3];
  require(to.offset != from.offset && width > 0 && stride <= 1 && target + width <= to.width &&
              source + (width - 1) * stride < from.width,
          "a program reaches beyond a register");
  return [=](const Frame& f) {
    copy_rows(f[from] + source, {from.pitch, stride}, f[to] + target, {to.pitch, 1}, f.rows.size(),
              width);
  };
}

Run multiply(Register to, Register x, Weights weights) {
  require(to.offset != x.offset && x.width == weights.terms && to.width == weights.columns,
          "a product does not match its registers");
  const auto tiles = matrix::tile_for(Type::kF32).multiply;
  return [=](const Frame& f) {
    const Index panels = weights.panels();
    for (Index i = 0; i < panels; ++i) {
      // A step starts with the panels that the one before has left in the cache.
      const Index panel = f.step % 2 ? panels - 1 - i : i;
      const Range columns = weights.columns_of(panel);
      for (Index first = 0; first < weights.terms; first += kPassTerms) {
        const matrix::Terms terms{first, 1, first, std::min(kPassTerms, weights.terms - first)};
        tiles({
            .a = f[x],
            .sources = {x.pitch},
            .terms = &terms,
            .terms_end = &terms + 1,
            .panel = weights.panel(f.task, panel),
            .panel_pitch = weights.panel_pitch(),
            .rows = f.rows.size(),
            .columns = columns.size(),
            .bias = first == 0 ? matrix::kZeros : nullptr,
            .c = f[to] + columns.start,
            .targets = {to.pitch},
        });
      }
    }
  };
}

Run activation(Loop* loop, Register to, Register x, Register dy) {
  require(loop, "there is no such activation");
  require(x.width == to.width && dy.width == to.width, "an instruction's registers differ");
  return [=](const Frame& f) { apply(loop, f[x], f[dy], f[to], f.rows.size() * to.pitch); };
}

template <class Formula, class... Registers>
Run entrywise(Formula formula, Register to, Registers... from) {
  require(((from.width == to.width) && ...), "an instruction's registers differ");
  return [=](const Frame& f) {
    float* out = f[to];
    const Index count = f.rows.size() * to.pitch;
    [&](auto... in) JAXACT_INLINE {
#pragma GCC unroll 4
      for (Index i = 0; i < count; i += kLanes) store(out + i, formula(load<kLanes>(in + i)...));
    }(f[from]...);
  };
}

V truth(Ints<kLanes> condition) { return condition ? splat<kLanes>(1.f) : V{}; }

Run decode_run(const Index* words, const Tables& tables) {
  const Register &to = entry(tables.registers, words[1]), &a = entry(tables.registers, words[2]),
                 &b = entry(tables.registers, words[3]), &c = entry(tables.registers, words[4]);
  const Index* numbers = words + 5;
  require(words[0] <= static_cast<Index>(Opcode::kSelect), "there is no such operation");
  switch (static_cast<Opcode>(words[0])) {
    case Opcode::kLoad: {
      const Place place(tables.operands, numbers, tables, to.width);
      return place.array.is_bool ? load_from<Bool>(place, to) : load_from<float>(place, to);
    }
    case Opcode::kStore: {
      const Place place(tables.results, numbers, tables, a.width);
      return place.array.is_bool ? store_to<Bool>(place, a) : store_to<float>(place, a);
    }
    case Opcode::kCopy:
      return copy(to, a, numbers);
    case Opcode::kProduct:
      return multiply(to, a, entry(tables.matrices, numbers[0]));
    case Opcode::kValue:
      return activation(value_loop(numbers[0]), to, a, a);
    case Opcode::kSlope:
      return activation(gradient_loop(numbers[0]), to, b, a);
    case Opcode::kAdd:
      return entrywise([](V x, V y) { return x + y; }, to, a, b);
    case Opcode::kSubtract:
      return entrywise([](V x, V y) { return x - y; }, to, a, b);
    case Opcode::kMultiply:
      return entrywise([](V x, V y) { return x * y; }, to, a, b);
    case Opcode::kDivide:
      return entrywise([](V x, V y) { return x / y; }, to, a, b);
    // These two keep a NaN on either side.
    case Opcode::kMaximum:
      return entrywise([](V x, V y) { return ((x > y) | (x != x)) ? x : y; }, to, a, b);
    case Opcode::kMinimum:
      return entrywise([](V x, V y) { return ((x < y) | (x != x)) ? x : y; }, to, a, b);
    case Opcode::kLess:
      return entrywise([](V x, V y) { return truth(x < y); }, to, a, b);
    case Opcode::kAtMost:
      return entrywise([](V x, V y) { return truth(x <= y); }, to, a, b);
    case Opcode::kEqual:
      return entrywise([](V x, V y) { return truth(x == y); }, to, a, b);
    case Opcode::kSelect:
      break;
  }
  return entrywise([](V which, V no, V yes) { return which != 0 ? yes : no; }, to, a, b, c);
}

}  // namespace

Instruction decode(const Index* words, const Tables& tables) {
  return {words[0] == static_cast<Index>(Opcode::kProduct), decode_run(words, tables)};
}

}  // namespace jaxact::recurrence
