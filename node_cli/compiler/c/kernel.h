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

/* What one thread needs to call one kernel. */
typedef struct {
    const real *weights;   /* differentiated */
    const real *constants; /* not differentiated */
    real *prepared;        /* whatever depends on those two alone */
    real *scratch;
    real *queue; /* outer products that are not yet in the gradient */
    int queued;
} Context;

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
} Kernel;

typedef struct {
    const Kernel *kernel; /* NULL where a model has no such function */
    const real *constants;
} FunctionSource;

#define UNPACK(context)                                                                      \
    const real *const weights = (context)->weights, *const constants = (context)->constants; \
    real *const prepared = (context)->prepared, *const scratch = (context)->scratch;         \
    (void)weights, (void)constants, (void)prepared, (void)scratch

#endif
