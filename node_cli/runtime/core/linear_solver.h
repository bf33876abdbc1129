/* Solves with I - factor A, or with its transpose, for an A that is dense, or sparse but for a term of low rank.
   It knows nothing of ODEs. */
#ifndef CORE_LINEAR_SOLVER_H
#define CORE_LINEAR_SOLVER_H

#include "low_rank.h"
#include "sparse_lu.h"

typedef struct {
    real *matrix;  /* A, which the caller fills */
    real *factors; /* the same array, if A need not outlive its factorisation */
    count_t *pivots; /* of the dense matrix, or of the low-rank term's */
    LowRank term;    /* the caller fills u and v */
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

static void factorise_low_rank(const Elimination *shape, count_t n, const LinearSolver *solver, real factor,
                               real *work) {
    set_scaled(solver->term.z, factor, solver->term.u, shape->rank * n);
    EACH(i, shape->rank) sparse_solve(shape, n, solver->factors, false, solver->term.z + i * n, work);
    factorise_capacitance(&solver->term, n, shape->rank, solver->pivots);
}

/* Sparse factors may be inexact, since their pivots are fixed: check the residual, and refine. */
static void factorise(const Elimination *shape, count_t n, const LinearSolver *solver, real factor,
                      real least_pivot, const LinearScratch *scratch) {
    set_scaled(solver->factors, -factor, solver->matrix, matrix_size(shape, n));
    EACH(i, n) solver->factors[shape->sparse ? i : i * n + i] += 1;
    if (shape->sparse) sparse_factorise(shape, n, solver->factors, least_pivot, scratch->work, scratch->lists);
    else dense_factorise(n, solver->factors, solver->pivots, scratch->weights);
    if (shape->sparse && shape->rank) factorise_low_rank(shape, n, solver, factor, scratch->work);
}

static void solve_sparse_and_low_rank(const Elimination *shape, count_t n, const LinearSolver *solver,
                                      bool transposed, real *x, real *work) {
    if (shape->rank && transposed) correct_for_low_rank(&solver->term, n, shape->rank, solver->pivots, true, x);
    sparse_solve(shape, n, solver->factors, transposed, x, work);
    if (shape->rank && !transposed) correct_for_low_rank(&solver->term, n, shape->rank, solver->pivots, false, x);
}

/* Replaces the right-hand side x by the solution. */
static inline void linear_solve(const Elimination *shape, count_t n, const LinearSolver *solver, bool transposed,
                                real *x, const LinearScratch *scratch) {
    if (shape->sparse) solve_sparse_and_low_rank(shape, n, solver, transposed, x, scratch->work);
    else if (transposed) dense_solve_transposed(n, solver->factors, solver->pivots, x);
    else dense_solve(n, solver->factors, solver->pivots, x);
}

/* The sizes of the terms in each row of (I - factor A) x, or of the transpose's, which its rounding follows. */
static inline void term_sizes(const Elimination *shape, count_t n, const LinearSolver *solver, real factor,
                              bool transposed, const real *x, real *sizes) {
    const count_t down = transposed ? 1 : n, across = transposed ? n : 1;
    EACH(i, n) sizes[i] = fabs(x[i]);
    if (shape->sparse) add_sparse_sizes(shape, n, solver->matrix, factor, transposed, x, sizes);
    else EACH(i, n) EACH(j, n) sizes[i] += fabs(factor * solver->matrix[i * down + j * across] * x[j]);
    add_low_rank_sizes(&solver->term, n, shape->rank, factor, transposed, x, sizes);
}

#endif
