/* For kernels that run several rows at once, one in each lane. Whatever varies by row is a `wide`. */
#ifndef LANES_H
#define LANES_H

#include "linear.h"

typedef real wide __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));

#define WIDE_BLOCK (VECTOR_BYTES == 64 ? 16 : 8) /* half of the registers */

const int lanes = LANES;

#define UNPACK_WIDE(context)                                                                       \
    const real *const weights = (context)->weights, *const constants = (context)->constants;         \
    const real *const prepared = (context)->prepared;                                              \
    wide *const scratch = (wide *)(context)->scratch, *const sums = (wide *)(context)->queue;      \
    (void)weights, (void)constants, (void)prepared, (void)scratch, (void)sums

INLINE vec wide_total(const wide *x, int n) {
    vec sum = x[0];
    for (int i = 1; i < n; i++) sum += x[i];
    return sum;
}

INLINE void wide_block(wide *out, const real *matrix, const wide *x, const real *bias, int rows, int stride,
                       int columns) {
    vec sum[WIDE_BLOCK];
    UNROLLED for (int j = 0; j < columns; j++) sum[j] = splat(bias ? bias[j] : 0);
    for (int i = 0; i < rows; i++) {
        const vec value = x[i];
        UNROLLED for (int j = 0; j < columns; j++) sum[j] = multiply_add(value, splat(matrix[i * stride + j]), sum[j]);
    }
    UNROLLED for (int j = 0; j < columns; j++) out[j] = sum[j];
}

/* out = bias + x matrix, for a packed matrix and a bias that all rows share. */
INLINE void wide_matvec(wide *out, const real *matrix, const wide *x, const real *bias, int rows,
                        int columns) {
    const int rest = columns % WIDE_BLOCK, whole = columns - rest;
    for (int j = 0; j < whole; j += WIDE_BLOCK)
        wide_block(out + j, matrix + j, x, bias ? bias + j : NULL, rows, PACKED(columns), WIDE_BLOCK);
    if (rest)
        wide_block(out + whole, matrix + whole, x, bias ? bias + whole : NULL, rows, PACKED(columns), rest);
}

/* Up to LANES elements of each lane, to that lane's own row. */
INLINE void transpose(real *to, int stride, const wide *x, int n) {
    vec rows[LANES], next[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = i < n ? load((const real *)(x + i)) : splat(0);
    UNROLLED for (int width = 1; width < LANES; width *= 2) {
        UNROLLED for (int i = 0; i < LANES; i++)
            next[i] = pair_up(rows[i & ~width], rows[i | width], width, (i & width) != 0);
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++) store(to + i * stride, rows[i]);
}

static __attribute__((unused, noinline)) void transpose_all(real *to, const wide *x, int n) {
    for (int j = 0; j < n; j += LANES) transpose(to + j, PACKED(n), x + j, n - j);
}

/* Adds every lane's outer product to a packed matrix. `room` takes the right vector, lane by lane. */
INLINE void wide_outers(wide *to, wide *room, const wide *left, int rows, const wide *right, int columns) {
    const Products products = {(const real *)left, (const real *)room, LANES, 1, PACKED(columns), LANES};
    transpose_all((real *)room, right, columns);
    add_products((real *)to, PACKED(columns), 1, products, rows, PACKED(columns));
}

/* These two move sums into the gradient, and leave zeros. */
static __attribute__((unused)) void take_matrix(real *gradient, int down, int across, wide *sums, int rows,
                                                int columns) {
    for (int i = 0; i < rows; i++)
        add_strided(gradient + i * down, across, (const real *)sums + i * PACKED(columns), columns);
    memset(sums, 0, (size_t)(rows * PACKED(columns)) * sizeof(real));
}

static __attribute__((unused)) void take_lanes(real *gradient, wide *sums, int n) {
    for (int i = 0; i < n; i++) {
        gradient[i] += total((const real *)(sums + i), LANES);
        sums[i] = splat(0);
    }
}

#endif
