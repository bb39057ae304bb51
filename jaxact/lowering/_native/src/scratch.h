// Where the scratch space of a call is.
#pragma once

#include <memory>

#include "plan.h"

namespace jaxact {

// The memory of one call.
struct Memory {
  std::vector<void*> operands, results;
  char* scratch;  // What is shared, then each worker's unless its thread has that.
  Index workers;  // How many the scratch space has room for.
  std::unique_ptr<char[]> owned_scratch;
};

// Each thread keeps this much for its tasks from call to call, so that it stays in that core's
// cache. Space that another core wrote last would first have to be taken from there.
inline constexpr Index kThreadScratchBytes = Index{1} << 20;

inline bool uses_thread_scratch(const Plan& plan) {
  return plan.worker_bytes <= kThreadScratchBytes;
}

// What `Memory::scratch` must hold, with room to align it.
inline Index scratch_bytes(const Plan& plan, Index workers) {
  const Index each = uses_thread_scratch(plan) ? 0 : plan.worker_bytes;
  const Index bytes = plan.shared_bytes + product({workers, each});
  return bytes == 0 ? 0 : bytes + kCacheLineBytes;
}

// For the calling thread. Its first call may allocate.
inline char* worker_scratch(const Plan& plan, const Memory& memory, Index worker) {
  if (!uses_thread_scratch(plan)) {
    return memory.scratch + plan.shared_bytes + worker * plan.worker_bytes;
  }
  struct alignas(kCacheLineBytes) Space {
    char bytes[kThreadScratchBytes];
  };
  thread_local const std::unique_ptr<Space> space(new Space);
  // At the end, where AddressSanitizer sees a task that goes beyond it.
  return std::end(space->bytes) - plan.worker_bytes;
}

}  // namespace jaxact
