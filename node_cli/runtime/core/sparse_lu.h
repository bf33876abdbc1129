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

/* The same for four sets of weights, MOST_SUPERNODE_WIDTH apart, with one reading of the block. */
static inline void four_block_products(const real *values, Block b, const real *weights, real *restrict out,
                                       count_t stride) {
    for (int i = 0; i < b.height; i += LANES) {
        vec p = splat(0), q = p, r = p, s = p;
        EACH(c, b.width) {
            const vec x = load(values + (b.ends[c] - b.height + i));
            p += weights[c] * x, q += weights[c + MOST_SUPERNODE_WIDTH] * x;
            r += weights[c + 2 * MOST_SUPERNODE_WIDTH] * x, s += weights[c + 3 * MOST_SUPERNODE_WIDTH] * x;
        }
        store(out + i, p), store(out + stride + i, q), store(out + 2 * stride + i, r), store(out + 3 * stride + i, s);
    }
}

/* For each unknown: a list of the finished supernodes that will update it next, and how far it lies from the end of
   the columns that are being made, the last being 1. For each supernode: its rows from that unknown on. */
typedef struct {
    int *first, *place, *next, *rows_left;
} Lists;

static inline void wait_at(const Elimination *s, const Lists *lists, int node, int rows_left) {
    if (!rows_left) return;
    int *first = lists->first + s->later[s->starts[s->firsts[node + 1]] - rows_left];
    lists->rows_left[node] = rows_left, lists->next[node] = *first, *first = node;
}

/* Takes multiples of `lower` and `upper` from pivot k's column and row, at the last `height` of these rows. */
static inline void subtract_rows(const Elimination *s, const Parts *a, const int *place, int k, const int *rows_end,
                                 int height, const real *lower, real of_lower, const real *upper, real of_upper) {
    real *column_end = a->lower + s->starts[k + 1], *row_end = a->upper + s->starts[k + 1];
    if (height >= LANES && height == s->starts[k + 1] - s->starts[k]) { /* all that it has */
        add_scaled(column_end - height, -of_lower, lower, height), add_scaled(row_end - height, -of_upper, upper, height);
        return;
    }
    EACH(i, height) {
        const int from_end = place[rows_end[i - height]];
        column_end[-from_end] -= lower[i] * of_lower, row_end[-from_end] -= upper[i] * of_upper;
    }
}

/* Takes the share of `width` finished pivots from `count` pivots, which is one or four, and from their columns and
   rows. Those are the first of the `left` rows that remain, and `last` is the pivot whose place would be 0. */
static inline void update(const Elimination *s, const Parts *a, const int *place, int first, int width, int left,
                          int count, int last, real *work) {
    const int *rows_end = s->later + s->starts[first + width], stride = PADDED(left);
    const Block block = {s->starts + first + 1, width, left};
    real of_upper[4 * MOST_SUPERNODE_WIDTH], of_lower[4 * MOST_SUPERNODE_WIDTH];
    real *lower = work, *upper = work + count * stride;
    EACH(i, count) EACH(c, width) {
        const count_t at = block.ends[c] - left + i;
        of_upper[i * MOST_SUPERNODE_WIDTH + c] = a->lower[at] * a->diagonal[first + c];
        of_lower[i * MOST_SUPERNODE_WIDTH + c] = a->upper[at] * a->diagonal[first + c];
    }
    if (count == 1) block_product(a->lower, block, of_lower, lower), block_product(a->upper, block, of_upper, upper);
    if (count == 4) four_block_products(a->lower, block, of_lower, lower, stride);
    if (count == 4) four_block_products(a->upper, block, of_upper, upper, stride);
    for (int i = 0; i < count; i++, lower += stride + 1, upper += stride + 1) {
        const int k = last - place[rows_end[i - left]];
        a->diagonal[k] -= *lower, subtract_rows(s, a, place, k, rows_end, left - i - 1, lower + 1, 1, upper + 1, 1);
    }
}

/* The same, of one pivot j for one pivot k. */
static inline void update_by_one(const Elimination *s, const Parts *a, const int *place, int j, int left, int k) {
    const int end = s->starts[j + 1];
    const real *lower = a->lower + end - left, *upper = a->upper + end - left;
    const real of_lower = *upper * a->diagonal[j], of_upper = *lower * a->diagonal[j];
    a->diagonal[k] -= *lower * of_lower;
    subtract_rows(s, a, place, k, s->later + end, left - 1, lower + 1, of_lower, upper + 1, of_upper);
}

/* Of all the pivots before `end` that a finished supernode reaches, while it is in the cache. */
static inline void update_supernode(const Elimination *s, const Parts *a, const Lists *lists, int node, int end,
                                    real *work) {
    const int first = s->firsts[node], width = s->firsts[node + 1] - first, below = s->starts[end] - s->starts[end - 1];
    const int *rows_end = s->later + s->starts[first + width], *place = lists->place;
    int left = lists->rows_left[node];
    for (int count; left && place[rows_end[-left]] > below; left -= count) {
        count = width > 1 && left >= 4 && place[rows_end[3 - left]] > below ? 4 : 1;
        if (width == 1) update_by_one(s, a, place, first, left, end + below - place[rows_end[-left]]);
        else update(s, a, place, first, width, left, count, end + below, work);
    }
    wait_at(s, lists, node, left);
}

static inline void eliminate(const Elimination *s, const Parts *a, const Lists *lists, int first, int end,
                             real least, real *work) {
    const int *starts = s->starts;
    lists->place[s->order[first]] = starts[first + 1] - starts[first] + 1;
    for (int p = starts[first]; p < starts[first + 1]; p++) lists->place[s->later[p]] = starts[first + 1] - p;
    for (int k = first; k < end; k++)
        for (int node = lists->first[s->order[k]], next; node != NONE; node = next)
            next = lists->next[node], update_supernode(s, a, lists, node, end, work);
    for (int k = first; k < end; k++) {
        const int place = starts[k + 1] - starts[k] + 1;
        if (k > first) update(s, a, lists->place, first, k - first, place, 1, k + place, work);
        if (fabs(a->diagonal[k]) < least) a->diagonal[k] = least;
        const real reciprocal = 1 / a->diagonal[k];
        for (int p = starts[k]; p < starts[k + 1]; p++) a->lower[p] *= reciprocal, a->upper[p] *= reciprocal;
    }
}

static inline count_t sparse_work_size(count_t n) { return 8 * PADDED(n); }

/* Left-looking by supernodes, as in Ng and Peyton's Cholesky, and in place. The diagonal is left as the pivots'
   reciprocals. A pivot below `least` is raised to it, as in SuperLU_DIST, which iterative refinement then makes up
   for. `room` is for 4n numbers. */
static void sparse_factorise(const Elimination *s, count_t n, real *values, real least, real *work, int *room) {
    const Parts a = parts_of(s, n, values);
    const Lists lists = {room, room + n, room + 2 * n, room + 3 * n};
    EACH(i, n) lists.first[i] = NONE;
    for (int node = 0; node < s->supernodes; node++) {
        const int end = s->firsts[node + 1];
        eliminate(s, &a, &lists, s->firsts[node], end, least, work);
        wait_at(s, &lists, node, s->starts[end] - s->starts[end - 1]);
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
