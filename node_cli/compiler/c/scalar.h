/* Stands in for the vector headers where there is no SIMD: each "vector" is one number. */
#ifndef SCALAR_H
#define SCALAR_H

#include "kernel.h"

typedef real vec;
typedef int mask;

#define LANES 1

static inline real load(const real *from) { return *from; }
static inline void store(real *to, real x) { *to = x; }
static inline real splat(real x) { return x; }
static inline real sum_of_lanes(real x) { return x; }
static inline real v_select(mask m, real a, real b) { return m ? a : b; }
static inline real v_truth(mask m) { return (real)m; }

#define LANE(x) (x)
#define BY_LANE(expression) (expression)
#define v_abs(x) fabs(x)
#define v_exp(x) exp(x)
#define v_expm1(x) expm1(x)
#define v_log(x) log(x)
#define v_log1p(x) log1p(x)
#define v_tanh(x) tanh(x)
#define v_erf(x) erf(x)
#define v_sin(x) sin(x)
#define v_cos(x) cos(x)

#ifndef TEAM /* team.h shares these loops among a team's threads */
#define EACH_VECTOR(i, n) for (int i = 0; i < (n); i++)
#define EACH_POINT(i, first, end) for (int i = (first); i < (end); i++)
#endif

/* out[i] = sum_j c[j * stride + i] x^j */
static inline void polynomials(real *out, const double *c, long long stride, long long terms, long long count,
                               double x) {
    for (int i = 0; i < count; i++) {
        double value = 0;
        for (long long j = terms - 1; j >= 0; j--) value = value * x + c[j * stride + i];
        out[i] = (real)value;
    }
}

/* The work of a loop on one tile: see loops.h. */
static inline void product(real *out, int out_stride, const real *x, int stride, const real *matrix, int down,
                           int across, const real *bias, int rows, int inner, int n, int points) {
    (void)points;
    for (int j = 0; j < rows; j++, out += out_stride) {
        EACH_VECTOR(i, n) out[i] = bias ? bias[j] : 0;
        for (int k = 0; k < inner; k++) EACH_VECTOR(i, n) out[i] += matrix[j * down + k * across] * x[k * stride + i];
    }
}

static inline void add_dots(real *sums, const real *a, int a_stride, int rows, const real *b, int b_stride,
                            int columns, int n, int points) {
    (void)points, columns += !b;
    EACH_VECTOR(k, rows * columns)
        for (int i = 0; i < n; i++) sums[k] += a[k / columns * a_stride + i] * (b ? b[k % columns * b_stride + i] : 1);
}

/* In a team, a point is always the same thread's, so it may be written twice. */
static inline void take(real *to, const real *from, int origin, const int *tables, int at, int tile) {
    const int *group = tables + at + 1;
    for (int groups = tables[at]; groups--; group += 2 + 2 * group[1]) {
        const int *const pattern = tables + group[0], *const starts = pattern + 2 * tile;
        for (const int *row = group + 2; row < group + 2 + 2 * group[1]; row += 2)
            for (int k = starts[0]; k < starts[2]; k += k < starts[1] ? 3 : 2) {
                const int first = pattern[k], shift = row[1] - origin + pattern[k + 1] - first;
                EACH_POINT(i, first, first + (k < starts[1] ? pattern[k + 2] : 1))
                    to[row[0] + i] = from ? from[shift + i] : 0;
            }
    }
}

#ifndef TEAM
static inline void copy(real *to, const real *from, long long n) {
    memcpy(to, from, (size_t)n * sizeof(real));
}
static inline void clear_padded(real *x, long long n) { memset(x, 0, (size_t)n * sizeof(real)); }
#define copy_run copy
#define copy_state copy

static inline void add_run(real *to, const real *from, int n) {
    for (int i = 0; i < n; i++) to[i] += from[i];
}

static inline real total(const real *x, int n) {
    real sum = 0;
    for (int i = 0; i < n; i++) sum += x[i];
    return sum;
}

static inline void pack(real *to, const real *from, int rows, int columns, int down, int across) {
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++) to[i * columns + j] = from[i * down + j * across];
}

/* out = bias + x matrix */
static inline void matvec(real *out, const real *matrix, const real *x, const real *bias, int rows,
                          int columns) {
    for (int j = 0; j < columns; j++) out[j] = bias ? bias[j] : 0;
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++) out[j] += x[i] * matrix[i * columns + j];
}

static inline void outer(real *out, const real *left, int rows, const real *right, int columns) {
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++) out[i * columns + j] = left[i] * right[j];
}

static inline void enqueue(real *queue, int position, const real *left, int rows, const real *right,
                           int columns) {
    real *entry = queue + position * (rows + columns);
    copy(entry, left, rows), copy(entry + rows, right, columns);
}

static inline void add_outers(real *to, int down, int across, const real *queue, int count, int rows,
                              int columns) {
    for (const real *entry = queue; count--; entry += rows + columns)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < columns; j++) to[i * down + j * across] += entry[i] * entry[rows + j];
}
#endif

#endif
