/* A call of a driver on many trajectories, and what is done for each of them.

   Drivers divide the trajectories into fixed chunks. Each chunk sums its own gradient, so no bit of a result
   depends on how many teams there are, or on which of them takes a chunk. */
#ifndef CORE_BATCH_H
#define CORE_BATCH_H

#include "sensitivity.h"

/* GRADIENT is RECORD and then VJP for each trajectory in turn, while its tape is still in the cache. */
enum { SOLVE, RECORD, VJP, GRADIENT, JACOBIAN };

#ifndef MODES /* a bit for each that is compiled */
#define MODES 31
#endif
#define IS_MODE(call, which) ((MODES >> (which) & 1) && (call)->mode == (which))

typedef struct {
    const double *origin, *start, *knots;
    const count_t *first_row, *resumed, *offsets, *sample_counts;
    const SchedulePoint *points;
    const real *table;
} Schedule;

typedef struct {
    Model model;
    Method method;
    Schedule schedule;
    const FunctionSource *functions;
    const volatile int *interrupt;
} Job;

/* `args` has a row for each trajectory of the schedule. All other arrays follow the order of `indices`. */
typedef struct {
    count_t mode, checkpoints, count, chunks, teams;
    count_t stiff_steps;    /* a result: the sum over the trajectories */
    const count_t *indices; /* NULL for all */
    const real *weights, *args, *cotangent;
    real *outputs, *grad_weights, *grad_parameters, *jacobian;
    count_t *counts; /* status, accepted steps, rejected steps */
    double *end;     /* the time reached, and the longest step */
    Tape *tapes;
    count_t *firings;                 /* NULL, or how many each trajectory has */
    const count_t *event_log_offsets; /* NULL, or where each trajectory's firings go in event_log */
    double *event_log;
} Call;

static count_t index_at(const Call *call, count_t position) {
    return call->indices ? call->indices[position] : position;
}

static count_t first_of_chunk(const Call *call, count_t chunk) { return chunk * call->count / call->chunks; }

/* `first_sample` is its place among the outputs. */
static Trajectory trajectory_at(const Job *job, const Call *call, count_t position, count_t first_sample) {
    const Schedule *s = &job->schedule;
    const Model *m = &job->model;
    const count_t i = index_at(call, position), output = first_sample * m->outputs;
    Trajectory path;
    path.origin = s->origin[i], path.start = s->start[i];
    path.first_row = s->first_row[i], path.resumed = s->resumed[i];
    path.points = s->points + s->offsets[i], path.point_count = s->offsets[i + 1] - s->offsets[i];
    path.knots = s->knots, path.table = s->table, path.args = m->args ? call->args + i * m->args : NULL;
    path.cotangent = call->cotangent ? call->cotangent + output : NULL;
    path.outputs = call->outputs ? call->outputs + output : NULL;
    path.jacobian = call->jacobian ? call->jacobian + output * (m->weights + m->parameters) : NULL;
    path.event_log = call->event_log ? call->event_log + 2 * call->event_log_offsets[position] : NULL;
    return path;
}

static void report(Workspace *w, const Job *job, const Call *call, count_t position) {
    const IntegratorState *s = w->state;
    const count_t samples = job->schedule.sample_counts[index_at(call, position)];
    const count_t reached =
        s->cursor < w->trajectory.point_count ? w->trajectory.points[s->cursor].sample : samples;
    count_t *counts = call->counts + 3 * position;
    counts[0] = s->status, counts[1] = s->accepted, counts[2] = s->rejected;
    call->end[2 * position] = s->t, call->end[2 * position + 1] = s->longest_dt;
    w->stiff_steps += s->stiff_steps;
    if (call->firings) call->firings[position] = s->firings;
    for (count_t i = reached * w->model.outputs; i < samples * w->model.outputs; i++)
        w->trajectory.outputs[i] = NAN;
}

/* On w->trajectory. `tangents` is as for begin_jacobian. */
static void begin_work(Workspace *w, const Call *call, Tape *tape, real *tangents) {
    w->progress.reversing = false;
    w->differentiated = call->mode != SOLVE || (w->method.control.adaptive && w->method.control.as_differentiated);
    if (IS_MODE(call, SOLVE)) begin_solve(w);
    if (IS_MODE(call, RECORD) || IS_MODE(call, GRADIENT)) begin_record(w, tape, call->checkpoints);
    if (IS_MODE(call, VJP)) begin_vjp(w, tape);
    if (IS_MODE(call, JACOBIAN)) begin_jacobian(w, tangents);
}

/* The trajectory is finished if w->outcome is still DONE. */
static void continue_work(Workspace *w, const Job *job, const Call *call, count_t position, Tape *tape,
                          real *tangents) {
    const count_t parameters = w->model.parameters;
    if (!w->progress.reversing) {
        if (IS_MODE(call, SOLVE)) integrate(w);
        if (IS_MODE(call, RECORD) || IS_MODE(call, GRADIENT)) continue_record(w, tape);
        if (IS_MODE(call, JACOBIAN)) continue_jacobian(w, tangents);
        if (w->outcome != DONE) return;
        report(w, job, call, position);
        if (IS_MODE(call, GRADIENT) && w->state->status >= REACHED_END) begin_vjp(w, tape);
    }
    if ((IS_MODE(call, VJP) || IS_MODE(call, GRADIENT)) && w->progress.reversing)
        continue_vjp(w, tape, parameters ? call->grad_parameters + position * parameters : NULL);
}

#endif
