/* Solves with I - factor A, or with its transpose, for a dense or a sparse A. It knows nothing of ODEs. */
#ifndef CORE_LINEAR_SOLVER_H
#define CORE_LINEAR_SOLVER_H

#include "dense_lu.h"
#include "sparse_lu.h"

typedef struct {
    real *matrix;  /* A, which the caller fills */
    real *factors; /* the same array, if A need not outlive its factorisation */
    count_t *pivots;
} LinearSolver;

/* What the solvers of one shape share. */
typedef struct {
    real *weights; /* the caller's, for dense pivots: the reciprocal of each row's unit */
    real *work;    /* of sparse_work_size */
    int *lists;
} LinearScratch;

static inline count_t matrix_size(const Elimination *shape, count_t n) {
    return shape->sparse ? n + 2 * (count_t)shape->starts[n] : n * n;
}

/* Sparse factors may be inexact, since their pivots are fixed: check the residual, and refine. */
static void factorise(const Elimination *shape, count_t n, const LinearSolver *solver, real factor,
                      real least_pivot, const LinearScratch *scratch) {
    set_scaled(solver->factors, -factor, solver->matrix, matrix_size(shape, n));
    EACH(i, n) solver->factors[shape->sparse ? i : i * n + i] += 1;
    if (shape->sparse) sparse_factorise(shape, n, solver->factors, least_pivot, scratch->work, scratch->lists);
    else dense_factorise(n, solver->factors, solver->pivots, scratch->weights);
}

/* Replaces the right-hand side x by the solution. */
static inline void linear_solve(const Elimination *shape, count_t n, const LinearSolver *solver, bool transposed,
                                real *x, const LinearScratch *scratch) {
    if (shape->sparse) sparse_solve(shape, n, solver->factors, transposed, x, scratch->work);
    else if (transposed) dense_solve_transposed(n, solver->factors, solver->pivots, x);
    else dense_solve(n, solver->factors, solver->pivots, x);
}

/* The sizes of the terms in each row of (I - factor A)' x, which its rounding is in proportion to. */
static inline void transposed_term_sizes(const Elimination *shape, count_t n, const LinearSolver *solver,
                                         real factor, const real *x, real *sizes) {
    EACH(i, n) sizes[i] = fabs(x[i]);
    if (shape->sparse) add_sparse_sizes(shape, n, solver->matrix, factor, x, sizes);
    else EACH(i, n) EACH(j, n) sizes[j] += fabs(factor * solver->matrix[i * n + j] * x[i]);
}

#endif
