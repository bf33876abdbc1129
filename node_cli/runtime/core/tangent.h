/* The Jacobian-vector product (JVP) of one tape entry: the transpose of adjoint.h, line for line. A Jacobian with
   fewer columns than there are states is carried forward this way. See "Forward mode" in docs/numerics.md.

   Each column has a tangent of the state, padded to whole vectors, and then of the time, the last step's length and
   the event times. The functions' JVPs read w->direction, which has the event times' place taken by a unit vector
   over the weights and the parameters. */
#ifndef CORE_TANGENT_H
#define CORE_TANGENT_H

#include "integrator.h"
#include "stage_derivative.h"

/* One column of one entry. Of a step, the slopes' tangents are in w->grad_slopes. */
typedef struct {
    const TapeEntry *e;
    count_t column;
    real *tangent, *clock; /* of the state, and of what follows it */
    real d_t, d_t_next;
} Column;

static inline count_t column_count(const Model *m) { return m->weights + m->parameters; }
static inline count_t column_size(const Model *m) { return PADDED(m->states) + PADDED(2 + m->event_times); }

static inline Column column_of(const Workspace *w, const TapeEntry *e, real *tangents, count_t column) {
    real *tangent = tangents + column * column_size(&w->model), *clock = tangent + w->stride;
    const Column c = {e, column, tangent, clock, e && e->t_moves ? clock[0] : 0, 0};
    return c;
}

/* out = the JVP along the column, with the state's tangent that is already in w->direction. */
static void column_jvp(Workspace *w, const Column *c, count_t function, const real *saved, real d_t, real d_dt,
                       real *out, count_t outputs) {
    real *rest = w->direction + w->stride;
    rest[0] = d_t, rest[1] = d_dt, rest[2 + c->column] = 1;
    evaluate_jvp(w, function, saved, out, outputs);
    rest[0] = rest[1] = rest[2 + c->column] = 0;
}

/* Of y + h * the weighted sum of the first `count` slopes, of which only `known` have tangents yet. */
static void combine_jvp(const Workspace *w, const Column *c, const real *weights, count_t known, count_t count,
                        real *out) {
    const count_t n = w->model.states;
    const real h = (real)(c->e->t_next - c->e->t), d_h = c->d_t_next - c->d_t, *slopes = w->grad_slopes;
    for (count_t j = 0; j < n; j += LANES)
        store(out + j, load(c->tangent + j) + h * vector_of_sum(weights, known, slopes + j, w->stride));
    if (d_h != 0) EACH(i, count) if (weights[i] != 0) add_scaled(out, d_h * weights[i], slope_of(w, c->e, i), n);
}

/* w->direction += factor * the time derivative of the dense output */
static void add_dense_rate(const Workspace *w, const TapeEntry *e, double theta, real factor) {
    const Tableau *tableau = tableau_of(w, e);
    real weights[MAX_STAGES];
    if (factor == 0) return;
    polynomials(weights, tableau->dense_rate, MAX_STAGES, tableau->dense_terms, tableau->stages, theta);
    EACH(i, tableau->stages)
        if (weights[i] != 0) add_scaled(w->direction, factor * weights[i], slope_of(w, e, i), w->model.states);
}

/* Of the dense output at a fixed time, into w->direction. */
static void dense_output_jvp(Workspace *w, const Column *c, double theta) {
    const Tableau *tableau = tableau_of(w, c->e);
    real room[MAX_STAGES];
    combine_jvp(w, c, dense_weights(tableau, theta, room), tableau->stages, tableau->stages, w->direction);
    add_dense_rate(w, c->e, theta, -((real)(1 - theta) * c->d_t + (real)theta * c->d_t_next));
}

static void stage_jvp(Workspace *w, const Column *c, count_t i) {
    const Tableau *tableau = tableau_of(w, c->e);
    real *d_slope = w->grad_slopes + i * w->stride;
    const real d_time = (real)(1 - tableau->c[i]) * c->d_t + (real)tableau->c[i] * c->d_t_next;
    combine_jvp(w, c, tableau->a + i * tableau->stages, i, i + tableau->implicit, w->direction);
    column_jvp(w, c, FIELD, tangent_saved_of(w, i), d_time, 0, d_slope, w->model.states);
    if (tableau->implicit && i) solve_at_stage(w, c->e, i, false, d_slope);
}

/* A step may have any number of samples, so the readout is evaluated again for each column. */
static void sample_jvp(Workspace *w, const Column *c, const SchedulePoint *point) {
    const TapeEntry *e = c->e;
    const Model *m = &w->model;
    const bool inside = e->kind == STEP;
    read_sample(w, m->first_jvp + READOUT, e, point, w->values);
    if (inside) dense_output_jvp(w, c, (point->time - e->t) / (e->t_next - e->t));
    else copy(w->direction, c->tangent, m->states);
    column_jvp(w, c, READOUT, w->saved, inside ? 0 : c->d_t, 0, w->values, m->outputs);
    real *entries = w->trajectory.jacobian + point->sample * m->outputs * column_count(m) + c->column;
    EACH(j, m->outputs) entries[j * column_count(m)] = w->values[j];
}

/* Of a step that ends at a root, where the condition changes at this rate. Returns the tangent of its time. */
static real root_jvp(Workspace *w, const Column *c, real rate) {
    const TapeEntry *e = c->e;
    dense_output(w, e, e->theta, w->stage);
    evaluate(w, w->model.first_jvp + CONDITIONS, time_at(e, e->theta), e->row, w->stage, w->values, w->saved);
    dense_output_jvp(w, c, e->theta);
    column_jvp(w, c, CONDITIONS, w->saved, 0, 0, w->values, w->model.conditions);
    const real d_t_end = rate == 0 ? c->d_t : -w->values[e->root] / rate;
    add_dense_rate(w, e, e->theta, d_t_end), copy(c->tangent, w->direction, w->model.states);
    return d_t_end;
}

/* Stages after the last that the step's end needs serve only its dense output. */
static count_t stages_needed(const Workspace *w, const TapeEntry *e) {
    const Tableau *tableau = tableau_of(w, e);
    count_t stages = tableau->stages;
    while (!e->point_count && e->root == NONE && tableau->b[stages - 1] == 0) stages--;
    return stages;
}

static void step_jvp(Workspace *w, Column *c, real rate) {
    const TapeEntry *e = c->e;
    const count_t stages = stages_needed(w, e);
    real *clock = c->clock;
    c->d_t_next = e->event_time == NONE ? 0 : clock[2 + e->event_time];
    EACH(i, stages) stage_jvp(w, c, i);
    EACH_SAMPLE(point, w, e) sample_jvp(w, c, point);
    if (e->root == NONE) combine_jvp(w, c, tableau_of(w, e)->b, stages, stages, c->tangent);
    clock[0] = e->root == NONE ? c->d_t_next : root_jvp(w, c, rate);
    if (e->t_next > e->t) clock[1] = clock[0] - c->d_t;
}

static void action_jvp(Workspace *w, const Column *c) {
    const count_t n = w->model.states;
    copy(w->direction, c->tangent, n);
    column_jvp(w, c, w->model.event[c->e->event].action, w->saved, c->d_t, c->clock[1], w->values, n);
    copy(c->tangent, w->values, n);
}

/* What all columns share: the values that the JVPs read and, for a step with a root, its condition's rate. */
static real prepare_jvps(Workspace *w, const TapeEntry *e) {
    const count_t first = w->model.first_jvp;
    const Tableau *tableau = tableau_of(w, e);
    w->factorised_entry = NULL;
    if (e->kind == ACTION)
        evaluate_at(w, first + w->model.event[e->event].action, e->t, e->t, e->last_dt, e->row, state_of(e),
                    w->values, w->saved);
    if (e->kind != STEP) return 0;
    EACH(i, stages_needed(w, e)) {
        combine(w, e, tableau->a + i * tableau->stages, i + tableau->implicit, w->stage);
        evaluate(w, first + FIELD, time_at(e, tableau->c[i]), e->row, w->stage, w->values, tangent_saved_of(w, i));
    }
    return e->root == NONE ? 0 : condition_rate(w, e, e->root, e->theta);
}

/* Advances every column's tangent over an entry, and writes the Jacobian of its samples. */
static void entry_jvps(Workspace *w, const TapeEntry *e, real *tangents) {
    const real rate = prepare_jvps(w, e);
    for (count_t column = 0; column < column_count(&w->model) && may_continue(w); column++) {
        Column c = column_of(w, e, tangents, column);
        if (e->kind == STEP) step_jvp(w, &c, rate);
        else if (e->kind == ACTION) action_jvp(w, &c);
        else EACH_SAMPLE(point, w, e) sample_jvp(w, &c, point);
    }
}

/* Of the initial state and the event times. */
static void start_jvps(Workspace *w, real *tangents) {
    const Model *m = &w->model;
    const count_t n = m->states;
    clear_padded(w->stage, n), clear_padded(w->direction, n);
    evaluate(w, m->first_jvp + START, w->trajectory.start, w->trajectory.first_row, w->stage, w->values, w->saved);
    EACH(column, column_count(m)) {
        const Column c = column_of(w, NULL, tangents, column);
        column_jvp(w, &c, START, w->saved, 0, 0, w->values, n + m->event_times);
        copy(c.tangent, w->values, n), copy(c.clock + 2, w->values + n, m->event_times);
        c.clock[0] = c.clock[1] = 0;
    }
}

#endif
