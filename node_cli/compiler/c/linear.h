/* Matrix products and copies. Every size is a constant at the call, so each call is tiled for its shape. */
#ifndef LINEAR_H
#define LINEAR_H

#include "vector.h"

#define CHAINS 8 /* independent sums that keep two multiply-add units of latency four busy */
#define TILE_ROWS 4
#define TILE_VECTORS (VECTOR_BYTES == 64 ? 4 : 2) /* half of the registers */
#define VECTORS(n) (((n) + LANES - 1) / LANES)

INLINE void copy_run(real *to, const real *from, int n) { memcpy(to, from, (size_t)n * sizeof(real)); }

INLINE void add_run(real *to, const real *from, int n) {
    const int whole = n / LANES * LANES;
    EACH_VECTOR(i, whole) store(to + i, load(to + i) + load(from + i));
    for (int i = whole; i < n; i++) to[i] += from[i];
}

INLINE real total(const real *x, int n) {
    const int whole = n / LANES * LANES;
    vec lanes = {0};
    EACH_VECTOR(i, whole) lanes += load(x + i);
    real sums[4] = {0};
    UNROLLED for (int i = 0; i < LANES; i++) sums[i % 4] += lanes[i];
    for (int i = whole; i < n; i++) sums[i % 4] += x[i];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* The distance between the rows of a packed matrix. */
#define PACKED(columns) (VECTORS(columns) * LANES)

static __attribute__((unused)) void pack(real *to, const real *from, int rows, int columns, int down,
                                         int across) {
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < PACKED(columns); j++)
            to[i * PACKED(columns) + j] = j < columns ? from[i * down + j * across] : 0;
}

INLINE void matvec_block(real *out, const real *matrix, const real *x, const real *bias, int rows, int stride,
                         int vectors) {
    const int ways = rows < 4 ? 1 : vectors > 4 ? 1 : vectors > 2 || rows < 16 ? 2 : CHAINS / vectors;
    const int whole = rows / ways * ways;
    vec sum[CHAINS];
    UNROLLED for (int v = 0; v < vectors * ways; v++)
        sum[v] = bias && v < vectors ? load(bias + v * LANES) : splat(0);
    for (int i = 0; i < whole; i += ways)
        UNROLLED for (int way = 0; way < ways; way++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sum[way * vectors + v] += x[i + way] * load(matrix + (i + way) * stride + v * LANES);
    UNROLLED for (int way = 0; way < rows - whole; way++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sum[way * vectors + v] += x[whole + way] * load(matrix + (whole + way) * stride + v * LANES);
    UNROLLED for (int half = ways / 2; half > 0; half /= 2)
        UNROLLED for (int v = 0; v < half * vectors; v++) sum[v] += sum[half * vectors + v];
    UNROLLED for (int v = 0; v < vectors; v++) store(out + v * LANES, sum[v]);
}

/* out = bias + x matrix, for a packed matrix. */
INLINE void matvec(real *out, const real *matrix, const real *x, const real *bias, int rows, int columns) {
    const int rest = VECTORS(columns) % CHAINS, whole = (VECTORS(columns) - rest) * LANES;
    for (int j = 0; j < whole; j += CHAINS * LANES)
        matvec_block(out + j, matrix + j, x, bias ? bias + j : NULL, rows, PACKED(columns), CHAINS);
    if (rest)
        matvec_block(out + whole, matrix + whole, x, bias ? bias + whole : NULL, rows, PACKED(columns), rest);
}

INLINE void outer(real *out, const real *left, int rows, const real *right, int columns) {
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++) out[i * columns + j] = left[i] * right[j];
}

/* An entry of the queue is the left vector and then the right one. */
#define ENTRY(rows, columns) (PACKED(rows) + PACKED(columns))

INLINE void enqueue(real *queue, int position, const real *left, int rows, const real *right, int columns) {
    real *entry = queue + position * ENTRY(rows, columns);
    if (rows < LANES)
        copy_run(entry, left, rows); /* a vector load would wait for the scalar stores before it */
    else EACH_VECTOR(i, rows) store(entry + i, load(left + i));
    EACH_VECTOR(j, columns) store(entry + PACKED(rows) + j, load(right + j));
}

static __attribute__((unused)) void add_strided(real *to, int stride, const real *from, int n) {
    for (int i = 0; i < n; i++) to[i * stride] += from[i];
}

INLINE void add_tile(real *to, int down, int across, const real *left, const real *right, int entry,
                     int count, int rows, int columns) {
    const int vectors = VECTORS(columns);
    vec sum[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int v = 0; v < vectors; v++) sum[i][v] = splat(0);
    for (int q = 0; q < count; q++)
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sum[i][v] += left[q * entry + i] * load(right + q * entry + v * LANES);
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            real *target = to + i * down + v * LANES * across, lanes[LANES];
            const int n = columns - v * LANES < LANES ? columns - v * LANES : LANES;
            if (across == 1 && n == LANES) {
                store(target, load(target) + sum[i][v]);
            } else {
                store(lanes, sum[i][v]);
                add_strided(target, across, lanes, n);
            }
        }
}

INLINE void add_band(real *to, int down, int across, const real *left, const real *right, int entry,
                     int count, int rows, int columns) {
    const int width = TILE_VECTORS * LANES, whole = columns / width * width;
    for (int j = 0; j < whole; j += width)
        add_tile(to + j * across, down, across, left, right + j, entry, count, rows, width);
    if (whole < columns)
        add_tile(to + whole * across, down, across, left, right + whole, entry, count, rows, columns - whole);
}

/* to[i*down + j*across] += the sum of left[i] right[j] over the queue. */
INLINE void add_outers(real *to, int down, int across, const real *queue, int count, int rows, int columns) {
    const int entry = ENTRY(rows, columns), whole = rows / TILE_ROWS * TILE_ROWS;
    const real *right = queue + PACKED(rows);
    if (!count) return;
    for (int i = 0; i < whole; i += TILE_ROWS)
        add_band(to + i * down, down, across, queue + i, right, entry, count, TILE_ROWS, columns);
    if (whole < rows)
        add_band(to + whole * down, down, across, queue + whole, right, entry, count, rows - whole, columns);
}

#endif
