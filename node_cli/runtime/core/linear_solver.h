/* The linear solver of implicit stages: dense LU with scaled partial pivoting. It knows nothing of ODEs. */
#ifndef CORE_LINEAR_SOLVER_H
#define CORE_LINEAR_SOLVER_H

#include "arrays.h"

typedef struct {
    count_t n;
    real *matrix; /* by rows; factorise overwrites it with L and U */
    count_t *pivots;
} LinearSolver;

/* Rows are compared for a pivot after multiplying by their weights, which it overwrites.
   A singular matrix leaves infinities, which every solve then passes on. */
static void factorise(const LinearSolver *solver, real *weights) {
    const count_t n = solver->n;
    real *a = solver->matrix;
    EACH(k, n) {
        count_t pivot = k;
        for (count_t i = k + 1; i < n; i++)
            if (fabs(a[i * n + k]) * weights[i] > fabs(a[pivot * n + k]) * weights[pivot]) pivot = i;
        solver->pivots[k] = pivot, weights[pivot] = weights[k];
        EACH(j, n) {
            const real swapped = a[k * n + j];
            a[k * n + j] = a[pivot * n + j], a[pivot * n + j] = swapped;
        }
        for (count_t i = k + 1; i < n; i++) {
            a[i * n + k] /= a[k * n + k];
            add_scaled(a + i * n + k + 1, -a[i * n + k], a + k * n + k + 1, n - k - 1);
        }
    }
}

/* Replaces the right-hand side x by the solution. */
static void linear_solve(const LinearSolver *solver, real *x) {
    const count_t n = solver->n, *pivots = solver->pivots;
    const real *a = solver->matrix;
    EACH(i, n) {
        const real swapped = x[i];
        x[i] = x[pivots[i]], x[pivots[i]] = swapped;
    }
    EACH(i, n) x[i] -= dot(a + i * n, x, i);
    for (count_t i = n - 1; i >= 0; i--)
        x[i] = (x[i] - dot(a + i * n + i + 1, x + i + 1, n - i - 1)) / a[i * n + i];
}

#endif
