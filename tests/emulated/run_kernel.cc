// Runs one call of a kernel without XLA, on two threads.
//
// Usage: run_kernel KERNEL [NAME real NUMBER | NAME integers "NUMBER ..."]... <operands >results

#include <deque>
#include <iterator>
#include <sstream>

#include "_native/src/runtime.cc"

namespace jaxact {
namespace {

Plan plan_from(const std::vector<const char*>& words) {
  std::deque<std::vector<Index>> integers;
  std::vector<Attribute> attributes;
  for (size_t i = 1; i + 2 < words.size(); i += 3) {
    Attribute attribute{.name = words[i], .name_length = Index(std::string_view(words[i]).size())};
    if (std::string_view(words[i + 1]) == "real") {
      attribute.real = std::stod(words[i + 2]);
      attribute.count = 1;
    } else {
      std::istringstream text(words[i + 2]);
      auto& values =
          integers.emplace_back(std::istream_iterator<Index>(text), std::istream_iterator<Index>());
      values.reserve(1);  // A null pointer would stand for a real.
      attribute.integers = values.data();
      attribute.count = values.size();
    }
    attributes.push_back(attribute);
  }
  return make_plan(words.at(0), Attributes(std::move(attributes)));
}

size_t bytes_of(Plan::Buffer buffer) { return buffer.elements * size_of(buffer.type); }

// It lasts as long as the process.
char* allocate(size_t bytes) { return new (std::align_val_t(kCacheLineBytes)) char[bytes]; }

void run_between_streams(const Plan& plan) {
  Memory memory;
  for (const Plan::Buffer operand : plan.operands) {
    void* data = memory.operands.emplace_back(allocate(bytes_of(operand)));
    require(std::fread(data, 1, bytes_of(operand), stdin) == bytes_of(operand), "too little input");
  }
  for (const Plan::Buffer result : plan.results)
    memory.results.push_back(allocate(bytes_of(result)));
  memory.workers = std::min<Index>(2, plan.most_workers);
  memory.scratch = allocate(scratch_bytes(plan, memory.workers));
  const std::vector<void*> results = memory.results;

  Job job(plan, std::move(memory));
  std::thread second([&] { return job.workers() > 1 && job.work(1); });
  job.work(0);
  second.join();
  if (job.failure()) std::rethrow_exception(job.failure());
  for (size_t i = 0; i < results.size(); ++i) {
    std::fwrite(results[i], 1, bytes_of(plan.results[i]), stdout);
  }
}

}  // namespace
}  // namespace jaxact

int main(int count, char** words) {
  jaxact::run_between_streams(jaxact::plan_from({words + 1, words + count}));
}
