/* The native engine's platform on a GPU, for NVRTC with --device-as-default-execution-space.

   The file that includes this has defined a type known_<name> for each KNOWN count, and a model's functions as
   compiler/team.py writes them. EACH_FUNCTION(DO) lists their numbers. */
#ifndef PLATFORM_CUDA_H
#define PLATFORM_CUDA_H

#include "team.h"

/* It takes the room of a count, so the host fills the same structures as for the CPU. */
template <long long value> struct Known {
    long long ignored;
    operator long long() const { return value; }
};
#define KNOWN(name) known_##name name

/* The compiler would unroll every loop of the core, for half as much code again and as much more time. */
#define EACH(i, n) _Pragma("unroll 1") for (int i = 0; i < (int)(n); i++)

#define PRIVATE_DRAFTS 1
#define ALIGNMENT 8
#define RED_ZONE 0
#define POISON(zone) (void)0

/* The device's own memcpy and memset go byte by byte. */
static inline void copy(real *to, const real *from, long long n) {
    EACH(i, n) to[i] = from[i];
}
#define copy_state copy

static inline void clear_padded(real *x, long long n) {
    EACH(i, n) x[i] = 0;
}

/* Whole structures are copied too, so it must be allowed to alias anything. */
typedef unsigned __attribute__((may_alias)) word;

static __noinline__ void team_copy(void *to, const void *from, size_t bytes) {
    barrier();
    EACH_VECTOR(i, (int)(bytes / sizeof(word))) ((word *)to)[i] = ((const word *)from)[i];
    barrier();
}

static inline void team_clear(real *x, long long n) {
    barrier();
    EACH_VECTOR(i, (int)n) x[i] = 0;
    barrier();
}

#include "workspace.h"

struct Function {
    Context context;
};

/* A thread's workspace, and when its launch must end. */
struct TimedWorkspace : Workspace {
    long long cycles, deadline; /* the deadline is 0 until the first pass, so that every launch makes one */
};

/* The first thread's clock decides for the team. */
static inline bool is_interrupted(Workspace *workspace) {
    TimedWorkspace *w = static_cast<TimedWorkspace *>(workspace);
    const long long now = clock64();
    const int late = w->deadline && now >= w->deadline;
    if (!w->deadline) w->deadline = now + w->cycles;
    return TEAM == 1 ? late : __shfl_sync(WHOLE_WARP, late, 0);
}

/* A tape is a fixed part of a buffer. After the outcome OUT_OF_MEMORY, the host gives it a larger one. */
static inline bool grow(Tape *, size_t) { return false; }

static inline void function_forward(Workspace *w, count_t function, const real *const *in, real *out,
                                    real *saved) {
#define FORWARD(f) if (function == f) kernel##f##_forward(&w->functions[f].context, in, out, saved);
    EACH_FUNCTION(FORWARD)
}

static inline void function_vjp(Workspace *w, count_t function, const real *saved, const real *cotangent,
                                real *const *grad_in, real *grad_weights) {
#define BACKWARD(f) \
    if (function == f) kernel##f##_vjp(&w->functions[f].context, saved, cotangent, grad_in, grad_weights);
    EACH_FUNCTION(BACKWARD)
}

static inline void flush_gradient(Workspace *w) {
#define FLUSH(f) \
    if (kernel##f##_queue && w->functions[f].context.queued) kernel##f##_flush(&w->functions[f].context, w->grad_weights);
    EACH_FUNCTION(FLUSH)
}

#endif
