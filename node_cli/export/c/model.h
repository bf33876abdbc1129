/* A trained model and its solver, in C99. README.md names its states, constants and columns. */
#ifndef NODE_MODEL_H
#define NODE_MODEL_H

#include "sizes.h"

#ifdef __cplusplus
extern "C" {
#endif

/* How a trajectory ended. NODE_STOPPED + i is a stop by event i, and failures are negative. */
enum {
    NODE_OUT_OF_MEMORY = -6,
    NODE_BAD_REQUEST = -5, /* no sample, times out of order or before the start, or too few to difference */
    NODE_EVENTS_PILED_UP = -4,
    NODE_NON_FINITE = -3,
    NODE_STEP_BUDGET = -2,
    NODE_STEP_UNDERFLOW = -1,
    NODE_REACHED_END = 0,
    NODE_STOPPED = 1
};

/* What drives one trajectory. Times have the data's origin and unit. */
typedef struct {
    double start;               /* when the initial values hold */
    const node_real *constants; /* NODE_CONSTANTS of them */
    long rows;                  /* one or more, in order of time, and none before the start */
    const double *t;
    const node_real *table; /* NODE_COLUMNS numbers for each row */
    double spacing;         /* past the last row, fixed steps land this far apart, as if rows went on */
} NodeTrajectory;

typedef struct {
    long rows;           /* sample this many of the trajectory's rows, from its first, */
    const double *times; /* and these times, which rise */
    long count;
    const node_real *initial; /* NULL, or NODE_STATES values to start from instead of the model's own */
} NodeRequest;

/* The arrays have one element to spare, since C has no empty ones. */
typedef struct {
    double t;
    long row; /* the row that it samples, else the next one, else the last */
    node_real state[NODE_STATES + 1], observed[NODE_OBSERVABLES + 1];
    node_real channel[NODE_CHANNELS + 1]; /* what diff and diff2 are taken of */
} NodeSample;

typedef struct {
    int status;
    double end;
    long samples; /* how many were written; a trajectory that stops has its last at that time */
} NodeResult;

/* Working memory. Each thread needs its own. */
typedef struct NodeModel NodeModel;

/* NULL if there is no memory. It reads node_weights, so change those first. */
NodeModel *node_open(void);
void node_close(NodeModel *model);

/* `samples` needs room for request->rows + request->count. */
NodeResult node_simulate(NodeModel *model, const NodeTrajectory *trajectory, const NodeRequest *request,
                         NodeSample *samples);

/* dy/dt, for a solver of your own. It applies no events. */
void node_field(NodeModel *model, const NodeTrajectory *trajectory, double t, const node_real *y,
                node_real *slope);

const char *node_status_name(int status);

extern node_real node_weights[];
extern const char *const node_state_names[], *const node_observable_names[], *const node_event_names[];

#ifdef __cplusplus
}
#endif

#endif
