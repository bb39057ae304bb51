// A call's static arguments, which a kernel reads by name.
#pragma once

#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "index.h"

namespace jaxact {

class Attributes {
 public:
  // A few sizes this large can still be added without overflow.
  static constexpr Index kLargest = Index{1} << 56;

  // They come in two pieces of memory, since a call finds none of it in the cache. A space ends
  // each name. For each name, `words` has a count and that many integers, or -1 and the bits of a
  // real.
  JAXACT_ONE_COPY Attributes(std::string_view names, const Index* words, Index count) {
    unread_.reserve(count / 2);
    for (size_t end; (end = names.find(' ')) != names.npos; names.remove_prefix(end + 1)) {
      require(count > 0 && *words >= -1 && std::abs(*words) < count, "the attributes are damaged");
      const Index size = std::abs(*words);
      unread_.push_back({names.substr(0, end), words + 1, size, *words < 0});
      words += size + 1;
      count -= size + 1;
    }
    require(names.empty() && count == 0, "the attributes are damaged");
  }

  bool has(std::string_view name) const {
    return std::any_of(unread_.begin(), unread_.end(),
                       [&](const Attribute& a) { return a.name == name; });
  }

  // Each attribute is read once.

  JAXACT_ONE_COPY const Index* integers(std::string_view name, Index count, Index least = 1,
                                        Index most = kLargest) {
    const Attribute attribute = take(name, count);
    const Index* values = attribute.words;
    if (attribute.is_real) refuse(name, "must be integers");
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
    if (!attribute.is_real) refuse(name, "must be a real");
    double value;
    std::memcpy(&value, attribute.words, sizeof value);
    return value;
  }

  // Takes out those whose names start with `prefix`, which they then lack.
  JAXACT_ONE_COPY Attributes section(std::string_view prefix) {
    const auto own = std::partition(unread_.begin(), unread_.end(), [&](const Attribute& a) {
      return a.name.substr(0, prefix.size()) != prefix;
    });
    Attributes taken("", nullptr, 0);
    taken.unread_.assign(own, unread_.end());
    unread_.erase(own, unread_.end());
    for (Attribute& a : taken.unread_) a.name.remove_prefix(prefix.size());
    return taken;
  }

  // An attribute that the kernel did not ask for is a request that it would ignore.
  void require_all_read() const {
    if (!unread_.empty()) refuse(unread_.front().name, "is unknown");
  }

 private:
  struct Attribute {
    std::string_view name;
    const Index* words;
    Index count;
    bool is_real;
  };

  [[noreturn]] JAXACT_ONE_COPY static void refuse(std::string_view name, const char* problem) {
    throw std::invalid_argument("the attribute '" + std::string(name) + "' " + problem);
  }

  Attribute take(std::string_view name, Index count) {
    const auto found = std::find_if(unread_.begin(), unread_.end(),
                                    [&](const Attribute& a) { return a.name == name; });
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
