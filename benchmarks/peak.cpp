// Nothing but int16 multiply-adds, on registers. Built by peak.py for one instruction set.
#include <stdint.h>

#ifdef __AVX512BW__
using Ints = int32_t __attribute__((vector_size(64)));
#else
using Ints = int32_t __attribute__((vector_size(32)));
#endif

// Returns the operations done, counting a product and a sum as two.
extern "C" int64_t spin(int threads, int rounds) {
  constexpr int kSums = 12;
#pragma omp parallel num_threads(threads)
  {
    Ints sums[kSums] = {}, a = Ints{} + 0x1234567, b = Ints{} + 0x7654321;
    for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (int i = 0; i < kSums; ++i) {
#ifdef __AVX512VNNI__
        asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums[i]) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
        asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums[i]) : "x"(a), "x"(b));
#else
        Ints product;
        asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                     : "+v"(sums[i]), "=&v"(product)
                     : "v"(a), "v"(b));
#endif
      }
    }
  }
  return int64_t{threads} * rounds * kSums * sizeof(Ints);
}
