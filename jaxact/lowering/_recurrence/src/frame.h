// What a recurrent loop's instructions work on: its arrays, its registers and its packed weights.
#pragma once

#include "_native/src/tiles.h"

namespace jaxact::recurrence {

// Calls `f` with each row of the attribute `name`, a table whose rows have `width` words.
template <class F>
void read_table(Attributes& attributes, const std::string& name, Index width, F f) {
  const Index rows = attributes.integer(name + "_count", 0);
  const Index* words = attributes.integers(name, product({rows, width}), 0);
  for (Index row = 0; row < rows; ++row) f(words + row * width);
}

template <class T>
const T& entry(const std::vector<T>& table, Index number) {
  require(number < static_cast<Index>(table.size()), "a program names what it does not have");
  return table[number];
}

// An operand or a result.
struct Array {
  size_t index;
  bool is_bool;
  Index size;
};

// Its rows are padded to whole vectors, and the padding may hold anything.
struct Register {
  Index width, pitch;
  Index offset;  // The pitches of the registers before it.
};

// They are multiplied in panels of matrix::kColumns, which are packed or lie in the operand.
struct Weights {
  Index panels() const { return ceil_div(columns, matrix::kColumns); }
  Range columns_of(Index panel) const {
    return {panel * matrix::kColumns, std::min(columns, (panel + 1) * matrix::kColumns)};
  }
  float* packed_panel(const Task& task, Index number) const {
    return task[packed] + number * terms * matrix::kColumns;
  }
  const float* panel(const Task& task, Index number) const {
    return is_packed ? packed_panel(task, number) : task[stored] + columns_of(number).start;
  }
  Index panel_pitch() const { return is_packed ? matrix::kColumns : columns; }

  Operand<float> stored;
  Index terms, columns;
  bool terms_are_adjacent, is_packed;
  SharedScratch<float> packed;
};

struct Tables {
  Tables(Attributes& attributes, Plan& plan)
      : steps(attributes.integer("steps")),
        rows(attributes.integer("rows")),
        packs(attributes.flag("packs")) {
    auto type = [](Index is_bool) { return is_bool ? Type::kBool : Type::kF32; };
    read_table(attributes, "operands", 2, [&](const Index* row) {
      operands.push_back({plan.operand(type(row[0]), row[1]).index, row[0] > 0, row[1]});
    });
    read_table(attributes, "results", 2, [&](const Index* row) {
      results.push_back({plan.result(type(row[0]), row[1]).index, row[0] > 0, row[1]});
    });
    read_table(attributes, "registers", 1, [&](const Index* width) {
      require(*width > 0 && row_floats < Attributes::kLargest, "a register has a bad width");
      // Rows that are a multiple of 2 KiB apart would crowd into a few sets of the cache.
      const Index pitch = *width % 512 == 0 ? pitch_for(*width) : round_up(*width, kMostLanes);
      registers.push_back({*width, pitch, std::exchange(row_floats, row_floats + pitch)});
    });
    read_table(attributes, "matrices", 4, [&](const Index* row) {
      const Array& array = entry(operands, row[0]);
      const Index terms = row[1], columns = row[2];
      require(!array.is_bool && array.size > 0 && array.size == product({terms, columns}),
              "a matrix does not match its operand");
      require(packs || (!row[3] && columns % kMostLanes == 0), "a matrix has to be packed");
      const Index room = packs ? product({terms, round_up(columns, matrix::kMostColumns)}) : 0;
      matrices.push_back(
          {{array.index}, terms, columns, row[3] > 0, packs, plan.shared_scratch<float>(room)});
    });
  }

  Index steps, rows;
  bool packs;
  std::vector<Array> operands, results;
  std::vector<Register> registers;
  std::vector<Weights> matrices;
  Index row_floats = 0;  // Of all the registers.
};

// Some of a task's rows, in one step.
struct Frame {
  float* operator[](const Register& r) const {
    return registers + r.offset * own.size() + (rows.start - own.start) * r.pitch;
  }

  const Task& task;
  float* registers;
  Range own;  // All the task's rows.
  Range rows;
  Index step;
};

}  // namespace jaxact::recurrence
