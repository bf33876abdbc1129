/* Stands in for the vector headers on CUDA, where the TEAM threads of one warp share a layer's units.

   TEAM is 32, or 1 for a function with no layers. Every thread holds all scalars, inputs and outputs. Arrays
   are the team's, and the generated code has a barrier after each statement that writes one. */
#ifndef TEAM_H
#define TEAM_H

#define NULL 0
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define restrict __restrict__
#define PAD 1

#define RANK (TEAM == 1 ? 0 : (int)threadIdx.x)
#define WHOLE_WARP 0xffffffffu
#define ALONE if (RANK == 0)
#define EACH_VECTOR(i, n) for (int i = RANK; i < (n); i += TEAM)
#define EACH_POINT(i, first, end) for (int i = (first) + ((RANK - (first)) & (TEAM - 1)); i < (end); i += TEAM)
#define OUT_OF_LINE static __noinline__

#include "scalar.h"

static inline void barrier() {
    if (TEAM > 1) __syncwarp();
}

static inline void copy_run(real *to, const real *from, int n) { EACH_VECTOR(i, n) to[i] = from[i]; }
static inline void add_run(real *to, const real *from, int n) { EACH_VECTOR(i, n) to[i] += from[i]; }

/* Addition commutes, so this butterfly gives every thread the same bits. */
static inline real total(const real *x, int n) {
    real sum = 0;
    EACH_VECTOR(i, n) sum += x[i];
    for (int distance = TEAM / 2; distance; distance /= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
    return sum;
}

static inline void pack(real *to, const real *from, int rows, int columns, int down, int across) {
    EACH_VECTOR(k, rows * columns) to[k] = from[k / columns * down + k % columns * across];
}

/* out = bias + x matrix. Neighbouring threads read neighbouring numbers. */
static inline void matvec(real *restrict out, const real *matrix, const real *x, const real *bias, int rows,
                          int columns) {
    EACH_VECTOR(j, columns) {
        real sum = bias ? bias[j] : 0;
        for (int i = 0; i < rows; i++) sum += x[i] * matrix[i * columns + j];
        out[j] = sum;
    }
}

static inline void outer(real *out, const real *left, int rows, const real *right, int columns) {
    EACH_VECTOR(k, rows * columns) out[k] = left[k / columns] * right[k % columns];
}

static inline void enqueue(real *queue, int position, const real *left, int rows, const real *right,
                           int columns) {
    real *entry = queue + position * (rows + columns);
    copy_run(entry, left, rows), copy_run(entry + rows, right, columns);
}

/* One thread owns each weight, so there are no atomics, and the order of each sum is fixed. */
static inline void add_outers(real *to, int down, int across, const real *queue, int count, int rows,
                              int columns) {
    EACH_VECTOR(k, rows * columns) {
        const int i = k / columns, j = k % columns;
        const real *entry = queue;
        real sum = 0;
#pragma unroll 1
        for (int left = count; left; left--, entry += rows + columns) sum += entry[i] * entry[rows + j];
        to[i * down + j * across] += sum;
    }
}

#endif
