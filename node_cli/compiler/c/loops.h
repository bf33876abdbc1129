/* The work of a loop on one tile of n points, out of `points`. Vectors run along the points, and every size
   but n is a constant at the call. */
#ifndef LOOPS_H
#define LOOPS_H

#include "linear.h"

INLINE void share(Part *work, const Frame *frame, int parts) {
    Crew *const crew = frame->context->crew;
    if (crew) crew->share(crew, work, frame, parts);
    else ROLLED for (int part = 0; part < parts; part++) work(frame, part, 0);
}

#define MOST_ROWS 6
#define MOST_VECTORS 4
/* A block of dot products has up to 12 sums, or 16 where there are 32 registers. */
#define DOT_ROWS(rows, columns) (VECTOR_BYTES < 64 ? ((columns) % 5 || (columns) % 4 == 0 ? 3 : 2) : (rows) % 4 && (rows) % 5 == 0 ? 5 : 4)

/* The size of the fewest blocks, of at most `most` each, into which n divides as evenly as it can. */
INLINE int evenly(int n, int most) {
    const int blocks = (n + most - 1) / most;
    return (n + blocks - 1) / blocks;
}

INLINE void product_block(real *out, int out_stride, const real *x, int stride, const real *matrix, int down,
                          int across, const real *bias, int rows, int inner, int vectors) {
    vec sum[MOST_ROWS][MOST_VECTORS];
    UNROLLED for (int j = 0; j < rows; j++)
        UNROLLED for (int v = 0; v < vectors; v++) sum[j][v] = splat(bias ? bias[j] : 0);
    ROLLED for (int k = 0; k < inner; k++, x += stride, matrix += across) {
        vec column[MOST_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) column[v] = load_once(x + v * LANES);
        UNROLLED for (int j = 0; j < rows; j++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sum[j][v] = multiply_add(splat(matrix[j * down]), column[v], sum[j][v]);
    }
    UNROLLED for (int j = 0; j < rows; j++)
        UNROLLED for (int v = 0; v < vectors; v++) store(out + j * out_stride + v * LANES, sum[j][v]);
}

INLINE void product_band(real *out, int out_stride, const real *x, int stride, const real *matrix, int down,
                         int across, const real *bias, int rows, int inner, int n, int points) {
    const int vectors = rows <= 3 || VECTOR_BYTES == 64 ? 4 : 2, strip = vectors * LANES;
    int i = 0;
    ROLLED for (; i + strip <= n; i += strip)
        product_block(out + i, out_stride, x + i, stride, matrix, down, across, bias, rows, inner, vectors);
    if (points % strip && i < n) /* a tile is whole strips, so this is the end of the last */
        product_block(out + i, out_stride, x + i, stride, matrix, down, across, bias, rows, inner,
                      VECTORS(points % strip));
}

/* out[j] = bias[j] + the sum of matrix[j * down + k * across] x[k], for rows out[j] and x[k] */
INLINE void product(real *out, int out_stride, const real *x, int stride, const real *matrix, int down,
                    int across, const real *bias, int rows, int inner, int n, int points) {
    const int each = evenly(rows, MOST_ROWS), whole = rows / each * each;
    ROLLED for (int j = 0; j < whole; j += each)
        product_band(out + j * out_stride, out_stride, x, stride, matrix + j * down, down, across,
                     bias ? bias + j : NULL, each, inner, n, points);
    if (whole < rows)
        product_band(out + whole * out_stride, out_stride, x, stride, matrix + whole * down, down, across,
                     bias ? bias + whole : NULL, rows - whole, inner, n, points);
}

/* Lane i of the result is the sum of the lanes of x[i]. */
INLINE vec sums_of_lanes(vec x[LANES]) {
    UNROLLED for (int width = 1; width < LANES; width *= 2)
        UNROLLED for (int i = 0; i < LANES; i += 2 * width)
            x[i] = pair_up(x[i], x[i + width], width, 0) + pair_up(x[i], x[i + width], width, 1);
    return x[0];
}

/* Rows of points. A count of 0 stands for one row of ones. */
typedef struct {
    const real *first;
    int stride, count;
} Rows;

INLINE Rows rows_from(Rows x, int row, int count) {
    return (Rows){x.count ? x.first + row * x.stride : NULL, x.stride, x.count ? count : 0};
}

INLINE int at_least_one(int count) { return count ? count : 1; }

/* What lies past the last point may be NaN, so it is masked. */
INLINE vec load_points(Rows x, int row, int i, int lanes) {
    const mask kept = (mask)(lane_numbers() < (word)lanes);
    return x.count ? (vec)((mask)load_once(x.first + row * x.stride + i) & kept) : splat(1);
}

INLINE void add_dot_terms(vec *sum, Rows a, Rows b, int i, int lanes) {
    const int columns = at_least_one(b.count);
    vec left[10];
    UNROLLED for (int j = 0; j < a.count; j++) left[j] = load_points(a, j, i, lanes);
    UNROLLED for (int k = 0; k < columns; k++) {
        const vec right = load_points(b, k, i, lanes);
        UNROLLED for (int j = 0; j < a.count; j++)
            sum[j * columns + k] = multiply_add(left[j], right, sum[j * columns + k]);
    }
}

INLINE void dots_block(real *sums, int width, Rows a, Rows b, int n, int points) {
    const int columns = at_least_one(b.count);
    vec sum[16];
    real totals[16];
    int i = 0;
    UNROLLED for (int j = 0; j < 16; j++) sum[j] = splat(0);
    ROLLED for (; i + LANES <= n; i += LANES) add_dot_terms(sum, a, b, i, LANES);
    if (points % LANES && i < n) add_dot_terms(sum, a, b, i, points % LANES);
    UNROLLED for (int j = 0; j < a.count * columns; j += LANES) store(totals + j, sums_of_lanes(sum + j));
    UNROLLED for (int j = 0; j < a.count; j++) add_run(sums + j * width, totals + j * columns, columns);
}

INLINE void dots_band(real *sums, Rows a, Rows b, int n, int points) {
    const int columns = at_least_one(b.count), most = a.count == 1 ? 10 : a.count == 2 ? 6 : a.count == 5 ? 3 : 4;
    const int each = evenly(columns, most), whole = columns / each * each;
    ROLLED for (int k = 0; k < whole; k += each) dots_block(sums + k, columns, a, rows_from(b, k, each), n, points);
    if (whole < columns) dots_block(sums + whole, columns, a, rows_from(b, whole, columns - whole), n, points);
}

/* sums[j * columns + k] += a[j] . b[k], for rows a[j] and b[k]. With no columns, it sums the rows of a. */
INLINE void add_dots(real *sums, const real *a, int a_stride, int rows, const real *b, int b_stride,
                     int columns, int n, int points) {
    const Rows left = {a, a_stride, rows}, right = {b, b_stride, columns};
    const int each = evenly(rows, columns <= 1 ? 10 : DOT_ROWS(rows, columns));
    const int whole = rows / each * each, width = at_least_one(columns);
    ROLLED for (int j = 0; j < whole; j += each)
        dots_band(sums + j * width, rows_from(left, j, each), right, n, points);
    if (whole < rows) dots_band(sums + whole * width, rows_from(left, whole, rows - whole), right, n, points);
}

INLINE void sum_parts(real *out, const real *parts, int stride, int count, int n) {
    EACH_VECTOR(i, n) {
        vec sum = load(parts + i);
        ROLLED for (int part = 1; part < count; part++) sum += load(parts + part * stride + i);
        store(out + i, sum);
    }
}

/* The first and last vectors overlap their neighbours, so the other stores are aligned, and none is beyond the run. */
INLINE void take_run(real *to, const real *from, int n) {
    if (n < LANES) {
        ROLLED for (int i = 0; i < n; i++) ((volatile real *)to)[i] = from ? from[i] : 0;
        return;
    }
    store(to, from ? load(from) : splat(0));
    ROLLED for (int i = LANES - (int)((uintptr_t)to / sizeof(real) % LANES); i < n - LANES; i += LANES) {
        store(to + i, from ? load(from + i) : splat(0));
        __asm__(""); /* or this would become a call of memcpy */
    }
    store(to + n - LANES, from ? load(from + n - LANES) : splat(0));
}

/* As kernel.h describes. */
OUT_OF_LINE void take(real *to, const real *from, int origin, const int *tables, int at, int tile) {
    const int *group = tables + at + 1;
    for (int groups = tables[at]; groups--; group += 2 + 2 * group[1]) {
        const int *const pattern = tables + group[0], *const starts = pattern + 2 * tile;
        const int *const singles = pattern + starts[1], *const end = pattern + starts[2];
        for (const int *row = group + 2, *last = row + 2 * group[1]; row < last; row += 2) {
            real *const out = to + row[0];
            const int shift = row[1] - origin, *p = pattern + starts[0];
            if (from) {
                for (; p < singles; p += 3) take_run(out + p[0], from + (shift + p[1]), p[2]);
                for (; p < end; p += 2) out[p[0]] = from[shift + p[1]];
            } else {
                for (; p < singles; p += 3) take_run(out + p[0], NULL, p[2]);
                for (; p < end; p += 2) out[p[0]] = 0;
            }
        }
    }
}

#endif
