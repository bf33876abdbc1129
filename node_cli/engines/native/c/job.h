/* What Python hands over. abi.py mirrors these structures, field for field. */
#ifndef JOB_H
#define JOB_H

#include "kernel.h"

typedef int64_t count_t;

enum { FIELD, START, READOUT, CONDITIONS }; /* the first functions; actions follow */
enum { SOLVE, BACKPROP, CHECKPOINT, JACOBIAN };
enum { DONE, INTERRUPTED, OUT_OF_MEMORY };

typedef struct {
    const Kernel *kernel; /* NULL where the model has none */
    const real *fixed;
} Function;

typedef struct {
    count_t trigger, stop, direction, condition, action; /* the last two are indices, or NONE */
} Event;

typedef struct {
    count_t states, weights, locals, row_width, outputs, functions, events, conditions, times, timed;
    const Function *function;
    const Event *event;
    const count_t *event_of_time, *time_moves, *event_of_condition;
} Model;

typedef struct {
    const double *origin, *start, *time, *knot, *stops;
    const count_t *first_row, *resumed, *offsets, *kind, *row, *samples_before;
    const real *table;
} Schedule;

typedef struct {
    count_t stages, carried, implicit, adaptive, dense_terms, error_order, budget;
    double rtol, atol, step, max_step, newton_tolerance, epsilon, near, pile_up;
    const real *a, *b, *error, *coarse_error;
    const double *c, *dense;
    const double *nodes, *to_chebyshev, *to_powers; /* for fitting conditions */
} Method;

typedef struct {
    Model model;
    Schedule schedule;
    Method method;
    const volatile int *interrupt;
} Job;

/* One solve. Results follow the order of the members. */
typedef struct {
    count_t mode, count, chunks, threads;
    const count_t *members; /* NULL for all */
    const real *weights, *local, *cotangent;
    real *outputs, *by_weights, *by_local; /* a Jacobian's rows are the weights, then the local values */
    count_t *counts;                       /* status, accepted steps, rejected steps */
    double *end;
    count_t *firings;                /* NULL, or how many each member has */
    const count_t *firing_positions; /* NULL, or where each member's go in firing_log */
    double *firing_log;              /* event, time */
} Call;

#endif
