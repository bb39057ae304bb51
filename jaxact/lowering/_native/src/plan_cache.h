// Remembers plans by their kernels and attributes. Planning takes longer than a small call's work.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "plan.h"

namespace jaxact {

// Each thread has one, so it needs no lock. A plan has one place in it, and evicts what was there.
class PlanCache {
 public:
  using Planner = Plan(std::string_view kernel, Attributes);

  // The arguments are those of `Attributes`.
  std::shared_ptr<const Plan> get(std::string_view kernel, std::string_view names,
                                  const Index* words, Index count, Planner* planner) {
    const std::string_view bytes(reinterpret_cast<const char*>(words), count * sizeof(Index));
    const std::hash<std::string_view> hash;
    std::shared_ptr<Entry>& entry = entries_[(hash(kernel) + hash(bytes)) % entries_.size()];
    if (!entry || entry->kernel != kernel || entry->names != names ||
        !std::equal(words, words + count, entry->words.begin(), entry->words.end())) {
      auto made = std::make_shared<Entry>(
          Entry{std::string(kernel), std::string(names), {words, words + count}, {}});
      made->plan = planner(kernel, {made->names, made->words.data(), count});
      entry = std::move(made);
    }
    return {entry, &entry->plan};
  }

 private:
  // A plan may point into its attributes, and outlive the executable that it was made for.
  struct Entry {
    std::string kernel, names;
    std::vector<Index> words;
    Plan plan;
  };

  // Not in the thread's own storage, which is small.
  std::vector<std::shared_ptr<Entry>> entries_ = std::vector<std::shared_ptr<Entry>>(512);
};

}  // namespace jaxact
