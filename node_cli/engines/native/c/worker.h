/* One thread's state. It solves one trajectory at a time, with vectors across each layer's units. */
#ifndef WORKER_H
#define WORKER_H

#include <stdbool.h>
#include <stdlib.h>

#include "job.h"
#include "vector.h"

#define NONE (-1)
#define MAX_STAGES 16
#define EACH(i, n) for (count_t i = 0; i < (n); i++)

/* The current time is fixed, or moves with an event time (0 and up), or with a condition's root. */
enum { FIXED = -1, ANY = -2 };
#define ROOT_ANCHOR(condition) (-3 - (condition))

typedef struct {
    double last, gap, longest, shrinking; /* its firings so far */
    double rest;                          /* within this of zero, it is still on its surface */
    double far_side;                      /* where it was heading when it fired, while that matters */
} Condition;

/* Where a trajectory is. Its arrays follow it in memory, so that one copy is a snapshot. */
typedef struct {
    double t, dt, h, last_mark;
    count_t cursor, row, held_row, anchor, status, accepted, rejected, firings;
    bool running, after_rejection;
} Place;

typedef struct {
    unsigned char *data;
    size_t used, capacity;
} Buffer;

enum { STEP, ACTION, READING };

/* A move on the tape. The state before it follows, and for a step its slopes and their frames. */
typedef struct {
    count_t kind, row, event, live, target, root;
    count_t first_mark, marks; /* the samples that it reads */
    double t, goal, end, fraction, dt;
    size_t size, previous_size;
} Record;

typedef struct {
    const Job *job;
    const Call *call;
    Model model; /* copies, to save an indirection in the inner loops */
    Method method;
    Context *context;
    count_t stride, frame_size; /* of a state and of the field's frame, in whole vectors */
    size_t step_size, move_size, place_size;
    int outcome;
    bool recording;

    count_t member, position, first_output, last_mark;
    double origin, span;
    const real *local;

    Place *place;
    real *y;
    double *event_times;
    Condition *condition;
    bool *pending;

    Buffer tape, snapshots, shared, owned;
    size_t last_size;
    bool carrying; /* carry holds the slope at the current state, and then its frame */
    real *carry, *frame, *stage, *next, *base, *values, *scale;
    real *matrices; /* an LU factorisation for each stage */
    count_t *pivots;
    const Record *factored;
    double *samples, *roots, *swing;

    real *adjoint; /* by the state, the time, the last step's length and the event times */
    real *by_slopes, *by_start, *by_stage, *seed, *unused;
    real *gradient, *by_local;
    real *tangents, *new_tangents;
} Worker;

#define ALIGNED(bytes) (((bytes) + 63) / 64 * 64)

static inline real *state_of(const Record *r) {
    return (real *)((unsigned char *)r + ALIGNED(sizeof(Record)));
}
static inline real *slope_of(const Worker *w, const Record *r, count_t i) {
    return state_of(r) + (1 + i) * w->stride;
}

static inline real *frame_of(const Worker *w, const Record *r, count_t i) {
    return slope_of(w, r, w->method.stages) + i * w->frame_size;
}

static inline double time_at(const Record *r, double fraction) {
    return fraction == 1 ? r->goal : r->t + fraction * (r->goal - r->t);
}

static inline void copy(real *to, const real *from, count_t n) { memcpy(to, from, (size_t)n * sizeof(real)); }

/* For arrays that are padded to whole vectors: no call into libc, and no loop over a remainder. */
static inline void clear_padded(real *x, count_t n) {
    for (count_t i = 0; i < n; i += PAD)
        __asm__ volatile("" ::"r"(memset(x + i, 0, PAD * sizeof(real))) : "memory");
}

/* A few numbers go one by one: a vector load would wait for the scalar stores before it. */
static inline void copy_state(real *restrict to, const real *restrict from, count_t n) {
    count_t i = 0;
    for (; i + LANES <= n; i += LANES) store(to + i, load(from + i));
    for (; i < n; i++) ((volatile real *)to)[i] = from[i]; /* or the compiler calls memcpy */
}

static inline void add_scaled(real *restrict to, real factor, const real *restrict x, count_t n) {
    count_t i = 0;
    for (; i + LANES <= n; i += LANES) store(to + i, load(to + i) + factor * load(x + i));
    for (; i < n; i++) to[i] += factor * x[i];
}

static inline real dot(const real *a, const real *b, count_t n) {
    real sum = 0;
    EACH(i, n) sum += a[i] * b[i];
    return sum;
}

static inline bool all_zero(const real *x, count_t n) {
    EACH(i, n) if (x[i] != 0) return false;
    return true;
}

static inline bool all_finite(const real *x, count_t n) {
    vec lanes = {0}; /* zero times anything finite stays zero */
    real sum = 0;
    count_t i = 0;
    for (; i + LANES <= n; i += LANES) lanes += 0 * load(x + i);
    if (i) EACH(lane, LANES) sum += lanes[lane];
    for (; i < n; i++) sum += 0 * x[i];
    return sum == 0;
}

static inline void finish(Worker *w, count_t status) {
    w->place->running = false;
    const bool broken = status >= REACHED_END && !all_finite(w->y, w->model.states); /* by a last action */
    w->place->status = broken ? NON_FINITE : status;
}

/* Calls a model function. Its inputs' polynomial is read at input_time. */
static inline void call_at(Worker *w, count_t function, double t, double input_time, double dt, count_t row,
                           const real *y, real *out, real *frame) {
    const Schedule *s = &w->job->schedule;
    const real clock[] = {(real)(t + w->origin), (real)(input_time - s->knot[row]), (real)dt};
    const real *const in[] = {clock, clock + 1, clock + 2, y, w->local, s->table + row * w->model.row_width};
    w->model.function[function].kernel->forward(w->context + function, in, out, frame);
}

static inline void call(Worker *w, count_t function, double t, count_t row, const real *y, real *out,
                        real *frame) {
    call_at(w, function, t, t, 0, row, y, out, frame);
}

typedef struct {
    real t, dt;
} ByClock;

/* Adds a seed's pullback to by_y and, if to_parameters, to the gradient. */
static inline ByClock pull(Worker *w, count_t function, const real *frame, const real *seed, real *by_y,
                           bool to_parameters) {
    real clock[3] = {0};
    real *const by[] = {clock, clock + 1, clock + 2, by_y, to_parameters ? w->by_local : w->unused, NULL};
    w->model.function[function].kernel->backward(w->context + function, frame, seed, by,
                                                 to_parameters ? w->gradient : NULL);
    return (ByClock){clock[0] + clock[1], clock[2]};
}

#endif
