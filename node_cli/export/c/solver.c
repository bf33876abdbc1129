/* The calls of model.h, on the solver core with its tape turned off. */
#include "solver.h"

#include "c99.h"
#include "integrator.h"

#define OUTPUTS (NODE_STATES + NODE_CHANNELS)

struct NodeModel {
    Workspace workspace;
    void *allocation;
};

NodeModel *node_open(void) {
    static const int never_interrupted = 0;
    NodeModel *m = calloc(1, sizeof *m);
    if (!m) return NULL;
    m->workspace.model = node_model, m->workspace.method = node_method;
    m->workspace.interrupt = &never_interrupted;
    if (!(m->allocation = open_workspace(&m->workspace, node_functions))) return free(m), NULL;
    set_weights(&m->workspace, node_weights);
    return m;
}

void node_close(NodeModel *m) {
    if (m) free(m->workspace.scratch_tape.allocation), free(m->allocation), free(m);
}

/* One call of a function, with one row of a table whose inputs' polynomials count from `knot`. */
static void evaluate_alone(Workspace *w, count_t function, double t, double knot, const real *constants,
                           const real *row, const real *y, real *out) {
    const real none = 0;
    w->trajectory = (Trajectory){.knots = &knot, .table = row ? row : &none, .args = constants};
    evaluate(w, function, t, 0, y, out, w->saved);
}

void node_combine(NodeModel *m, const real *channels, real *observed) {
    evaluate_alone(&m->workspace, COMBINE, 0, 0, NULL, NULL, channels, observed);
}

void node_field(NodeModel *m, const NodeTrajectory *data, double t, const real *y, real *slope) {
    long before = NONE, after = data->rows;
    while (after - before > 1) {
        const long middle = before + (after - before) / 2;
        *(data->t[middle] <= t ? &before : &after) = middle;
    }
    const real *row = before > 0 && data->table ? data->table + before * NODE_COLUMNS : data->table;
    const double knot = before == NONE ? t : data->t[before];
    if (NODE_STATES > 0)
        evaluate_alone(&m->workspace, WRITTEN_FIELD, t, knot, data->constants, row, y, slope);
}

/* The table gets one more row, for the time before its first: that row's inputs, held constant. */
static void fill_table(const NodeTrajectory *data, real *table, double *knots) {
    EACH(row, data->rows + 1) {
        const bool lead = row == data->rows;
        knots[row] = lead ? 0 : data->t[row] - data->start;
        EACH(j, NODE_COLUMNS) {
            const bool higher_power = j < NODE_INPUTS * NODE_TERMS && j % NODE_TERMS != 0;
            table[row * NODE_COLUMNS + j] =
                lead && higher_power ? 0 : data->table[(lead ? 0 : row) * NODE_COLUMNS + j];
        }
    }
}

static void solve(Workspace *w, const real *initial) {
    const Trajectory *path = &w->trajectory;
    const double end = path->points[path->point_count - 1].time;
    const double forced = end / w->method.control.max_step + 2.0 * (double)path->point_count;
    w->method.control.max_steps = (count_t)smaller(MAX_STEPS > 0 ? MAX_STEPS : SPARE_STEPS + forced, 1e18);
    w->outcome = DONE;
    use_tape(w, &w->scratch_tape, false);
    if (NODE_STATES == 0) { /* a function of the rows, with nothing to solve */
        for (const SchedulePoint *p = path->points; p < path->points + path->point_count; p++)
            if (p->kind == SAMPLE)
                evaluate(w, READOUT, p->time, p->row, w->y, path->outputs + p->sample * OUTPUTS, w->saved);
        w->state->t = end;
        return;
    }
    begin_trajectory(w);
    if (initial) copy(w->y, initial, NODE_STATES);
    if (initial && HIDDEN_STATES > 0) {
        evaluate(w, INITIAL_MODES, path->start, path->first_row, w->y, w->values, w->saved);
        copy(w->y + NODE_STATES, w->values, HIDDEN_STATES);
    }
    integrate(w);
}

/* How many samples are reported. After a stop, the next one moves to the time of the stop. */
static long trim(const Workspace *w, NodeSample *samples, long count, double end) {
    double before = -1;
    for (const SchedulePoint *p = w->trajectory.points; p < w->trajectory.points + w->trajectory.point_count;
         p++) {
        if (p->kind != SAMPLE) continue;
        if (p->time > w->state->t) {
            samples[p->sample].t = end;
            return (long)p->sample + (w->state->status >= STOPPED && before < w->state->t);
        }
        before = p->time;
    }
    return count;
}

static NodeResult solve_and_observe(NodeModel *m, const real *initial, NodeSample *samples, long count) {
    Workspace *w = &m->workspace;
    const Trajectory path = w->trajectory;
    EACH(i, count * OUTPUTS) path.outputs[i] = NAN;
    solve(w, initial);
    EACH(i, count) {
        copy(samples[i].state, path.outputs + i * OUTPUTS, NODE_STATES);
        copy(samples[i].channel, path.outputs + i * OUTPUTS + NODE_STATES, NODE_CHANNELS);
    }
    if (w->outcome != DONE) return (NodeResult){NODE_OUT_OF_MEMORY, path.origin, 0};
    if (!node_observe(m, samples, count)) return (NodeResult){NODE_BAD_REQUEST, path.origin, 0};
    const double end = w->state->t + path.origin;
    w->trajectory = path;
    return (NodeResult){(int)w->state->status, end, trim(w, samples, count, end)};
}

NodeResult node_simulate(NodeModel *m, const NodeTrajectory *data, const NodeRequest *request,
                         NodeSample *samples) {
    SchedulePoint *points;
    const long point_count = node_schedule(data, request, samples, &points);
    NodeResult result = {point_count < 0 ? (int)point_count : NODE_OUT_OF_MEMORY, data->start, 0};
    if (point_count > 0) {
        const size_t rows = (size_t)data->rows + 1, count = (size_t)points[point_count - 1].sample + 1;
        double *knots = malloc(rows * sizeof *knots + (rows * NODE_COLUMNS + count * OUTPUTS) * sizeof(real));
        if (knots) {
            real *table = (real *)(knots + rows);
            fill_table(data, table, knots);
            m->workspace.trajectory = (Trajectory){.origin = data->start,
                                                   .first_row = data->t[0] > data->start ? data->rows : 0,
                                                   .points = points,
                                                   .point_count = point_count,
                                                   .knots = knots,
                                                   .table = table,
                                                   .args = data->constants,
                                                   .outputs = table + rows * NODE_COLUMNS};
            result = solve_and_observe(m, request->initial, samples, (long)count);
        }
        free(knots);
    }
    free(points);
    return result;
}

const char *node_status_name(int status) {
    static const char *const names[] = {"reached_end",     "step_underflow", "step_budget",  "non_finite",
                                        "events_piled_up", "bad_request",    "out_of_memory"};
    return status >= NODE_STOPPED ? node_event_names[status - NODE_STOPPED] : names[-status];
}
