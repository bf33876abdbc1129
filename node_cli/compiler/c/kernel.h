/* The interface of a compiled function. REAL_BITS is 32 or 64. */
#ifndef KERNEL_H
#define KERNEL_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <tgmath.h>

#if REAL_BITS == 64
typedef double real;
#else
typedef float real;
#endif

/* Arrays that vectors touch take whole multiples of this many numbers, on every machine. */
#define PAD 16
#define PADDED(n) (((n) + PAD - 1) / PAD * PAD)

/* What one thread needs to call one kernel. */
typedef struct {
    const real *weights; /* differentiated */
    const real *fixed;   /* not differentiated */
    real *prepared;      /* whatever depends on those two alone */
    real *scratch;
    real *queue;         /* outer products that are not yet in the gradient */
    int queued;
} Context;

typedef struct {
    int prepared, frame, scratch, queue; /* lengths; a frame is followed by PAD readable numbers */
    void (*prepare)(Context *);
    /* Leaves in the frame all that the derivative needs. */
    void (*forward)(Context *, const real *const *in, real *out, real *frame);
    /* Adds the seed's pullback to by_input and, unless that is NULL, to the gradient of the weights. */
    void (*backward)(Context *, const real *frame, const real *seed, real *const *by_input, real *gradient);
    /* The gradient is whole only after this. */
    void (*flush)(Context *, real *gradient);
} Kernel;

#define UNPACK(context)                                                                            \
    const real *const weights = (context)->weights, *const fixed = (context)->fixed;               \
    real *const prepared = (context)->prepared, *const scratch = (context)->scratch;               \
    (void)weights, (void)fixed, (void)prepared, (void)scratch

#endif
