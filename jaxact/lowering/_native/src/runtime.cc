// The interface to XLA and Python: checks a call against its kernel's plan, and runs the plan on
// XLA's threads. Compiled for the baseline instruction set.

#include <sys/mman.h>

#include <cstdio>
#include <memory>
#include <new>
#include <string>
#include <string_view>

#include "job.h"
#include "mapped.h"
#include "plan_cache.h"
#include "xla/ffi/api/ffi.h"

namespace jaxact {
namespace {

namespace ffi = xla::ffi;

// Identifies the C++ sources. The build computes it, and Python does so again from its own copy.
constexpr std::string_view kDigest = JAXACT_DIGEST;

// Scratch space is a further result of the call, so that XLA allocates and counts it. But XLA never
// lets the next operation overwrite one of several results in place, which costs more memory than
// a small scratch space is. So up to this size the handler allocates it, before any task starts.
constexpr Index kHandlerScratchBytes = Index{1} << 20;

Plan make_plan(std::string_view name, Attributes attributes) {
  const Kernel* kernel = Kernel::first;
  while (kernel && kernel->name != name) kernel = kernel->next;
  require(kernel, "there is no such kernel");
  Plan plan;
  if (attributes.has("threads")) plan.threads = attributes.integer("threads", 1, 1 << 20);
  kernel->planner(attributes, plan);
  if (attributes.has("examples")) {
    const Index* mapped = attributes.integers("mapped", plan.operands.size(), 0, 1);
    plan = map_plan(std::move(plan), attributes.integer("examples"), mapped);
  }
  attributes.require_all_read();
  return plan;
}

std::string_view text_attribute(const ffi::Dictionary& dictionary, std::string_view name) {
  const auto text = dictionary.get<std::string_view>(name);
  return text.has_value() ? *text : "";
}

std::shared_ptr<const Plan> plan_of(std::string_view kernel, const ffi::Dictionary& dictionary) {
  thread_local PlanCache cache;
  const auto words = dictionary.get<ffi::Span<const int64_t>>("words");
  require(words.has_value(), "the attributes are damaged");
  const std::string_view names = text_attribute(dictionary, "names");
  return cache.get(kernel, names, words->begin(), words->size(), make_plan);
}

// XLA maps large buffers afresh for each run, and faulting them in 4 KiB at a time costs more than
// most kernels do. As NumPy does for its arrays, ask for huge pages.
void advise_huge_pages([[maybe_unused]] const ffi::AnyBuffer& buffer) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{1} << 21;
  void* start = buffer.untyped_data();
  size_t bytes = buffer.size_bytes();
  if (std::align(kHugePage, kHugePage, start, bytes)) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

void* checked(const ffi::AnyBuffer& buffer, Plan::Buffer planned) {
  constexpr ffi::DataType kTypes[] = {ffi::F32,          ffi::BF16, ffi::F16,  ffi::F8E4M3FN,
                                      ffi::F8E5M2,       ffi::S8,   ffi::U8,   ffi::DataType::S4,
                                      ffi::DataType::U4, ffi::S32,  ffi::PRED, ffi::F64};
  require(buffer.element_type() == kTypes[static_cast<int>(planned.type)],
          "a buffer's type does not match the attributes");
  require(static_cast<Index>(buffer.element_count()) == planned.elements,
          "a buffer's size does not match the attributes");
  return buffer.untyped_data();
}

Memory checked_memory(const Plan& plan, ffi::RemainingArgs args, ffi::RemainingRets rets,
                      Index threads) {
  const bool scratch_is_result = rets.size() == plan.results.size() + 1;
  require(args.size() == plan.operands.size() &&
              (rets.size() == plan.results.size() || scratch_is_result),
          "wrong number of operands or results");
  auto result = [&](size_t i) { return **rets.get<ffi::AnyBuffer>(i); };
  Memory memory;
  memory.operands.reserve(plan.operands.size());
  memory.results.reserve(plan.results.size());
  for (size_t i = 0; i < plan.operands.size(); ++i) {
    memory.operands.push_back(checked(*args.get<ffi::AnyBuffer>(i), plan.operands[i]));
  }
  for (size_t i = 0; i < plan.results.size(); ++i) {
    memory.results.push_back(checked(result(i), plan.results[i]));
  }
  for (size_t i = 0; i < rets.size(); ++i) advise_huge_pages(result(i));

  // The program may have been compiled on a machine with fewer threads, and so with less room.
  const Index room =
      scratch_is_result ? result(rets.size() - 1).size_bytes() : kHandlerScratchBytes;
  require(scratch_bytes(plan, 1) <= room, "too little scratch space");
  memory.workers = std::clamp<Index>(threads, 1, plan.most_workers);
  while (scratch_bytes(plan, memory.workers) > room) --memory.workers;

  size_t bytes = scratch_bytes(plan, memory.workers);
  void* scratch = nullptr;
  if (scratch_is_result) {
    scratch = result(rets.size() - 1).untyped_data();
  } else if (bytes > 0) {
    memory.owned_scratch.reset(new char[bytes]);
    scratch = memory.owned_scratch.get();
  }
  memory.scratch = static_cast<char*>(std::align(kCacheLineBytes, 0, scratch, bytes));
  return memory;
}

ffi::Error as_error(std::string_view kernel, std::exception_ptr failure) noexcept {
  try {
    try {
      std::rethrow_exception(failure);
    } catch (const std::bad_alloc&) {
      return {ffi::ErrorCode::kResourceExhausted,
              "jaxact_" + std::string(kernel) + ": out of memory"};
    } catch (const std::exception& error) {
      return ffi::Error::InvalidArgument("jaxact_" + std::string(kernel) + ": " + error.what());
    }
  } catch (...) {
    return ffi::Error::Internal("jaxact failed");  // Short enough to need no allocation.
  }
}

// Starts the job on the pool, and joins in. One worker fulfils the promise at its end.
void run(std::shared_ptr<Job> job, std::string_view kernel, ffi::ThreadPool pool,
         ffi::Promise& promise) noexcept {
  auto work = [job, kernel, promise](Index worker) mutable {
    if (!job->work(worker)) return;
    if (job->failure()) {
      promise.SetError(as_error(kernel, job->failure()));
    } else {
      promise.SetAvailable();
    }
  };
  try {
    for (Index worker = 1; worker < job->workers(); ++worker) {
      pool.Schedule([work, worker]() mutable { work(worker); });
    }
  } catch (const std::bad_alloc&) {
    // The workers that did start take over the tasks.
  }
  work(0);
}

ffi::Future handle(ffi::ThreadPool pool, ffi::Dictionary dictionary, ffi::RemainingArgs args,
                   ffi::RemainingRets rets) {
  ffi::Promise promise;
  ffi::Future future(promise);
  const std::string_view kernel = text_attribute(dictionary, "kernel");
  try {
    require(text_attribute(dictionary, "digest") == kDigest,
            "this executable was compiled with another version of jaxact. Compile it again.");
    std::shared_ptr<const Plan> plan = plan_of(kernel, dictionary);
    Memory memory = checked_memory(*plan, args, rets, pool.num_threads());
    run(std::make_shared<Job>(std::move(plan), std::move(memory)), kernel, pool, promise);
  } catch (...) {
    promise.SetError(as_error(kernel, std::current_exception()));
  }
  return future;
}

}  // namespace
}  // namespace jaxact

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxact_handler, jaxact::handle,
    xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().Attrs().RemainingArgs().RemainingRets());

extern "C" {

// Python calls nothing else until this has matched, so only its signature may never change.
const char* jaxact_digest() { return jaxact::kDigest.data(); }

// The best instruction set that this CPU runs: 0 for the baseline, 1 for AVX2, 2 for AVX-512.
int jaxact_best_isa() {
#ifdef __x86_64__
  // Every CPU with these two has F16C as well, which older compilers cannot ask for.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return 1 + (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"));
#else
  return 0;
#endif
}

// The name of kernel `i`, or null past the last.
const char* jaxact_kernel_name(int i) {
  const jaxact::Kernel* kernel = jaxact::Kernel::first;
  for (; kernel && i > 0; --i) kernel = kernel->next;
  return kernel ? kernel->name : nullptr;
}

// A call that needs more scratch space than this must get it from XLA.
int64_t jaxact_handler_scratch_bytes() { return jaxact::kHandlerScratchBytes; }

// The bytes of scratch space that a call on `threads` threads needs. If the kernel refuses the
// attributes, returns -1 and writes why to `problem`.
int64_t jaxact_scratch_bytes(const char* kernel, const char* names, const int64_t* words,
                             int64_t count, int64_t threads, char* problem, int64_t problem_size) {
  try {
    const jaxact::Plan plan = jaxact::make_plan(kernel, {names, words, count});
    return jaxact::scratch_bytes(plan, std::min(threads, plan.most_workers));
  } catch (const std::exception& error) {
    std::snprintf(problem, problem_size, "%s", error.what());
    return -1;
  }
}

}  // extern "C"

#pragma GCC visibility pop
