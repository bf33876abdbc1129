/* Arithmetic on arrays. */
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

/* `to` may be x. */
static inline void set_scaled(real *to, real factor, const real *x, count_t n) {
    count_t i = 0;
    for (; i + LANES <= n; i += LANES) store(to + i, factor * load(x + i));
    for (; i < n; i++) to[i] = factor * x[i];
}

static inline real dot(const real *a, const real *b, count_t n) {
    vec lanes = splat(0);
    real sum = 0;
    count_t i = 0;
    for (; i + LANES <= n; i += LANES) lanes += load(a + i) * load(b + i);
    if (i) sum = sum_of_lanes(lanes);
    for (; i < n; i++) sum += a[i] * b[i];
    return sum;
}

/* The sum of the squares of factor a / b. */
static inline real squared_ratios(real factor, const real *a, const real *b, count_t n) {
    vec lanes = splat(0);
    real sum = 0;
    count_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        const vec ratio = load(a + i) * (factor / load(b + i));
        lanes += ratio * ratio;
    }
    if (i) sum = sum_of_lanes(lanes);
    for (; i < n; i++) {
        const real ratio = a[i] * (factor / b[i]);
        sum += ratio * ratio;
    }
    return sum;
}

/* The largest |a b|. It passes over NaN. */
static inline real largest_product(const real *a, const real *b, count_t n) {
    vec lanes = splat(0);
    real each[LANES], most = 0;
    count_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        const vec product = v_abs(load(a + i) * load(b + i));
        lanes = v_select((mask)(product > lanes), product, lanes);
    }
    store(each, lanes);
    EACH(lane, LANES) most = (real)larger(most, each[lane]);
    for (; i < n; i++) most = (real)larger(most, fabs(a[i] * b[i]));
    return most;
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
