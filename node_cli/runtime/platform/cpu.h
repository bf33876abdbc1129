/* The native engine's platform: gcc or clang, with SIMD vectors. */
#ifndef PLATFORM_CPU_H
#define PLATFORM_CPU_H

#include "vector.h"

INLINE real sum_of_lanes(vec x) {
    real sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}

INLINE void copy(real *to, const real *from, int64_t n) { memcpy(to, from, (size_t)n * sizeof(real)); }

/* For an array padded to whole vectors. The asm keeps the compiler from making this a call of memset. */
INLINE void clear_padded(real *x, int64_t n) {
    for (int64_t i = 0; i < n; i += PAD)
        __asm__ volatile("" ::"r"(memset(x + i, 0, PAD * sizeof(real))) : "memory");
}

/* The remainder goes one by one, since a vector load of numbers just stored singly stalls store forwarding.
   `volatile` keeps that loop from becoming a call of memcpy. */
INLINE void copy_state(real *restrict to, const real *restrict from, int64_t n) {
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) store(to + i, load(from + i));
    for (; i < n; i++) ((volatile real *)to)[i] = from[i];
}

#include "hosted.h"

#endif
