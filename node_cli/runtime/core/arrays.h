/* Arithmetic on short arrays. */
#ifndef CORE_ARRAYS_H
#define CORE_ARRAYS_H

#include "problem.h"

/* Unlike fmin and fmax, these pass on a NaN in `a`, and compile to one instruction. */
static inline double smaller(double a, double b) { return b < a ? b : a; }
static inline double larger(double a, double b) { return b > a ? b : a; }

static inline void add_scaled(real *restrict to, real factor, const real *restrict x, count_t n) {
    count_t i = 0;
    for (; i + LANES <= n; i += LANES) store(to + i, load(to + i) + factor * load(x + i));
    for (; i < n; i++) to[i] += factor * x[i];
}

static inline real dot(const real *a, const real *b, count_t n) {
    real sum = 0;
    EACH(i, n) sum += a[i] * b[i];
    return sum;
}

static inline bool all_zero(const real *x, count_t n) {
    EACH(i, n) if (x[i] != 0) return false;
    return true;
}

/* Zero times x is zero exactly when x is finite, and needs no branch. */
static inline bool all_finite(const real *x, count_t n) {
    vec lanes = splat(0);
    real sum = 0;
    count_t i = 0;
    for (; i + LANES <= n; i += LANES) lanes += 0 * load(x + i);
    if (i) sum = sum_of_lanes(lanes);
    for (; i < n; i++) sum += 0 * x[i];
    return sum == 0;
}

#endif
