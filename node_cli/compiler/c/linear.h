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

/* `count` outer products. Product q has left[i * left_step + q * left_next] and right[j + q * right_next]. */
typedef struct {
    const real *left, *right;
    int left_step, left_next, right_next, count;
} Products;

INLINE void add_tile(real *to, int down, int across, Products p, int rows, int columns) {
    const int vectors = VECTORS(columns);
    vec sum[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int v = 0; v < vectors; v++) sum[i][v] = splat(0);
    ROLLED for (int q = 0; q < p.count; q++) {
        vec right[TILE_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) right[v] = load_once(p.right + q * p.right_next + v * LANES);
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sum[i][v] = multiply_add(splat(p.left[i * p.left_step + q * p.left_next]), right[v], sum[i][v]);
    }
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

INLINE void add_band(real *to, int down, int across, Products p, int rows, int columns) {
    const int width = TILE_VECTORS * LANES, whole = columns / width * width;
    for (int j = 0; j < whole; j += width, p.right += width)
        add_tile(to + j * across, down, across, p, rows, width);
    if (whole < columns) add_tile(to + whole * across, down, across, p, rows, columns - whole);
}

/* to[i * down + j * across] += the sum of the products' left[i] * right[j] */
INLINE void add_products(real *to, int down, int across, Products p, int rows, int columns) {
    const int whole = rows / TILE_ROWS * TILE_ROWS;
    for (int i = 0; i < whole; i += TILE_ROWS, p.left += TILE_ROWS * p.left_step)
        add_band(to + i * down, down, across, p, TILE_ROWS, columns);
    if (whole < rows) add_band(to + whole * down, down, across, p, rows - whole, columns);
}

INLINE void add_outers(real *to, int down, int across, const real *queue, int count, int rows, int columns) {
    const int entry = ENTRY(rows, columns);
    const Products queued = {queue, queue + PACKED(rows), 1, entry, entry, count};
    if (count) add_products(to, down, across, queued, rows, columns);
}

#endif
