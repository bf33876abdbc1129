/* One SIMD register of reals, in the vector extensions that gcc and clang share. */
#ifndef VECTOR_H
#define VECTOR_H

#include "kernel.h"

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define LANES (VECTOR_BYTES * 8 / REAL_BITS)

#if REAL_BITS == 64
typedef uint64_t word;
#define BY_WIDTH(wide, narrow) wide
#else
typedef uint32_t word;
#define BY_WIDTH(wide, narrow) narrow
#endif
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef word mask __attribute__((vector_size(VECTOR_BYTES)));

#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#define EACH_VECTOR(i, n) for (int i = 0; i < (n); i += LANES)
#define SIGN_BIT ((word)1 << (REAL_BITS - 1))

INLINE vec load(const real *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(real *to, vec v) { memcpy(to, &v, sizeof v); }
INLINE vec splat(real x) { return x - (vec){0}; }
INLINE vec v_select(mask m, vec a, vec b) { return (vec)((m & (mask)a) | (~m & (mask)b)); }
INLINE vec v_truth(mask m) { return (vec)(m & (mask)splat(1)); }
INLINE vec v_abs(vec x) { return (vec)((mask)x & ~SIGN_BIT); }
INLINE vec v_with_sign(vec magnitude, vec x) { return (vec)((mask)magnitude | ((mask)x & SIGN_BIT)); }

/* For an operation that has no vector form: in `expression`, LANE(x) is each lane of x in turn. */
#define LANE(x) (x)[lane]
#define BY_LANE(expression)                                                   \
    __extension__({                                                           \
        vec result = {0};                                                     \
        for (int lane = 0; lane < LANES; lane++) result[lane] = (expression); \
        result;                                                               \
    })

/* Interleaves the lower halves of two vectors, or their upper halves. */
INLINE vec zip(vec a, vec b, int upper) {
#ifdef __clang__
    vec zipped;
    UNROLLED for (int i = 0; i < LANES; i++) zipped[i] = (i % 2 ? b : a)[i / 2 + upper * LANES / 2];
    return zipped;
#else
    mask from = {0};
    UNROLLED for (int i = 0; i < LANES; i++) from[i] = (word)(i / 2 + upper * LANES / 2 + i % 2 * LANES);
    return __builtin_shuffle(a, b, from);
#endif
}

/* Both let a NaN through. */
#if VECTOR_BYTES == 32 /* compilers do not find these single instructions by themselves */
#define AVX(name) BY_WIDTH(__builtin_ia32_##name##pd256, __builtin_ia32_##name##ps256)
INLINE vec v_at_most(vec x, real limit) { return AVX(min)(splat(limit), x); }
INLINE vec v_at_least(vec x, real limit) { return AVX(max)(splat(limit), x); }
#else
INLINE vec v_at_most(vec x, real limit) { return v_select((mask)(x > splat(limit)), splat(limit), x); }
INLINE vec v_at_least(vec x, real limit) { return v_select((mask)(x < splat(limit)), splat(limit), x); }
#endif

#endif
