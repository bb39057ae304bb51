// Runs one call of a kernel without XLA, on two threads.
//
// Usage: run_kernel [--time] KERNEL NAMES WORD... <operands >results, with the attributes as in
// attributes.h. `--time` also writes a line for each stage to stderr: its order, and the seconds of
// its tasks.

#include <chrono>

#include "_native/src/runtime.cc"

namespace jaxact {
namespace {

Plan plan_from(const std::vector<const char*>& arguments) {
  std::vector<Index> words;
  for (size_t i = 2; i < arguments.size(); ++i) words.push_back(std::stoll(arguments[i]));
  return make_plan(arguments.at(0), {arguments.at(1), words.data(), Index(words.size())});
}

size_t bytes_of(Plan::Buffer buffer) { return jaxact::bytes_of(buffer.type, buffer.elements); }

// It lasts as long as the process.
char* allocate(size_t bytes) { return new (std::align_val_t(kCacheLineBytes)) char[bytes]; }

// The best of five runs on one thread.
void time_tasks(const Plan& plan, const Memory& memory) {
  std::vector<std::vector<double>> best;
  for (const Plan::Stage& stage : plan.stages) best.emplace_back(stage.tasks, 1e9);
  for (int round = 0; round < 5; ++round) {
    for (size_t s = 0; s < best.size(); ++s) {
      const Plan::Stage& stage = plan.stages[s];
      for (Index i = 0; i < stage.tasks; ++i) {
        const auto start = std::chrono::steady_clock::now();
        stage.run({i, stage.tasks, memory.operands.data(), memory.results.data(), memory.scratch,
                   worker_scratch(plan, memory, 0)});
        const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        best[s][i] = std::min(best[s][i], taken.count());
      }
    }
  }
  for (size_t s = 0; s < best.size(); ++s) {
    std::fputs(plan.stages[s].order == Order::kAsListed ? "listed " : "shares ", stderr);
    for (double seconds : best[s]) std::fprintf(stderr, "%g ", seconds);
    std::fprintf(stderr, "\n");
  }
}

void run_between_streams(const Plan& plan, bool is_timed) {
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

  if (is_timed) time_tasks(plan, memory);
  Job job(std::make_shared<const Plan>(plan), std::move(memory));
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
  const bool is_timed = count > 1 && std::string_view(words[1]) == "--time";
  jaxact::run_between_streams(jaxact::plan_from({words + 1 + is_timed, words + count}), is_timed);
}
