// What a kernel is: a function that reads its attributes and fills in a plan, which says what
// buffers and scratch space it needs and splits its work into tasks. Kernels know nothing of XLA or
// threads; runtime.cc runs their plans.
//
// Planning may allocate. A task may not: it has its stack, and the scratch space that was planned.
#pragma once

#include <functional>
#include <type_traits>
#include <vector>

#include "attributes.h"
#include "index.h"
#include "machine.h"
#include "types.h"

namespace jaxact {

// Reads the attribute that gives the data's type, and calls `f` with a value of that type.
template <class F>
void with_element_type(Attributes& attributes, F f) {
  if (attributes.flag("bfloat16")) {
    f(Bf16{});
  } else {
    f(float{});
  }
}

// A plan hands out these handles, and a task turns them into pointers.

template <class T>
struct Operand {
  size_t index;
};

template <class T>
struct Result {
  size_t index;
};

// Space that all tasks of a call see.
template <class T>
struct SharedScratch {
  Index offset;
};

// Space of which each worker has a copy. Nothing in it lasts from one task to the next.
template <class T>
struct WorkerScratch {
  Index offset, capacity;
};

// A growing list in scratch space.
template <class T>
class List {
 public:
  List(T* data, Index capacity) : data_(data), capacity_(capacity) {}

  void resize(Index size) {
    require(size <= capacity_, "a list outgrew its scratch space");
    size_ = size;
  }
  void push_back(const T& item) {
    resize(size_ + 1);
    back() = item;
  }
  void clear() { size_ = 0; }

  Index size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& back() const { return data_[size_ - 1]; }
  T& operator[](Index i) const { return data_[i]; }

 private:
  T* data_;
  Index capacity_, size_ = 0;
};

// Task number `index` of a stage's `count`, and the memory that it may use.
struct Task {
  template <class T>
  const T* operator[](Operand<T> operand) const {
    return static_cast<const T*>(operands[operand.index]);
  }
  template <class T>
  T* operator[](Result<T> result) const {
    return static_cast<T*>(results[result.index]);
  }
  template <class T>
  T* operator[](SharedScratch<T> scratch) const {
    return reinterpret_cast<T*>(shared_scratch + scratch.offset);
  }
  template <class T>
  T* operator[](WorkerScratch<T> scratch) const {
    return reinterpret_cast<T*>(worker_scratch + scratch.offset);
  }
  template <class T>
  List<T> empty_list(WorkerScratch<T> scratch) const {
    return {(*this)[scratch], scratch.capacity};
  }

  // This task's part of `total` items.
  Range share(Index total) const { return split_range(total, count, index); }

  Index index, count;
  void* const* operands;
  void* const* results;
  char* shared_scratch;
  char* worker_scratch;
};

// How a stage's tasks start. By default each worker takes adjacent ones, as shares.h says. A stage
// that lists its longest tasks first has them start in that order.
enum class Order { kInShares, kAsListed };

// The amount of scratch space must not depend on the instruction set, because a compiled program
// holds it and may be loaded on another CPU. So it is reserved for the widest vectors.
struct Plan {
  struct Buffer {
    Type type;
    Index elements;
  };
  struct Stage {
    Index tasks;
    std::function<void(const Task&)> run;
    Order order;
  };

  // Operands and results are declared in the order in which Python lists them.
  template <class T>
  Operand<T> operand(Index elements) {
    return {declare(operands, {type_of<T>(), elements})};
  }
  template <class T>
  Result<T> result(Index elements) {
    return {declare(results, {type_of<T>(), elements})};
  }
  // The same, as bytes, for a type that an attribute gives.
  Operand<char> operand(Type type, Index elements) { return {declare(operands, {type, elements})}; }
  Result<char> result(Type type, Index elements) { return {declare(results, {type, elements})}; }

  // Each piece of scratch space starts on a cache line, and is not initialised.
  template <class T>
  SharedScratch<T> shared_scratch(Index count) {
    return {reserve(shared_bytes, product({count, sizeof(T)}))};
  }
  template <class T>
  WorkerScratch<T> worker_scratch(Index count) {
    return {reserve(worker_bytes, product({count, sizeof(T)})), count};
  }

  // The tasks of a stage may run in any order, but only after all tasks of earlier stages.
  JAXACT_ONE_COPY void add_stage(Index tasks, std::function<void(const Task&)> run,
                                 Order order = Order::kInShares) {
    stages.push_back({tasks, std::move(run), order});
    most_workers = std::max(most_workers, tasks);
  }

  // Whether the last tasks of a stage would leave many threads idle, if they were long or few.
  bool has_many_threads() const { return threads >= 8; }

  // Those that the call was compiled for. Tasks may follow this, but the order of a sum may not.
  Index threads = 1;
  std::vector<Buffer> operands, results;
  std::vector<Stage> stages;
  Index shared_bytes = 0, worker_bytes = 0;
  // No more workers than this get scratch space. A kernel whose tasks depend on the instruction set
  // replaces it with a bound that does not.
  Index most_workers = 1;

 private:
  JAXACT_ONE_COPY static size_t declare(std::vector<Buffer>& buffers, Buffer buffer) {
    product({buffer.elements, bits_of(buffer.type)});  // `bytes_of` must not overflow.
    buffers.reserve(8);
    buffers.push_back(buffer);
    return buffers.size() - 1;
  }

  static Index reserve(Index& used, Index bytes) {
    require(bytes < Attributes::kLargest, "the scratch space is too large");
    return std::exchange(used, used + round_up(bytes, kCacheLineBytes));
  }
};

// Touching this many values takes some tens of microseconds, which repays waking a thread.
inline constexpr Index kValuesPerTask = Index{1} << 16;
// Enough for the threads of a large machine to end at about the same time.
inline constexpr Index kMostTasks = 256;

// The number of tasks for `items` that together touch `work` values. It depends on the shape and
// never on the number of threads, so that results repeat bit for bit.
inline Index task_count(Index items, Index work) {
  return std::clamp<Index>(work / kValuesPerTask, 1, std::min(items, kMostTasks));
}

// The same for tasks that each start with cold caches or repeat some setup. Beyond a few, they
// grow.
inline Index costly_task_count(Index items, Index work, Index few = 32) {
  constexpr Index kGrowth = 4;
  return std::max(task_count(std::min(items, few), work), task_count(items, work / kGrowth));
}

// For such tasks, if no result depends on where they are cut. Each thread gets as many as the
// others, and several only if they are long.
inline Index even_task_count(Index items, Index work, Index threads) {
  constexpr Index kValuesPerLongTask = 8 * kValuesPerTask;
  const Index each = std::clamp<Index>(work / kValuesPerLongTask / threads, 1, kMostTasks);
  return task_count(std::min(items, threads * each), work);
}

// Defining one of these at namespace scope adds a kernel to the library. Python calls it by `name`.
struct Kernel {
  using Planner = void(Attributes&, Plan&);

  Kernel(const char* name, Planner* planner)
      : name(name), planner(planner), next(std::exchange(first, this)) {}

  static inline const Kernel* first = nullptr;

  const char* name;
  Planner* planner;
  const Kernel* next;
};

// The planner of a kernel that has one for each type of data.
template <Kernel::Planner for_float32, Kernel::Planner for_bfloat16>
void plan_by_type(Attributes& attributes, Plan& plan) {
  (attributes.flag("bfloat16") ? for_bfloat16 : for_float32)(attributes, plan);
}

}  // namespace jaxact
