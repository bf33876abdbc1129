/* Sparse LDU with pivots that were chosen beforehand, on the diagonal. L and U have ones on theirs.

   The structure is symmetric, so one list of indices serves a column of L and the same row of U, and the
   transpose is solved by exchanging the two. A matrix is stored as its diagonal, then what lies below that by
   columns, then what lies above by rows. runtime/elimination.py works out the structure. */
#ifndef CORE_SPARSE_LU_H
#define CORE_SPARSE_LU_H

#include "arrays.h"

typedef struct {
    real *diagonal, *lower, *upper;
} Parts;

static inline Parts parts_of(const Elimination *s, count_t n, real *values) {
    const Parts parts = {values, values + n, values + n + s->starts[n]};
    return parts;
}

/* For each unknown, a list of the finished pivots that will update it next, and how far each of those has got. */
typedef struct {
    int *first, *next, *cursor;
} Waiting;

static inline void wait_at(const Elimination *s, const Waiting *waiting, int pivot, int position) {
    if (position == s->starts[pivot + 1]) return;
    int *first = waiting->first + s->later[position];
    waiting->cursor[pivot] = position, waiting->next[pivot] = *first, *first = pivot;
}

/* Crout's order, in place, as in George and Liu's GSFCT. The diagonal is left as the pivots' reciprocals.
   A pivot below `least` is raised to it, as in SuperLU_DIST, which iterative refinement then makes up for.
   `sums` has room for 2n numbers and `lists` for 3n. */
static void sparse_factorise(const Elimination *s, count_t n, real *values, real least, real *sums, int *lists) {
    const Parts a = parts_of(s, n, values);
    const Waiting waiting = {lists, lists + n, lists + 2 * n};
    const int *starts = s->starts, *later = s->later;
    EACH(i, n) waiting.first[i] = NONE;
    for (int k = 0; k < n; k++) {
        real pivot = a.diagonal[k];
        for (int p = starts[k]; p < starts[k + 1]; p++)
            sums[2 * later[p]] = a.lower[p], sums[2 * later[p] + 1] = a.upper[p];
        for (int j = waiting.first[s->order[k]], next; j != NONE; j = next) {
            const int at = waiting.cursor[j], end = starts[j + 1];
            const real left = a.lower[at] * a.diagonal[j], above = a.upper[at] * a.diagonal[j];
            pivot -= left * a.upper[at];
            for (int p = at + 1; p < end; p++) {
                real *pair = sums + 2 * later[p];
                const real below = pair[0] - a.lower[p] * above, right = pair[1] - a.upper[p] * left;
                pair[0] = below, pair[1] = right;
            }
            next = waiting.next[j], wait_at(s, &waiting, j, at + 1);
        }
        a.diagonal[k] = fabs(pivot) < least ? least : pivot;
        const real reciprocal = 1 / a.diagonal[k];
        for (int p = starts[k]; p < starts[k + 1]; p++)
            a.lower[p] = sums[2 * later[p]] * reciprocal, a.upper[p] = sums[2 * later[p] + 1] * reciprocal;
        wait_at(s, &waiting, k, starts[k]);
    }
    EACH(k, n) a.diagonal[k] = 1 / a.diagonal[k];
}

/* The sum of values[p] x[indices[p]]. Long ones are taken in four parts, which do not wait for each other. */
static inline real gathered_dot(const real *values, const int *indices, int p, int end, const real *x) {
    real a = 0, b = 0, c = 0, d = 0;
    for (; p + 4 <= end; end -= 4) {
        a += values[end - 1] * x[indices[end - 1]], b += values[end - 2] * x[indices[end - 2]];
        c += values[end - 3] * x[indices[end - 3]], d += values[end - 4] * x[indices[end - 4]];
    }
    real sum = (a + b) + (c + d);
    while (end-- > p) sum += values[end] * x[indices[end]];
    return sum;
}

static void sparse_solve(const Elimination *s, count_t n, real *values, bool transposed, real *restrict x) {
    const Parts a = parts_of(s, n, values);
    const real *lower = transposed ? a.upper : a.lower, *upper = transposed ? a.lower : a.upper;
    const int *order = s->order, *starts = s->starts, *later = s->later;
    EACH(k, n) {
        const real known = x[order[k]];
        for (int p = starts[k], end = starts[k + 1]; p < end; p++) x[later[p]] -= lower[p] * known;
    }
    for (count_t k = n - 1; k >= 0; k--)
        x[order[k]] = x[order[k]] * a.diagonal[k] - gathered_dot(upper, later, starts[k], starts[k + 1], x);
}

/* sizes += |factor A'| |x| */
static inline void add_sparse_sizes(const Elimination *s, count_t n, real *values, real factor, const real *x,
                                    real *sizes) {
    const Parts a = parts_of(s, n, values);
    EACH(k, n) {
        const int i = s->order[k];
        sizes[i] += fabs(factor * a.diagonal[k] * x[i]);
        for (int p = s->starts[k]; p < s->starts[k + 1]; p++) {
            sizes[i] += fabs(factor * a.lower[p] * x[s->later[p]]);
            sizes[s->later[p]] += fabs(factor * a.upper[p] * x[i]);
        }
    }
}

#endif
