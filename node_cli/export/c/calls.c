/* The model's working memory, and calls to its generated functions. */
#include <stdlib.h>

#include "solver.h"

static real *reals(long n) { return calloc((size_t)n + PAD, sizeof(real)); }

NodeModel *node_open(void) {
    NodeModel *m = calloc(1, sizeof *m);
    long frame = 0;
    bool whole = m != NULL;
    for (int f = 0; whole && f < FUNCTIONS; f++) {
        const Kernel *kernel = node_functions[f].kernel;
        Context *context = m->context + f;
        if (!kernel) continue;
        context->weights = node_weights, context->fixed = node_functions[f].fixed;
        context->prepared = reals(kernel->prepared), context->scratch = reals(kernel->scratch);
        whole = context->prepared && context->scratch;
        if (whole) kernel->prepare(context);
        if (kernel->frame > frame) frame = kernel->frame;
    }
    if (whole && (m->frame = reals(frame)) && (m->matrix = reals(IMPLICIT ? N * N : 0))) return m;
    node_close(m);
    return NULL;
}

void node_close(NodeModel *m) {
    if (!m) return;
    EACH(f, FUNCTIONS) free(m->context[f].prepared), free(m->context[f].scratch);
    free(m->frame), free(m->matrix), free(m);
}

void node_call_at(NodeModel *m, int function, double t, double input_time, double dt, long row, const real *y,
                  real *out) {
    const NodeTrajectory *data = m->trajectory;
    const double since = row == NONE ? 0 : input_time - (data->t[row] - data->start);
    const real clock[] = {(real)(t + data->start), (real)since, (real)dt};
    const real *const cells = row > 0 && data->table ? data->table + row * NODE_COLUMNS : data->table;
    const real *const in[] = {clock, clock + 1, clock + 2, y, data->constants, cells};
    node_functions[function].kernel->forward(m->context + function, in, out, m->frame);
}

real node_pull(NodeModel *m, int function, long output, real *by_state) {
    real seed[N + WHEN_EVENTS + 1] = {0}, by_clock[3] = {0}, unused[NODE_CONSTANTS + 1] = {0};
    real *const by[] = {by_clock, by_clock + 1, by_clock + 2, by_state, unused, NULL};
    seed[output] = 1;
    EACH(j, N) by_state[j] = 0;
    node_functions[function].kernel->backward(m->context + function, m->frame, seed, by, NULL);
    return by_clock[0] + by_clock[1];
}

void node_field(NodeModel *m, const NodeTrajectory *data, double t, const real *y, real *slope) {
    long before = NONE, after = data->rows;
    while (after - before > 1) {
        const long middle = before + (after - before) / 2;
        *(data->t[middle] <= t ? &before : &after) = middle;
    }
    m->trajectory = data;
    if (N > 0) node_call_at(m, FIELD, t - data->start, t - data->start, 0, before, y, slope);
}

const char *node_status_name(int status) {
    static const char *const names[] = {"reached_end",      "step_underflow", "step_budget",  "non_finite",
                                        "events_piled_up", "bad_request",    "out_of_memory"};
    return status >= NODE_STOPPED ? node_event_names[status - NODE_STOPPED] : names[-status];
}
