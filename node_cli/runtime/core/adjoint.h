/* The VJP of one tape entry: the discrete adjoint, from which every sensitivity is built. See "The discrete
   adjoint" and "The derivative of an event's time" in docs/numerics.md. */
#ifndef CORE_ADJOINT_H
#define CORE_ADJOINT_H

#include "integrator.h"
#include "stage_derivative.h"

#define GRAD_TIME(w) ((w)->adjoint[(w)->model.states])
#define GRAD_LAST_DT(w) ((w)->adjoint[(w)->model.states + 1])
#define GRAD_EVENT_TIMES(w) ((w)->adjoint + (w)->model.states + 2)

/* The sums of one step's VJP. The workspace holds the rest, in grad_slopes and grad_start. */
typedef struct StepVjp {
    const TapeEntry *e;
    bool ends_move; /* whether t or t_next has a derivative */
    real grad_t, grad_t_next, grad_h;
} StepVjp;

static StepVjp begin_step_vjp(Workspace *w, const TapeEntry *e) {
    const StepVjp v = {e, e->t_moves || e->event_time != NONE, 0, 0, 0};
    clear_padded(w->grad_slopes, tableau_of(w, e)->stages * w->stride);
    clear_padded(w->grad_start, w->model.states);
    return v;
}

/* Of y + h * the weighted sum of the first `count` slopes. */
static inline void combine_vjp(Workspace *w, StepVjp *v, const real *weights, count_t count,
                               const real *cotangent) {
    const count_t n = w->model.states;
    const real h = (real)(v->e->t_next - v->e->t);
    const count_t stride = w->stride;
    real *const grad_start = w->grad_start, *const grad_slopes = w->grad_slopes;
    for (count_t j = 0; j < n; j += LANES) {
        const vec part = load(cotangent + j);
        real *to = grad_slopes + j;
        store(grad_start + j, load(grad_start + j) + part);
        EACH(i, count) if (weights[i] != 0) store(to + i * stride, load(to + i * stride) + h * weights[i] * part);
    }
    if (!v->ends_move) return;
    EACH(i, count) if (weights[i] != 0) v->grad_h += weights[i] * dot(slope_of(w, v->e, i), cotangent, n);
}

/* Of the dense output at a fixed time, whose theta = (time - t) / (t_next - t) changes as the ends move. */
static void dense_output_vjp(Workspace *w, StepVjp *v, double theta, const real *cotangent) {
    real room[MAX_STAGES];
    combine_vjp(w, v, dense_weights(tableau_of(w, v->e), theta, room), tableau_of(w, v->e)->stages, cotangent);
    if (!v->ends_move) return;
    const real rate = dense_rate_dot(w, v->e, theta, cotangent);
    v->grad_t -= (real)(1 - theta) * rate, v->grad_t_next -= (real)theta * rate;
}

/* Of the root of g(t_end, y(t_end)) = 0, by the implicit function theorem: d t_end = -dg / (dg/dt). */
static void root_vjp(Workspace *w, StepVjp *v, real grad_t_end) {
    grad_t_end += dense_rate_dot(w, v->e, v->e->theta, w->adjoint);
    if (grad_t_end == 0) return;
    const real rate = condition_rate(w, v->e, v->e->root, v->e->theta);
    if (rate == 0) { /* a grazing root has no derivative, so it moves with the step's start */
        v->grad_t += grad_t_end;
        return;
    }
    w->cotangent[v->e->root] = -grad_t_end / rate;
    evaluate_vjp(w, CONDITIONS, w->saved, w->cotangent, w->adjoint, true);
}

/* Of the state, the time and the step's length at t_end. */
static void step_end_vjp(Workspace *w, StepVjp *v) {
    const real grad_dt = v->e->t_next > v->e->t ? GRAD_LAST_DT(w) : 0, grad_t_end = GRAD_TIME(w) + grad_dt;
    v->grad_t -= grad_dt;
    if (v->e->root == NONE) {
        v->grad_t_next += grad_t_end;
        combine_vjp(w, v, tableau_of(w, v->e)->b, tableau_of(w, v->e)->stages, w->adjoint);
    } else {
        root_vjp(w, v, grad_t_end);
        dense_output_vjp(w, v, v->e->theta, w->adjoint);
    }
}

static void stage_vjp(Workspace *w, StepVjp *v, count_t i) {
    const Tableau *tableau = tableau_of(w, v->e);
    real *grad_slope = w->grad_slopes + i * w->stride;
    if (all_zero(grad_slope, w->model.states)) return;
    const real h_gamma = tableau->implicit && i ? h_gamma_of(w, v->e) : 0;
    if (h_gamma != 0) copy(w->base, grad_slope, w->model.states), solve_at_stage(w, v->e, i, true, grad_slope);
    clear_padded(w->grad_stage, w->model.states);
    const real grad_time = evaluate_vjp(w, FIELD, saved_of(w, v->e, i), grad_slope, w->grad_stage, true).t;
    /* The same J' mu, from the stage's equation. The product's rounding would grow in the explicit first stage. */
    if (h_gamma != 0) EACH(j, w->model.states) w->grad_stage[j] = (grad_slope[j] - w->base[j]) / h_gamma;
    combine_vjp(w, v, tableau->a + i * tableau->stages, i + tableau->implicit, w->grad_stage);
    if (!v->ends_move) return;
    /* df/dt may be infinite at an end, as for sqrt(t), and zero times that would be NaN. */
    if (tableau->c[i] != 1) v->grad_t += (real)(1 - tableau->c[i]) * grad_time;
    if (tableau->c[i] != 0) v->grad_t_next += (real)tableau->c[i] * grad_time;
}

static void finish_step_vjp(Workspace *w, StepVjp *v) {
    for (count_t i = tableau_of(w, v->e)->stages - 1; i >= 0; i--) stage_vjp(w, v, i);
    copy_state(w->adjoint, w->grad_start, w->model.states);
    GRAD_TIME(w) = v->e->t_moves ? v->grad_t - v->grad_h : 0;
    if (v->e->t_next > v->e->t) GRAD_LAST_DT(w) = 0;
    if (v->e->event_time != NONE) GRAD_EVENT_TIMES(w)[v->e->event_time] += v->grad_t_next + v->grad_h;
}

/* Of one sample, whose cotangent is in w->cotangent. `v` is NULL unless the sample lies inside a step. */
static void sample_vjp(Workspace *w, const TapeEntry *e, StepVjp *v, const SchedulePoint *point) {
    read_sample(w, READOUT, e, point, w->values);
    if (!v) {
        const real grad_time = evaluate_vjp(w, READOUT, w->saved, w->cotangent, w->adjoint, true).t;
        if (e->t_moves) GRAD_TIME(w) += grad_time;
        return;
    }
    clear_padded(w->grad_stage, w->model.states);
    evaluate_vjp(w, READOUT, w->saved, w->cotangent, w->grad_stage, true);
    dense_output_vjp(w, v, (point->time - e->t) / (e->t_next - e->t), w->grad_stage);
}

static void samples_vjp(Workspace *w, const TapeEntry *e, StepVjp *v) {
    const count_t outputs = w->model.outputs;
    const real *given = w->trajectory.cotangent;
    EACH_SAMPLE(point, w, e) {
        EACH(j, outputs) w->cotangent[j] = given ? given[point->sample * outputs + j] : 1;
        sample_vjp(w, e, v, point);
    }
}

static void action_vjp(Workspace *w, const TapeEntry *e) {
    evaluate_action(w, e, w->values);
    EACH(j, w->model.states) w->cotangent[j] = w->adjoint[j], w->adjoint[j] = 0;
    const count_t action = w->model.event[e->event].action;
    const ClockGradient clock = evaluate_vjp(w, action, w->saved, w->cotangent, w->adjoint, true);
    if (e->t_moves) GRAD_TIME(w) += clock.t;
    if (w->model.moving_times) GRAD_LAST_DT(w) += clock.dt;
}

/* Turns the adjoint after an entry into the adjoint before it. */
static void entry_vjp(Workspace *w, const TapeEntry *e, bool with_samples) {
    if (e->kind == STEP) {
        StepVjp v = begin_step_vjp(w, e);
        step_end_vjp(w, &v);
        if (with_samples) samples_vjp(w, e, &v);
        finish_step_vjp(w, &v);
    } else if (e->kind == ACTION) {
        action_vjp(w, e);
    } else if (with_samples) {
        samples_vjp(w, e, NULL);
    }
}

/* Of the initial state and the event times. */
static void start_vjp(Workspace *w) {
    evaluate_start(w);
    copy(w->cotangent, w->adjoint, w->model.states);
    copy(w->cotangent + w->model.states, GRAD_EVENT_TIMES(w), w->model.event_times);
    evaluate_vjp(w, START, w->saved, w->cotangent, w->grad_stage, true);
}

#endif
