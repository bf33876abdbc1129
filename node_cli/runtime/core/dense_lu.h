/* LU with scaled partial pivoting, of a matrix that is stored by rows. */
#ifndef CORE_DENSE_LU_H
#define CORE_DENSE_LU_H

#include "arrays.h"

static inline void swap(real *a, real *b) {
    const real first = *a;
    *a = *b, *b = first;
}

/* In place. Rows are compared for a pivot after multiplying by their weights, which it overwrites.
   A singular matrix leaves infinities, which every solve then passes on. */
static void dense_factorise(count_t n, real *a, count_t *pivots, real *weights) {
    EACH(k, n) {
        count_t pivot = k;
        for (count_t i = k + 1; i < n; i++)
            if (fabs(a[i * n + k]) * weights[i] > fabs(a[pivot * n + k]) * weights[pivot]) pivot = i;
        pivots[k] = pivot, weights[pivot] = weights[k];
        if (pivot != k) EACH(j, n) swap(a + k * n + j, a + pivot * n + j);
        for (count_t i = k + 1; i < n; i++) {
            a[i * n + k] /= a[k * n + k];
            add_scaled(a + i * n + k + 1, -a[i * n + k], a + k * n + k + 1, n - k - 1);
        }
    }
}

static void dense_solve(count_t n, const real *a, const count_t *pivots, real *x) {
    EACH(i, n) swap(x + i, x + pivots[i]);
    EACH(i, n) x[i] -= dot(a + i * n, x, i);
    for (count_t i = n - 1; i >= 0; i--)
        x[i] = (x[i] - dot(a + i * n + i + 1, x + i + 1, n - i - 1)) / a[i * n + i];
}

static inline void dense_solve_transposed(count_t n, const real *a, const count_t *pivots, real *x) {
    EACH(i, n) {
        x[i] /= a[i * n + i];
        add_scaled(x + i + 1, -x[i], a + i * n + i + 1, n - i - 1);
    }
    for (count_t i = n - 1; i > 0; i--) add_scaled(x, -x[i], a + i * n, i);
    for (count_t i = n - 1; i >= 0; i--) swap(x + i, x + pivots[i]);
}

#endif
