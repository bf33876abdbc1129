/* The stepper: the stages of one explicit Runge-Kutta or ESDIRK step, its error estimate and its dense
   output. It does not choose the step, nor say whether it is accepted. */
#ifndef CORE_STEPPER_H
#define CORE_STEPPER_H

#include "stage_matrix.h"

static inline vec vector_of_sum(const real *weights, count_t count, const real *slopes, count_t stride) {
    vec sum = splat(0);
    EACH(i, count) if (weights[i] != 0) sum += weights[i] * load(slopes + i * stride);
    return sum;
}

/* out = y + h * the weighted sum of the first `count` slopes. Like all sums of slopes, it writes whole vectors. */
static inline void combine(const Workspace *w, const TapeEntry *e, const real *weights, count_t count,
                           real *out) {
    const real h = (real)(e->t_next - e->t), *y = state_of(e), *slopes = slope_of(w, e, 0);
    const count_t n = w->model.states, stride = w->stride;
    for (count_t j = 0; j < n; j += LANES)
        store(out + j, load(y + j) + h * vector_of_sum(weights, count, slopes + j, stride));
}

/* The embedded estimate of the local error, per unit of step size. */
static void error_estimate(const Workspace *w, const TapeEntry *e, const real *weights, real *out) {
    const count_t stages = tableau_of(w, e)->stages;
    for (count_t j = 0; j < w->model.states; j += LANES)
        store(out + j, vector_of_sum(weights, stages, slope_of(w, e, 0) + j, w->stride));
}

/* The slopes' weights in the dense output at a fraction theta of the step. `room` has MAX_STAGES numbers. */
static inline const real *dense_weights(const Tableau *tableau, double theta, real *room) {
    if (theta == 1) return tableau->b;
    polynomials(room, tableau->dense, MAX_STAGES, tableau->dense_terms, tableau->stages, theta);
    return room;
}

static void dense_output(const Workspace *w, const TapeEntry *e, double theta, real *out) {
    real room[MAX_STAGES];
    combine(w, e, dense_weights(tableau_of(w, e), theta, room), tableau_of(w, e)->stages, out);
}

/* The time derivative of the dense output, dotted with x. */
static real dense_rate_dot(const Workspace *w, const TapeEntry *e, double theta, const real *x) {
    const Tableau *tableau = tableau_of(w, e);
    real weights[MAX_STAGES], sum = 0;
    polynomials(weights, tableau->dense_rate, MAX_STAGES, tableau->dense_terms, tableau->stages, theta);
    EACH(i, tableau->stages) if (weights[i] != 0) sum += weights[i] * dot(slope_of(w, e, i), x, w->model.states);
    return sum;
}

static void explicit_stages(Workspace *w, TapeEntry *e) {
    const Tableau *tableau = tableau_of(w, e);
    for (count_t i = 1; i < tableau->stages; i++) {
        real *y = i == tableau->fsal ? w->y_next : w->stage;
        combine(w, e, tableau->a + i * tableau->stages, i, y);
        evaluate(w, FIELD, time_at(e, tableau->c[i]), e->row, y, slope_of(w, e, i), saved_of(w, e, i));
    }
}

/* The step size times gamma, the diagonal entry that an ESDIRK's implicit stages share. */
static real h_gamma_of(const Workspace *w, const TapeEntry *e) {
    return (real)(e->t_next - e->t) * tableau_of(w, e)->a[tableau_of(w, e)->stages + 1];
}

typedef struct {
    bool fresh; /* whether the factors are of this step's own Jacobian and size */
    count_t iterations;
} Newton;

typedef enum { GOES_ON, CONVERGED, FAILED } Verdict;

/* On the mean squares of the last two corrections, in units of newton_scale. The first has no `before`. */
static Verdict judge_newton(const Workspace *w, bool fresh, int iteration, real now, real before) {
    if (!isfinite(now)) return FAILED;
    if (now == 0 || (fresh && now <= 1)) return CONVERGED;
    if (w->method.matrix.kept && iteration > 1) { /* old factors can give small corrections far from the root */
        const double rate = sqrt(now / before), left = larger(rate / (1 - rate), LEAST_NEWTON_SHARE);
        if (rate < 1 && now * left * left <= 1) return CONVERGED;
        if (!fresh && rate > 0.5) return now * 1e4 <= 1 ? CONVERGED : FAILED; /* the first is rounding */
    }
    return iteration == NEWTON_ITERATIONS ? FAILED : GOES_ON;
}

/* slope = (stage - base) / h gamma */
static void slope_from_stage(const Workspace *w, real h_gamma, real *slope) {
    const real *stage = w->stage, *base = w->base;
    count_t j = 0;
    for (; j + LANES <= w->model.states; j += LANES) store(slope + j, (load(stage + j) - load(base + j)) / h_gamma);
    for (; j < w->model.states; j++) slope[j] = (stage[j] - base[j]) / h_gamma;
}

/* stage = base + h gamma slope */
static inline void stage_from_slope(const Workspace *w, real h_gamma, const real *slope) {
    real *stage = w->stage;
    const real *base = w->base;
    const count_t n = w->model.states;
    count_t j = 0;
    for (; j + LANES <= n; j += LANES) store(stage + j, load(base + j) + h_gamma * load(slope + j));
    for (; j < n; j++) stage[j] = base[j] + h_gamma * slope[j];
}

/* Solves k = f(base + h gamma k) by simplified Newton, from the guess of its state in w->stage. */
static bool solve_stage(Workspace *w, TapeEntry *e, count_t stage, Newton *newton) {
    const count_t n = w->model.states;
    const real h_gamma = h_gamma_of(w, e);
    real *slope = slope_of(w, e, stage), *correction = w->values, size = 0;
    Verdict verdict = GOES_ON;
    slope_from_stage(w, h_gamma, slope), stage_from_slope(w, h_gamma, slope);
    for (int iteration = 1; verdict == GOES_ON; iteration++) {
        const real before = size;
        evaluate(w, FIELD, time_at(e, tableau_of(w, e)->c[stage]), e->row, w->stage, correction, w->saved);
        add_scaled(correction, -1, slope, n), stage_solve(w, w->linear, false, correction);
        add_scaled(slope, 1, correction, n), stage_from_slope(w, h_gamma, slope);
        size = squared_ratios(h_gamma, correction, w->newton_scale, n) / (real)states_with_tolerance(w);
        verdict = judge_newton(w, newton->fresh, iteration, size, before), newton->iterations++;
    }
    return verdict == CONVERGED;
}

/* With factors that are not fresh, it gives up at the first stage that fails. */
static bool solve_stages(Workspace *w, TapeEntry *e, Newton *newton) {
    const Tableau *tableau = tableau_of(w, e);
    const StageMatrix *matrix = &w->method.matrix;
    bool converged = true;
    copy(w->stage, state_of(e), w->model.states);
    for (count_t i = 1; i < tableau->stages && (converged || newton->fresh); i++) {
        combine(w, e, tableau->a + i * tableau->stages, i, w->base);
        if (matrix->kept) combine(w, e, matrix->predictor + i * tableau->stages, i, w->stage);
        converged &= solve_stage(w, e, i, newton);
        if (w->differentiated) /* the VJP is taken at the converged stage, not at Newton's last evaluation */
            evaluate(w, FIELD, time_at(e, tableau->c[i]), e->row, w->stage, w->values, saved_of(w, e, i));
    }
    return converged;
}

/* Says whether they are fresh, and leaves newton_scale set. */
static bool prepare_factors(Workspace *w, const TapeEntry *e, bool insist) {
    const bool kept = w->method.matrix.kept, fresh = !kept || prepare_kept_factors(w, e, h_gamma_of(w, e), insist);
    set_newton_scale(w, state_of(e));
    if (!kept) take_rows(w, saved_of(w, e, 0), w->linear->matrix), factorise_stage(w, w->linear, h_gamma_of(w, e));
    return fresh;
}

static bool esdirk_stages(Workspace *w, TapeEntry *e) {
    for (bool insist = false;; insist = true) {
        Newton newton = {prepare_factors(w, e, insist), 0};
        const bool converged = solve_stages(w, e, &newton);
        note_use(&w->state->kept.upkeep, newton.iterations);
        if (converged || newton.fresh) return converged;
    }
}

/* First same as last (FSAL): keeps the slope at this step's end as the first of the next. */
static void keep_fsal(Workspace *w, const TapeEntry *e) {
    const count_t stage = tableau_of(w, e)->fsal;
    w->fsal_valid = stage != NONE && e->root == NONE;
    if (!w->fsal_valid) return;
    copy(w->fsal, slope_of(w, e, stage), w->model.states);
    if (w->differentiated) team_copy_reals(w->fsal_saved, saved_of(w, e, stage), w->saved_size);
}

/* Fills in the entry's slopes and w->y_next. False if Newton's corrections did not get below newton_scale. */
static bool take_step(Workspace *w, TapeEntry *e) {
    const Tableau *tableau = tableau_of(w, e);
    bool converged = true;
    if (w->fsal_valid && !tableau->implicit) { /* the Jacobian needs the first stage's saved values */
        copy(slope_of(w, e, 0), w->fsal, w->model.states);
        if (w->differentiated) team_copy_reals(saved_of(w, e, 0), w->fsal_saved, w->saved_size);
    } else {
        evaluate(w, FIELD, e->t, e->row, state_of(e), slope_of(w, e, 0), saved_of(w, e, 0));
    }
    /* A step of no length has nothing to solve. Only a tape has such steps, so they must leave the factors alone. */
    if (tableau->implicit && h_gamma_of(w, e) != 0) converged = esdirk_stages(w, e);
    else explicit_stages(w, e);
    if (tableau->fsal == NONE) combine(w, e, tableau->b, tableau->stages, w->y_next);
    return converged;
}

#endif
