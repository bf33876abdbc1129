/* The vector-Jacobian product of one record. Every sensitivity is built from it. */
#include "worker.h"

#define BY_TIME(w) ((w)->adjoint[(w)->model.states])
#define BY_LENGTH(w) ((w)->adjoint[(w)->model.states + 1])
#define BY_EVENT_TIMES(w) ((w)->adjoint + (w)->model.states + 2)

/* A step's pullback under way. Its other parts are the worker's by_slopes and by_start. */
typedef struct {
    const Record *r;
    bool moving; /* whether either end has a derivative */
    real by_t, by_goal, by_h;
} Pull;

static Pull begin_pull(Worker *w, const Record *r) {
    clear_padded(w->by_slopes, w->method.stages * w->stride), clear_padded(w->by_start, w->model.states);
    return (Pull){.r = r, .moving = r->live || r->target != NONE};
}

/* Through start + h * the weighted sum of slopes. */
static inline void pull_combination(Worker *w, Pull *p, const real *weights, count_t count,
                                    const real *seed) {
    const count_t n = w->model.states;
    const real h = (real)(p->r->goal - p->r->t);
    add_scaled(w->by_start, 1, seed, n);
    EACH(i, count) {
        if (weights[i] == 0) continue;
        add_scaled(w->by_slopes + i * w->stride, h * weights[i], seed, n);
        if (p->moving) p->by_h += weights[i] * dot(slope_of(w, p->r, i), seed, n);
    }
}

/* Through the interpolant at a fixed time, whose fraction of the step changes as the ends move. */
static void pull_interpolant(Worker *w, Pull *p, double fraction, const real *seed) {
    real weights[MAX_STAGES], slopes[MAX_STAGES];
    dense_weights(&w->method, fraction, weights, slopes);
    pull_combination(w, p, weights, w->method.stages, seed);
    if (!p->moving) return;
    const real drift = along_slope(w, p->r, slopes, seed);
    p->by_t -= (real)(1 - fraction) * drift, p->by_goal -= (real)fraction * drift;
}

/* The end moves along the interpolant by as much as keeps the condition at zero. */
static void pull_root(Worker *w, Pull *p, real by_end) {
    real weights[MAX_STAGES], slopes[MAX_STAGES];
    dense_weights(&w->method, p->r->fraction, weights, slopes);
    by_end += along_slope(w, p->r, slopes, w->adjoint);
    if (by_end == 0) return;
    const real rate = condition_rate(w, p->r, p->r->root, p->r->fraction);
    if (rate == 0) {
        p->by_t += by_end;
        return;
    }
    w->seed[p->r->root] = -by_end / rate;
    pull(w, CONDITIONS, w->frame, w->seed, w->adjoint, true);
}

static void pull_end(Worker *w, Pull *p) {
    const real by_length = p->r->goal > p->r->t ? BY_LENGTH(w) : 0, by_end = BY_TIME(w) + by_length;
    p->by_t -= by_length;
    if (p->r->root == NONE) {
        p->by_goal += by_end;
        pull_combination(w, p, w->method.b, w->method.stages, w->adjoint);
    } else {
        pull_root(w, p, by_end);
        pull_interpolant(w, p, p->r->fraction, w->adjoint);
    }
}

/* The implicit function theorem, at the converged stage. A Jacobian's rows share the factorisations. */
static void pull_newton(Worker *w, const Record *r, count_t stage, real *by_slope) {
    const count_t n = w->model.states;
    if (w->factored != r)
        for (count_t i = 1; i < w->method.stages; i++) factorise_stage(w, r, i, true);
    w->factored = r;
    solve_factorised(w->matrices + stage * n * n, w->pivots + stage * n, n, by_slope);
}

static void pull_stage(Worker *w, Pull *p, count_t i) {
    const Method *m = &w->method;
    const count_t n = w->model.states;
    real *by_slope = w->by_slopes + i * w->stride;
    if (all_zero(by_slope, n)) return;
    if (m->implicit && i) pull_newton(w, p->r, i, by_slope);
    clear_padded(w->by_stage, n);
    const real by_time = pull(w, FIELD, frame_of(w, p->r, i), by_slope, w->by_stage, true).t;
    pull_combination(w, p, m->a + i * m->stages, i + m->implicit, w->by_stage);
    if (!p->moving) return;
    /* An infinite rate of change at a fixed end must not meet a factor of zero. */
    if (m->c[i] != 1) p->by_t += (real)(1 - m->c[i]) * by_time;
    if (m->c[i] != 0) p->by_goal += (real)m->c[i] * by_time;
}

static void finish_pull(Worker *w, Pull *p) {
    for (count_t i = w->method.stages - 1; i >= 0; i--) pull_stage(w, p, i);
    copy_state(w->adjoint, w->by_start, w->model.states);
    BY_TIME(w) = p->r->live ? p->by_t - p->by_h : 0;
    if (p->r->goal > p->r->t) BY_LENGTH(w) = 0;
    if (p->r->target != NONE) BY_EVENT_TIMES(w)[p->r->target] += p->by_goal + p->by_h;
}

/* Through one sample, whose seed is in w->seed. `p` is NULL unless the sample lies inside a step. */
static void pull_sample(Worker *w, const Record *r, Pull *p, count_t mark) {
    read_sample(w, r, mark, w->values);
    if (!p) {
        const real by_time = pull(w, READOUT, w->frame, w->seed, w->adjoint, true).t;
        if (r->live) BY_TIME(w) += by_time;
        return;
    }
    clear_padded(w->by_stage, w->model.states);
    pull(w, READOUT, w->frame, w->seed, w->by_stage, true);
    pull_interpolant(w, p, (w->job->schedule.time[mark] - r->t) / (r->goal - r->t), w->by_stage);
}

static void pull_samples(Worker *w, const Record *r, Pull *p) {
    EACH_SAMPLE(mark, w, r) {
        EACH(j, w->model.outputs)
            w->seed[j] = w->call->cotangent ? w->call->cotangent[output_of(w, mark) + j] : 1;
        pull_sample(w, r, p, mark);
    }
}

static void pull_action(Worker *w, const Record *r) {
    act(w, r, w->values);
    copy(w->seed, w->adjoint, w->model.states);
    memset(w->adjoint, 0, (size_t)w->model.states * sizeof(real));
    const ByClock by = pull(w, w->model.event[r->event].action, w->frame, w->seed, w->adjoint, true);
    if (r->live) BY_TIME(w) += by.t;
    if (w->model.timed) BY_LENGTH(w) += by.dt;
}

/* Turns the adjoint after a record into the adjoint before it. */
static void pull_record(Worker *w, const Record *r, bool with_samples) {
    if (r->kind == STEP) {
        Pull p = begin_pull(w, r);
        pull_end(w, &p);
        if (with_samples) pull_samples(w, r, &p);
        finish_pull(w, &p);
    } else if (r->kind == ACTION) {
        pull_action(w, r);
    } else if (with_samples) {
        pull_samples(w, r, NULL);
    }
}

static void pull_start(Worker *w) {
    call_start(w);
    copy(w->seed, w->adjoint, w->model.states);
    copy(w->seed + w->model.states, BY_EVENT_TIMES(w), w->model.times);
    pull(w, START, w->frame, w->seed, w->by_stage, true);
}

static void flush(Worker *w) {
    EACH(f, w->model.functions)
        if (w->context[f].queued) w->model.function[f].kernel->flush(w->context + f, w->gradient);
}
