// The speeds that bound a matrix product on this machine. products.py compiles and calls these.

#include <cstddef>

#ifdef __AVX512F__
typedef float Floats __attribute__((vector_size(64)));
#elif defined(__AVX__)
typedef float Floats __attribute__((vector_size(32)));
#else
typedef float Floats __attribute__((vector_size(16)));
#endif

// Reads `bytes` from an aligned address, and fetches `ahead` bytes early.
extern "C" float read_memory(const char* data, size_t bytes, size_t ahead) {
  Floats sums[4] = {};
  for (size_t line = 0; line + 256 <= bytes; line += 256) {
    for (int i = 0; i < 4; ++i) {
      if (ahead) __builtin_prefetch(data + line + 64 * i + ahead, 0, 2);
      sums[i] += *reinterpret_cast<const Floats*>(data + line + 64 * i);
    }
  }
  return (sums[0] + sums[1] + sums[2] + sums[3])[0];
}

// Does that many multiply-adds in registers.
extern "C" float multiply_add(size_t count, float factor) {
  constexpr int kSums = 12, kLanes = sizeof(Floats) / sizeof(float);
  Floats sums[kSums], total = {};
  for (int i = 0; i < kSums; ++i) sums[i] = Floats{} + factor * i;
  for (size_t step = count / (kSums * kLanes); step > 0; --step) {
    for (Floats& sum : sums) sum = sum * factor + factor;
  }
  for (const Floats& sum : sums) total += sum;
  return total[0];
}
