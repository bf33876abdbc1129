/* A term U V' of low rank beside a sparse matrix, by the Sherman-Morrison-Woodbury formula. With M for the rest,
   Z = factor M^-1 U and C = I - V' Z, the inverse of M - factor U V' is (I + Z C^-1 V') M^-1. */
#ifndef CORE_LOW_RANK_H
#define CORE_LOW_RANK_H

#include "dense_lu.h"

/* The first three have `rank` vectors each, end to end. */
typedef struct {
    real *u, *v, *z;
    real *capacitance; /* the factors of C */
} LowRank;

static void factorise_capacitance(const LowRank *term, count_t n, count_t rank, count_t *pivots) {
    real weights[MOST_RANK];
    EACH(i, rank) {
        EACH(j, rank) term->capacitance[i * rank + j] = (real)(i == j) - dot(term->v + i * n, term->z + j * n, n);
        weights[i] = 1;
    }
    dense_factorise(rank, term->capacitance, pivots, weights);
}

/* Multiplies x by I + Z C^-1 V', or by its transpose. */
static void correct_for_low_rank(const LowRank *term, count_t n, count_t rank, const count_t *pivots,
                                 bool transposed, real *x) {
    const real *read = transposed ? term->z : term->v, *added = transposed ? term->v : term->z;
    real weights[MOST_RANK];
    EACH(i, rank) weights[i] = dot(read + i * n, x, n);
    if (transposed) dense_solve_transposed(rank, term->capacitance, pivots, weights);
    else dense_solve(rank, term->capacitance, pivots, weights);
    EACH(i, rank) add_scaled(x, weights[i], added + i * n, n);
}

/* sizes += |factor U| |V'| |x|, or with the two exchanged */
static inline void add_low_rank_sizes(const LowRank *term, count_t n, count_t rank, real factor, bool transposed,
                                      const real *x, real *sizes) {
    const real *read = transposed ? term->u : term->v, *added = transposed ? term->v : term->u;
    EACH(i, rank) {
        real sum = 0;
        EACH(j, n) sum += fabs(read[i * n + j] * x[j]);
        EACH(j, n) sizes[j] += fabs(factor * sum * added[i * n + j]);
    }
}

/* Gram-Schmidt, twice: makes vector k a unit one at right angles to those before, or zero if it adds nothing. */
static void orthonormalise(real *vectors, count_t n, count_t k) {
    real *x = vectors + k * n;
    EACH(pass, 2) {
        EACH(i, k) add_scaled(x, -dot(vectors + i * n, x, n), vectors + i * n, n);
        const real length = sqrt(dot(x, x, n));
        set_scaled(x, length > (pass ? 0.5 : 0) ? 1 / length : 0, x, n);
    }
}

#endif
