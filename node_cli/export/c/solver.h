/* What the solver's files share. Times here count from the trajectory's start. */
#ifndef NODE_SOLVER_H
#define NODE_SOLVER_H

#include <stdbool.h>

#include "model.h" /* first, since it chooses the precision */

#include "kernel.h"
#include "method.h"

#define NONE (-1)
#define EACH(i, n) for (long i = 0; i < (n); i++)
#define N NODE_STATES

enum { FIELD, START, CHANNELS, COMBINE, CONDITIONS, FIRST_ACTION, FUNCTIONS = FIRST_ACTION + NODE_EVENTS };

typedef struct {
    const Kernel *kernel; /* NULL where the model has none */
    const real *fixed;
} Function;

typedef struct {
    int trigger, stop, direction;
    int place; /* of its condition, or of its column in the table */
} Event;

/* In model.c. */
extern const Function node_functions[];
extern const Event node_events[];
extern const int node_event_of_time[], node_event_of_condition[], node_difference_orders[];

/* In method.c. */
extern const real node_a[], node_b[], node_error[], node_coarse_error[];
extern const double node_c[], node_dense[], node_nodes[], node_to_chebyshev[], node_to_powers[];

struct NodeModel {
    Context context[FUNCTIONS];
    real *frame;  /* what the last call left for its derivative */
    real *matrix; /* of an implicit method */
    const NodeTrajectory *trajectory;
};

/* Something that happens at a known time. A kind from 0 up is a `rows` event. */
enum { SAMPLE = -1, INPUT = -2, LANDING = -3 };

typedef struct {
    double time;
    double stop; /* the next time on which a step must end */
    double grid; /* the next time up to which fixed steps are even */
    long row;    /* NONE before the first */
    long sample; /* how many samples precede it */
    int kind;
    bool on_grid;
} Mark;

typedef struct {
    double last, gap, longest, shrinking; /* its firings so far */
    double rest;                          /* within this of zero, it is still on its surface */
    double far_side;                      /* the sign that it was heading for when it fired */
} Condition;

typedef struct {
    NodeModel *model;
    const Mark *marks;
    NodeSample *samples;
    long mark_count, cursor, row, held_row, steps, budget;
    int status;
    bool running, after_rejection, carrying;
    double t, dt, h, grid_start;
    double goal, end; /* where the present step aims, and where an event ends it */
    real y[N + 1], next[N + 1], slopes[STAGES][N + 1];
    double event_times[EVENT_TIMES + 1];
    Condition conditions[WHEN_EVENTS + 1];
    bool pending[NODE_EVENTS + 1];
} Walk;

/* These let a NaN in `a` through. */
static inline double smaller(double a, double b) { return b < a ? b : a; }
static inline double larger(double a, double b) { return b > a ? b : a; }

static inline double time_at(const Walk *w, double fraction) {
    return fraction == 1 ? w->goal : w->t + fraction * (w->goal - w->t);
}

static inline void finish(Walk *w, int status) { w->running = false, w->status = status; }

static inline long first_mark_from(const Walk *w, double t) {
    long mark = w->cursor;
    while (mark < w->mark_count - 1 && w->marks[mark].time < t) mark++;
    return mark;
}

/* calls.c: the inputs are read at input_time; node_pull differentiates the last call, and returns d/dt. */
void node_call_at(NodeModel *, int function, double t, double input_time, double dt, long row, const real *y,
                  real *out);
real node_pull(NodeModel *, int function, long output, real *by_state);

static inline void call(Walk *w, int function, double t, const real *y, real *out) {
    node_call_at(w->model, function, t, t, 0, w->row, y, out);
}

/* marks.c: how many marks lead up to the last sample, or a failure. The caller frees them. */
long node_mark(const NodeTrajectory *, const NodeRequest *, NodeSample *, Mark **marks);

/* step.c */
bool node_try_step(Walk *, double stop);
void node_interpolate(const Walk *, double fraction, real *state, real *rate);

/* crossing.c */
bool node_cut_at_crossings(Walk *);
bool node_piles_up(Condition *, double t);

/* observe.c */
bool node_observe(NodeModel *, NodeSample *, long count);

#endif
