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

/* Compilers fold arithmetic on this, but not a vector that is filled in a lane at a time. */
INLINE mask lane_numbers(void) {
#if LANES == 2
    return (mask){0, 1};
#elif LANES == 4
    return (mask){0, 1, 2, 3};
#elif LANES == 8
    return (mask){0, 1, 2, 3, 4, 5, 6, 7};
#else
    return (mask){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#endif
}

/* One step of a transposition: a and b are cut into blocks of `width` lanes, and this takes a's and b's even
   blocks in turn, or their odd ones. */
INLINE vec pair_up(vec a, vec b, int width, int odd) {
#ifdef __clang__
    vec paired;
    UNROLLED for (int i = 0; i < LANES; i++) paired[i] = (i & width ? b : a)[(i & ~width) + odd * width];
    return paired;
#else
    const mask i = lane_numbers(), block = i & (word)width;
    return __builtin_shuffle(a, b, block * (word)(LANES / width) + (i - block) + (word)(odd * width));
#endif
}

/* For a value that several products use. A compiler would load it again for each, and loads are the limit. */
INLINE vec load_once(const real *from) {
    vec v = load(from);
#if defined(__x86_64__)
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* a b + c. When tuning for AMD, gcc splits the last of a loop's multiply-adds in two. */
INLINE vec multiply_add(vec a, vec b, vec c) {
#if VECTOR_BYTES == 32 && defined(__FMA__) && !defined(__clang__)
    return BY_WIDTH(__builtin_ia32_vfmaddpd256, __builtin_ia32_vfmaddps256)(a, b, c);
#else
    return a * b + c;
#endif
}

/* Both let a NaN through. */
#if VECTOR_BYTES >= 32 /* compilers do not find these single instructions by themselves */
#define AVX(name, x, limit) __asm__(name BY_WIDTH("pd", "ps") " %1, %2, %0" : "=v"(x) : "v"(x), "v"(splat(limit)))
INLINE vec v_at_most(vec x, real limit) {
    AVX("vmin", x, limit);
    return x;
}

INLINE vec v_at_least(vec x, real limit) {
    AVX("vmax", x, limit);
    return x;
}
#else
INLINE vec v_at_most(vec x, real limit) { return v_select((mask)(x > splat(limit)), splat(limit), x); }
INLINE vec v_at_least(vec x, real limit) { return v_select((mask)(x < splat(limit)), splat(limit), x); }
#endif

#endif
