/* The native engine's platform: gcc or clang, with SIMD vectors. */
#ifndef PLATFORM_CPU_H
#define PLATFORM_CPU_H

#include <sys/mman.h>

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

/* out[i] = sum_j c[j * stride + i] x^j, for i up to `count` rounded up to a multiple of 8. */
INLINE void polynomials(real *out, const double *c, int64_t stride, int64_t terms, int64_t count, double x) {
    typedef double doubles __attribute__((vector_size(32), aligned(8), may_alias));
    typedef real reals __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real)), may_alias));
    for (int64_t i = 0; i < count; i += 8) {
        const double *row = c + (terms - 1) * stride + i;
        doubles low = *(const doubles *)row, high = *(const doubles *)(row + 4);
        for (int64_t j = 1; j < terms; j++) {
            row -= stride;
            low = low * x + *(const doubles *)row, high = high * x + *(const doubles *)(row + 4);
        }
        *(reals *)(out + i) = __builtin_convertvector(low, reals);
        *(reals *)(out + i + 4) = __builtin_convertvector(high, reals);
    }
}

/* Huge pages, where a system gives them on request: a long tape otherwise has a page fault for each few steps. */
static inline void advise_large(void *memory, size_t bytes) {
    (void)memory, (void)bytes;
#ifdef MADV_HUGEPAGE
    const uintptr_t page = (uintptr_t)1 << 21, first = ((uintptr_t)memory + page - 1) / page * page;
    if (bytes >= 2 * page) madvise((void *)first, ((uintptr_t)memory + bytes - first) / page * page, MADV_HUGEPAGE);
#endif
}

#include "hosted.h"

#endif
