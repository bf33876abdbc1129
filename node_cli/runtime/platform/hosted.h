/* What the platforms with a C library share: kernels behind function pointers, and memory from the heap. */
#ifndef PLATFORM_HOSTED_H
#define PLATFORM_HOSTED_H

#include <stdbool.h>
#include <stdlib.h>

/* The arrays of a workspace share one allocation, so AddressSanitizer must be told where each ends. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define RED_ZONE 64
#define POISON(zone) ASAN_POISON_MEMORY_REGION(zone, RED_ZONE)
#else
#define RED_ZONE 0
#define POISON(zone) (void)0
#endif

#include "workspace.h"

struct Function {
    Kernel kernel;
    Context context;
};

static inline void function_forward(Workspace *w, count_t function, const real *const *in, real *out,
                                    real *saved) {
    w->functions[function].kernel.forward(&w->functions[function].context, in, out, saved);
}

static inline void function_vjp(Workspace *w, count_t function, const real *saved, const real *cotangent,
                                real *const *grad_in, real *grad_weights) {
    w->functions[function].kernel.vjp(&w->functions[function].context, saved, cotangent, grad_in,
                                      grad_weights);
}

static inline void flush_gradient(Workspace *w) {
    for (Function *f = w->functions; f < w->functions + w->model.functions; f++)
        if (f->context.queued) f->kernel.flush(&f->context, w->grad_weights);
}

static inline bool is_interrupted(Workspace *w) { return *w->interrupt != 0; }

static inline unsigned char *aligned(void *allocation) {
    return (unsigned char *)ALIGNED((uintptr_t)allocation);
}

static inline bool grow(Tape *tape, size_t bytes) {
    void *allocation = malloc(2 * bytes + 64);
    if (!allocation) return false;
    advise_large(allocation, 2 * bytes);
    if (tape->used) memcpy(aligned(allocation), tape->data, tape->used);
    free(tape->allocation);
    tape->allocation = allocation, tape->data = aligned(allocation), tape->capacity = 2 * bytes;
    return true;
}

static void lay_out(Workspace *w, Arena *arena, const FunctionSource *sources) {
    count_t most_saved = 0;
    w->functions = TAKE(arena, Function, w->model.functions);
    EACH(i, w->model.functions) {
        const Kernel *kernel = sources[i].kernel;
        if (!kernel) continue;
        const Function function = {*kernel,
                                   {NULL, sources[i].constants, take_reals(arena, kernel->prepared),
                                    take_reals(arena, kernel->scratch), take_reals(arena, kernel->queue), 0,
                                    sources[i].tables, NULL}};
        if (w->functions) w->functions[i] = function;
        most_saved = largest(most_saved, kernel->saved);
    }
    w->saved_size = sources[FIELD].kernel ? sources[FIELD].kernel->saved : 0;
    if (w->model.first_jvp) w->tangent_saved_size = sources[w->model.first_jvp + FIELD].kernel->saved;
    w->saved = take_reals(arena, most_saved), w->fsal_saved = take_reals(arena, w->saved_size);
    lay_out_workspace(w, arena);
}

/* Fills a zeroed workspace that has its model and method. Returns the allocation to free, or NULL. */
static inline void *open_workspace(Workspace *w, const FunctionSource *sources) {
    Arena sizes = {NULL, 0};
    lay_out(w, &sizes, sources);
    void *allocation = calloc(1, sizes.used + 64);
    Arena arena = {aligned(allocation), 0};
    if (allocation) lay_out(w, &arena, sources);
    return allocation;
}

/* Computes what depends on the weights alone. */
static inline void set_weights(Workspace *w, const real *weights) {
    for (Function *f = w->functions; f < w->functions + w->model.functions; f++) {
        f->context.weights = weights, f->context.queued = 0;
        if (f->kernel.prepare) f->kernel.prepare(&f->context);
    }
}

#endif
