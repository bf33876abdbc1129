/* The interface of a compiled function and its vector-Jacobian product (VJP). REAL_BITS is 32 or 64. */
#ifndef KERNEL_H
#define KERNEL_H

#ifndef __CUDACC_RTC__ /* NVRTC has no C library, and builds in what is used of it */
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#ifdef __cplusplus
#include <math.h>
#else
#include <tgmath.h>
#endif
#endif

#if REAL_BITS == 64
typedef double real;
#else
typedef float real;
#endif

/* Arrays that vectors touch take whole multiples of this many numbers, on every CPU. */
#ifndef PAD
#define PAD 16
#endif
#define PADDED(n) (((n) + PAD - 1) / PAD * PAD)

#ifndef OUT_OF_LINE
#ifdef __GNUC__
#define OUT_OF_LINE static __attribute__((noinline, unused))
#else
#define OUT_OF_LINE static
#endif
#endif

typedef struct Crew Crew;

/* What one thread needs to call one kernel. */
typedef struct {
    const real *weights;   /* differentiated */
    const real *constants; /* not differentiated */
    real *prepared;        /* whatever depends on those two alone */
    real *scratch;
    real *queue; /* outer products that are not yet in the gradient */
    int queued;
    const int *tables; /* where its gathers read, and the like */
    Crew *crew;        /* threads that share its loops, or NULL */
} Context;

/* The arguments of a kernel's function, for its loops. */
typedef struct {
    const Context *context;
    const real *const *in;
    real *saved;
    const real *cotangent;
} Frame;

/* One part of a loop. No two threads have the same rank at once, and it is below the number of parts. */
typedef void Part(const Frame *, int part, int rank);

struct Crew {
    void (*share)(Crew *, Part *, const Frame *, int parts);
};

typedef struct {
    int prepared, saved, scratch, queue; /* lengths; PAD numbers after the saved values must be readable */
    void (*prepare)(Context *);
    /* Leaves in `saved` all that the VJP needs. */
    void (*forward)(Context *, const real *const *in, real *out, real *saved);
    /* Adds to grad_in and, unless it is NULL, to grad_weights. */
    void (*vjp)(Context *, const real *saved, const real *cotangent, real *const *grad_in,
                real *grad_weights);
    /* grad_weights is complete only after this. */
    void (*flush)(Context *, real *grad_weights);
    int parts; /* the most threads that it can use */
} Kernel;

typedef struct {
    const Kernel *kernel; /* NULL where a model has no such function */
    const real *constants;
    const int *tables;
} FunctionSource;

#define UNPACK(context)                                                                      \
    const real *const weights = (context)->weights, *const constants = (context)->constants; \
    real *const prepared = (context)->prepared, *const scratch = (context)->scratch;         \
    const int *const tables = (context)->tables;                                             \
    (void)weights, (void)constants, (void)prepared, (void)scratch, (void)tables

#define UNPACK_FRAME(frame)                                                      \
    UNPACK((frame)->context);                                                    \
    const real *const *const in = (frame)->in, *cotangent = (frame)->cotangent; \
    real *const saved = (frame)->saved;                                          \
    (void)in, (void)cotangent, (void)saved, (void)part, (void)rank

#define TILES_BEFORE(points, tile, part, parts) (((points) + (tile) - 1) / (tile) * (part) / (parts))
#define EACH_TILE(p, points, tile, part, parts)                    \
    for (int p = (tile) * TILES_BEFORE(points, tile, part, parts); \
         p < (tile) * TILES_BEFORE(points, tile, (part) + 1, parts); p += (tile))
#define TILE_LENGTH(p, points, tile) ((points) % (tile) && (points) - (p) < (tile) ? (points) % (tile) : (tile))

/* take(to, from, origin, tables, at, tile) gathers one tile. tables[at] is a count of groups of rows that are
   shifted alike, and the groups follow: where their pattern is, a count of rows, and each row's offset in `to`
   and in `from`. A pattern says where each tile's runs begin, and then its single points, which may overwrite
   them. A single point has its place in the tile and the column that it reads; a run also has a length.
   `from` begins at the column `origin`, and NULL stands for zeros. */

/* A table of stretches has a target, a source and a length for each. */
static inline void copy_stretches(real *to, const real *from, const int *at, int count) {
    for (; count--; at += 3)
        if (at[2] == 1) to[at[0]] = from[at[1]];
        else for (int i = 0; i < at[2]; i++) to[at[0] + i] = from[at[1] + i];
}

static inline void add_stretches(real *to, const real *from, const int *at, int count) {
    for (; count--; at += 3)
        for (int i = 0; i < at[2]; i++) to[at[0] + i] += from[at[1] + i];
}

/* Positions that change from call to call are reals. One that is out of range gives NaN. */
static inline real lookup(const real *table, int size, real at) {
    return at >= 0 && at < (real)size ? table[(int)at] : (real)NAN;
}

static inline void spread(real *out, int size, const real *at, const real *values, int n) {
    for (int i = 0; i < size; i++) out[i] = 0;
    for (int i = 0; i < n; i++)
        if (at[i] >= 0 && at[i] < (real)size) out[(int)at[i]] += values[i];
        else out[0] = (real)NAN;
}

/* How many sorted edges are below x or, if `inclusive`, at most x. NaN is above them all, as in torch. */
static inline real count_below(const real *edges, int size, real x, int inclusive) {
    int low = 0;
    while (low < size) {
        const int middle = low + (size - low) / 2;
        if (inclusive ? edges[middle] > x : edges[middle] >= x) size = middle;
        else low = middle + 1;
    }
    return (real)low;
}

#endif
