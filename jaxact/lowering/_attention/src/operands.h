// How the kernels of attention read their operands: in any float type, or broadcast.
#pragma once

#include "_native/src/exponential.h"
#include "_native/src/widen.h"

namespace jaxact::attention {

using jaxact::load;

struct F16 {
  uint16_t bits;
};

template <int N>
JAXACT_INLINE inline Floats<N> load(const F16* from) {
  matrix::Shorts bits{};
  std::memcpy(&bits, from, N * sizeof(F16));
  const F wide = matrix::from_float16(bits);
  return load<N>(reinterpret_cast<const float*>(&wide));
}

// The first `count` lanes of a vector. The others load as 0.
template <class T>
JAXACT_INLINE inline F load_some(const T* from, Index count) {
  if constexpr (std::is_same_v<T, float>) {
    return load_first(from, count);
  } else {
    T some[kLanes] = {};
    std::copy_n(from, count, some);
    return load<kLanes>(some);
  }
}

// An operand in float32, bfloat16 or float16. Only the loops that copy it depend on which.
class FloatOperand {
 public:
  FloatOperand() = default;
  FloatOperand(Plan& plan, Type type, Index elements)
      : bytes_(plan.operand(type, elements)), type_(type) {}

  Type type() const { return type_; }
  const void* data(const Task& task) const { return task[bytes_]; }

  // Calls `f` with a pointer to the data.
  template <class Visit>
  JAXACT_INLINE void visit(const Task& task, Visit f) const {
    const void* data = task[bytes_];
    if (type_ == Type::kF32) return f(static_cast<const float*>(data));
    if (type_ == Type::kBF16) return f(static_cast<const Bf16*>(data));
    f(static_cast<const F16*>(data));
  }

  void read(const Task& task, Index offset, Index count, float factor, float* to) const {
    visit(task, [&](auto* data) JAXACT_INLINE {
      for (Index i = 0; i < count; i += kLanes) {
        const Index lanes = std::min<Index>(kLanes, count - i);
        store_first(to + i, factor * load_some(data + offset + i, lanes), lanes);
      }
    });
  }

 private:
  Operand<char> bytes_{};
  Type type_ = Type::kF32;
};

// One example's entries of a `Broadcast`. They are null if that is not there.
template <class T>
struct Entries {
  const T* of_row(Index head, Index query) const {
    return data + head * head_stride + query * query_stride;
  }
  T value_or(Index head, Index query, T otherwise) const {
    return data ? *of_row(head, query) : otherwise;
  }

  const T* data = nullptr;
  Index head_stride = 0, query_stride = 0;
};

// An optional operand that broadcasts against (*batch, heads, queries, keys). If it is there, the
// attribute of its name has its shape.
template <class T>
class Broadcast {
 public:
  Broadcast() = default;
  Broadcast(Attributes& attributes, Plan& plan, const char* name, const std::vector<Index>& full) {
    if (!attributes.has(name)) return;
    const Index* shape = attributes.integers(name, full.size());
    axes_.resize(full.size());
    for (size_t axis = full.size(); axis-- > 0;) {
      require(shape[axis] == 1 || shape[axis] == full[axis], "an operand does not broadcast");
      axes_[axis] = {full[axis], shape[axis] == 1 ? 0 : elements_};
      elements_ = product({elements_, shape[axis]});
    }
    operand_ = plan.operand<T>(elements_);
  }

  explicit operator bool() const { return !axes_.empty(); }
  Index elements() const { return elements_; }
  bool differs_by_head() const { return stride(3); }
  bool differs_by_query() const { return stride(2); }
  bool differs_by_key() const { return stride(1); }

  const T* data(const Task& task) const { return task[operand_]; }

  Entries<T> of_example(const Task& task, Index example) const {
    if (!*this) return {};
    const T* first = data(task);
    for (size_t axis = axes_.size() - 3; axis-- > 0; example /= axes_[axis].size) {
      first += example % axes_[axis].size * axes_[axis].stride;
    }
    return {first, stride(3), stride(2)};
  }

 private:
  struct Axis {
    Index size, stride;
  };

  Index stride(int from_end) const { return *this ? axes_.end()[-from_end].stride : 0; }

  std::vector<Axis> axes_;
  Index elements_ = 1;
  Operand<T> operand_{};
};

}  // namespace jaxact::attention
