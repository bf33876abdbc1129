/* What the files of an exported model share. The other headers are the solver that trained it. */
#ifndef NODE_SOLVER_H
#define NODE_SOLVER_H

#include <stdbool.h>

#include "model.h" /* first, since it chooses the precision */

#include "kernel.h"
#include "method.h"
#include "rules.h"
#include "switches.h"

#include "problem.h"

enum {
    COMBINE = FIRST_ACTION + NODE_EVENTS + HIDDEN_EVENTS, /* from differenced channels to observables */
    WRITTEN_FIELD,                                        /* of the named states alone, as in the equations */
    INITIAL_MODES,                                        /* the hidden states, from the named ones */
    SPARSE_FIELD,                                         /* whose VJP leaves out the Jacobian's low-rank term */
    FUNCTIONS
};

/* model.c and method.c */
extern const Model node_model;
extern const Method node_method;
extern const FunctionSource node_functions[];
extern const int node_event_columns[], node_difference_orders[];

/* schedule.c: how many points lead up to the last sample, or a failure. The caller frees them. */
long node_schedule(const NodeTrajectory *, const NodeRequest *, NodeSample *, SchedulePoint **points);

/* observe.c */
bool node_observe(NodeModel *, NodeSample *, long count);

/* solver.c */
void node_combine(NodeModel *, const real *channels, real *observed);

#endif
