/* Sparse LDU with pivots that were chosen beforehand, on the diagonal. L and U have ones on theirs.

   The structure is symmetric, so one list of indices serves a column of L and the same row of U, and the
   transpose is solved by exchanging the two. A matrix is stored as its diagonal, then what lies below that by
   columns, then what lies above by rows. runtime/elimination.py works out the structure.

   A supernode is a run of pivots whose columns end in the same indices, so that those parts form a dense block. */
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

/* The last `height` entries of `width` columns, each of which ends where `ends` says. */
typedef struct {
    const int *ends;
    int width, height;
} Block;

/* out = block weights, in whole vectors: what lies beyond `height` means nothing. */
static inline void block_product(const real *values, Block b, const real *weights, real *restrict out) {
    int i = 0;
    for (; i + 3 * LANES < b.height; i += 4 * LANES) {
        vec p = splat(0), q = p, r = p, s = p;
        EACH(c, b.width) {
            const real *column = values + (b.ends[c] - b.height + i), weight = weights[c];
            p += weight * load(column), q += weight * load(column + LANES);
            r += weight * load(column + 2 * LANES), s += weight * load(column + 3 * LANES);
        }
        store(out + i, p), store(out + i + LANES, q), store(out + i + 2 * LANES, r), store(out + i + 3 * LANES, s);
    }
    for (; i < b.height; i += LANES) {
        vec sum = splat(0);
        EACH(c, b.width) sum += weights[c] * load(values + (b.ends[c] - b.height + i));
        store(out + i, sum);
    }
}

/* For each unknown, a list of the finished supernodes that will update it next, and their rows from there on. */
typedef struct {
    int *first, *next, *rows_left;
} Waiting;

static inline void wait_at(const Elimination *s, const Waiting *waiting, int node, int rows_left) {
    if (!rows_left) return;
    int *first = waiting->first + s->later[s->starts[s->firsts[node + 1]] - rows_left];
    waiting->rows_left[node] = rows_left, waiting->next[node] = *first, *first = node;
}

/* Takes the share of `width` finished pivots from the column and the row of the unknown that lies `height` from
   their ends. Those are in `sums`, in pairs. Returns their share of its pivot. */
static inline real update(const Elimination *s, const Parts *a, int first, int width, int height, real *sums,
                          real *work) {
    const int end = s->starts[first + width], *rows = s->later + end - height;
    real left[MOST_SUPERNODE_WIDTH], above[MOST_SUPERNODE_WIDTH], share = 0;
    const real *lower = a->lower + end - height, *upper = a->upper + end - height;
    real of_lower = 1, of_upper = 1;
    EACH(c, width) {
        const int at = s->starts[first + c + 1] - height - 1;
        left[c] = a->lower[at] * a->diagonal[first + c], above[c] = a->upper[at] * a->diagonal[first + c];
        share += left[c] * a->upper[at];
        if (width == 1) of_lower = above[c], of_upper = left[c];
    }
    if (width > 1) {
        const Block block = {s->starts + first + 1, width, height};
        block_product(a->lower, block, above, work), block_product(a->upper, block, left, work + PADDED(height));
        lower = work, upper = work + PADDED(height);
    }
    EACH(i, height) {
        real *pair = sums + 2 * rows[i];
        const real below = pair[0] - lower[i] * of_lower, right = pair[1] - upper[i] * of_upper;
        pair[0] = below, pair[1] = right;
    }
    return share;
}

/* Of pivot k, whose supernode begins at `first`. */
static inline void eliminate(const Elimination *s, const Parts *a, const Waiting *waiting, int first, int k,
                             real least, real *sums, real *work) {
    const int begin = s->starts[k], end = s->starts[k + 1], *later = s->later;
    real pivot = a->diagonal[k];
    for (int p = begin; p < end; p++) sums[2 * later[p]] = a->lower[p], sums[2 * later[p] + 1] = a->upper[p];
    for (int node = waiting->first[s->order[k]], next; node != NONE; node = next) {
        const int height = waiting->rows_left[node] - 1, width = s->firsts[node + 1] - s->firsts[node];
        if (width == 1) pivot -= update(s, a, s->firsts[node], 1, height, sums, work);
        else pivot -= update(s, a, s->firsts[node], width, height, sums, work);
        next = waiting->next[node], wait_at(s, waiting, node, height);
    }
    if (k > first) pivot -= update(s, a, first, k - first, end - begin, sums, work);
    a->diagonal[k] = fabs(pivot) < least ? least : pivot;
    const real reciprocal = 1 / a->diagonal[k];
    for (int p = begin; p < end; p++)
        a->lower[p] = sums[2 * later[p]] * reciprocal, a->upper[p] = sums[2 * later[p] + 1] * reciprocal;
}

static inline count_t sparse_work_size(count_t n) { return 4 * PADDED(n); }

/* Crout's order, in place, as in George and Liu's GSFCT. The diagonal is left as the pivots' reciprocals.
   A pivot below `least` is raised to it, as in SuperLU_DIST, which iterative refinement then makes up for.
   `lists` has room for 3n numbers. */
static void sparse_factorise(const Elimination *s, count_t n, real *values, real least, real *work, int *lists) {
    const Parts a = parts_of(s, n, values);
    const Waiting waiting = {lists, lists + n, lists + 2 * n};
    EACH(i, n) waiting.first[i] = NONE;
    for (int node = 0; node < s->supernodes; node++) {
        const int first = s->firsts[node], end = s->firsts[node + 1];
        for (int k = first; k < end; k++) eliminate(s, &a, &waiting, first, k, least, work, work + 2 * PADDED(n));
        wait_at(s, &waiting, node, s->starts[end] - s->starts[end - 1]);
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

static inline Block block_below(const Elimination *s, int first, int end) {
    const Block block = {s->starts + first + 1, end - first, s->starts[end] - s->starts[end - 1]};
    return block;
}

/* Forward substitution through one supernode. */
static void substitute_down(const Elimination *s, const real *lower, int first, int end, real *restrict x,
                            real *restrict work) {
    const Block block = block_below(s, first, end);
    const int *rows = s->later + s->starts[end - 1];
    real known[MOST_SUPERNODE_WIDTH];
    EACH(c, block.width) {
        real sum = x[s->order[first + c]];
        EACH(d, c) sum -= lower[s->starts[first + d] + c - d - 1] * known[d];
        x[s->order[first + c]] = known[c] = sum;
    }
    block_product(lower, block, known, work);
    EACH(i, block.height) x[rows[i]] -= work[i];
}

static void substitute_up(const Elimination *s, const real *upper, const real *diagonal, int first, int end,
                          real *restrict x, real *restrict work) {
    const Block block = block_below(s, first, end);
    const int *rows = s->later + s->starts[end - 1];
    real known[MOST_SUPERNODE_WIDTH];
    store(work + block.height, splat(0));
    EACH(i, block.height) work[i] = x[rows[i]];
    EACH(c, block.width) {
        const real *row = upper + block.ends[c] - block.height;
        vec sum = splat(0);
        for (int i = 0; i < block.height; i += LANES) sum += load(row + i) * load(work + i);
        known[c] = x[s->order[first + c]] * diagonal[first + c] - sum_of_lanes(sum);
    }
    for (int c = block.width - 1; c >= 0; c--) {
        real sum = known[c];
        for (int d = block.width - 1; d > c; d--) sum -= upper[s->starts[first + c] + d - c - 1] * known[d];
        x[s->order[first + c]] = known[c] = sum;
    }
}

static void sparse_solve(const Elimination *s, count_t n, real *values, bool transposed, real *restrict x,
                         real *restrict work) {
    const Parts a = parts_of(s, n, values);
    const real *lower = transposed ? a.upper : a.lower, *upper = transposed ? a.lower : a.upper;
    const int *order = s->order, *starts = s->starts, *later = s->later, *firsts = s->firsts;
    EACH(node, s->supernodes) {
        const int k = firsts[node];
        const real known = x[order[k]];
        if (firsts[node + 1] > k + 1) substitute_down(s, lower, k, firsts[node + 1], x, work);
        else for (int p = starts[k], end = starts[k + 1]; p < end; p++) x[later[p]] -= lower[p] * known;
    }
    for (count_t node = s->supernodes - 1; node >= 0; node--) {
        const int k = firsts[node];
        if (firsts[node + 1] > k + 1) substitute_up(s, upper, a.diagonal, k, firsts[node + 1], x, work);
        else x[order[k]] = x[order[k]] * a.diagonal[k] - gathered_dot(upper, later, starts[k], starts[k + 1], x);
    }
}

/* out -= A x, or A' x */
static inline void subtract_sparse_product(const Elimination *s, count_t n, real *values, bool transposed,
                                           const real *x, real *out) {
    const Parts a = parts_of(s, n, values);
    const real *lower = transposed ? a.upper : a.lower, *upper = transposed ? a.lower : a.upper;
    EACH(k, n) {
        const int i = s->order[k];
        out[i] -= a.diagonal[k] * x[i] + gathered_dot(upper, s->later, s->starts[k], s->starts[k + 1], x);
        for (int p = s->starts[k]; p < s->starts[k + 1]; p++) out[s->later[p]] -= lower[p] * x[i];
    }
}

/* sizes += |factor A| |x|, or with A' */
static inline void add_sparse_sizes(const Elimination *s, count_t n, real *values, real factor, bool transposed,
                                    const real *x, real *sizes) {
    const Parts a = parts_of(s, n, values);
    const real *lower = transposed ? a.upper : a.lower, *upper = transposed ? a.lower : a.upper;
    EACH(k, n) {
        const int i = s->order[k];
        sizes[i] += fabs(factor * a.diagonal[k] * x[i]);
        for (int p = s->starts[k]; p < s->starts[k + 1]; p++) {
            sizes[i] += fabs(factor * upper[p] * x[s->later[p]]);
            sizes[s->later[p]] += fabs(factor * lower[p] * x[i]);
        }
    }
}

#endif
