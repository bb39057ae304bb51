// A call's static arguments, which a kernel reads by name.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "index.h"

namespace jaxact {

// A named array of `count` integers or, where `integers` is null, one real. library.py declares the
// same struct.
struct Attribute {
  const char* name;
  Index name_length;
  const Index* integers;
  Index count;
  double real;
};

class Attributes {
 public:
  // A few sizes this large can still be added without overflow.
  static constexpr Index kLargest = Index{1} << 56;

  explicit Attributes(std::vector<Attribute> attributes) : unread_(std::move(attributes)) {}

  bool has(std::string_view name) const {
    return std::any_of(unread_.begin(), unread_.end(),
                       [&](const Attribute& a) { return name_of(a) == name; });
  }

  // Each attribute is read once.

  JAXACT_ONE_COPY const Index* integers(std::string_view name, Index count, Index least = 1,
                                        Index most = kLargest) {
    const Index* values = take(name, count).integers;
    if (!values) refuse(name, "must be integers");
    for (Index i = 0; i < count; ++i) {
      if (values[i] < least || values[i] > most) refuse(name, "is out of range");
    }
    return values;
  }

  Index integer(std::string_view name, Index least = 1, Index most = kLargest) {
    return *integers(name, 1, least, most);
  }

  bool flag(std::string_view name) { return integer(name, 0, 1); }

  JAXACT_ONE_COPY double real(std::string_view name) {
    const Attribute attribute = take(name, 1);
    if (attribute.integers) refuse(name, "must be a real");
    return attribute.real;
  }

  // An attribute that the kernel did not ask for is a request that it would ignore.
  void require_all_read() const {
    if (!unread_.empty()) refuse(name_of(unread_.front()), "is unknown");
  }

 private:
  static std::string_view name_of(const Attribute& attribute) {
    return {attribute.name, static_cast<size_t>(attribute.name_length)};
  }

  [[noreturn]] JAXACT_ONE_COPY static void refuse(std::string_view name, const char* problem) {
    throw std::invalid_argument("the attribute '" + std::string(name) + "' " + problem);
  }

  Attribute take(std::string_view name, Index count) {
    const auto found = std::find_if(unread_.begin(), unread_.end(),
                                    [&](const Attribute& a) { return name_of(a) == name; });
    if (found == unread_.end()) refuse(name, "is missing");
    if (found->count != count) refuse(name, "has the wrong length");
    const Attribute attribute = *found;
    *found = unread_.back();
    unread_.pop_back();
    return attribute;
  }

  std::vector<Attribute> unread_;
};

}  // namespace jaxact
