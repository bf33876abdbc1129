/* The stepper: the stages of one explicit Runge-Kutta or ESDIRK step, its error estimate and its dense
   output. It does not choose the step, nor say whether it is accepted. */
#ifndef CORE_STEPPER_H
#define CORE_STEPPER_H

#include "workspace.h"

/* out = y + h * the weighted sum of the first `count` slopes */
static inline void combine(const Workspace *w, const TapeEntry *e, const real *weights, count_t count,
                           real *out) {
    const real h = (real)(e->t_next - e->t), *y = state_of(e), *slopes = slope_of(w, e, 0);
    count_t j = 0;
    for (; j + LANES <= w->model.states; j += LANES) {
        vec sum = splat(0);
        EACH(i, count) if (weights[i] != 0) sum += weights[i] * load(slopes + i * w->stride + j);
        store(out + j, load(y + j) + h * sum);
    }
    for (; j < w->model.states; j++) {
        real sum = 0;
        EACH(i, count) if (weights[i] != 0) sum += weights[i] * slopes[i * w->stride + j];
        out[j] = y[j] + h * sum;
    }
}

/* The embedded estimate of the local error, per unit of step size. */
static void error_estimate(const Workspace *w, const TapeEntry *e, const real *weights, real *out) {
    EACH(j, w->model.states) {
        real sum = 0;
        EACH(i, tableau_of(w, e)->stages) if (weights[i] != 0) sum += weights[i] * slope_of(w, e, i)[j];
        out[j] = sum;
    }
}

/* The slopes' weights in the dense output at a fraction theta of the step, and in its time derivative. */
typedef struct {
    real value[MAX_STAGES], rate[MAX_STAGES];
} DenseWeights;

static void dense_weights(const Tableau *tableau, double theta, DenseWeights *weights) {
    EACH(i, tableau->stages) {
        const double *coefficients = tableau->dense + i * tableau->dense_terms;
        double value = 0, rate = 0;
        for (count_t power = tableau->dense_terms; power > 0; power--) {
            value = (value + coefficients[power - 1]) * theta;
            rate = rate * theta + (double)power * coefficients[power - 1];
        }
        weights->value[i] = theta == 1 ? tableau->b[i] : (real)value;
        weights->rate[i] = (real)rate;
    }
}

static void dense_output(const Workspace *w, const TapeEntry *e, double theta, real *out) {
    DenseWeights weights;
    dense_weights(tableau_of(w, e), theta, &weights);
    combine(w, e, weights.value, tableau_of(w, e)->stages, out);
}

/* The time derivative of the dense output, dotted with x. */
static real dense_rate_dot(const Workspace *w, const TapeEntry *e, const DenseWeights *weights,
                           const real *x) {
    real sum = 0;
    EACH(i, tableau_of(w, e)->stages)
        if (weights->rate[i] != 0) sum += weights->rate[i] * dot(slope_of(w, e, i), x, w->model.states);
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

/* Factorises I - h gamma J, or its transpose, with the Jacobian at one stage: a VJP gives each row. */
static void factorise_stage(Workspace *w, const TapeEntry *e, count_t stage, bool transposed) {
    const count_t n = w->model.states;
    const real h_gamma = h_gamma_of(w, e);
    real *matrix = w->linear[stage].matrix;
    EACH(i, n) {
        clear_padded(w->values, n), clear_padded(w->grad_stage, n);
        w->values[i] = 1;
        evaluate_vjp(w, FIELD, saved_of(w, e, stage), w->values, w->grad_stage, false);
        EACH(j, n) matrix[transposed ? j * n + i : i * n + j] = (real)(i == j) - h_gamma * w->grad_stage[j];
    }
    set_newton_scale(w, e);
    EACH(i, n) { /* a row has its state's unit, or in the transpose the inverse of that */
        const real unit = w->newton_scale[i];
        w->values[i] = transposed && isfinite(unit) ? unit : 1 / unit;
    }
    factorise(w->linear + stage, w->values);
}

/* Solves k = f(base + h gamma k) by simplified Newton, from the previous stage's state in w->stage. */
static bool newton(Workspace *w, TapeEntry *e, count_t stage) {
    const count_t n = w->model.states;
    const real h_gamma = h_gamma_of(w, e), *previous = slope_of(w, e, stage - 1);
    real *slope = slope_of(w, e, stage), *correction = w->values, sum_of_squares = INFINITY;
    count_t counted = 0;
    EACH(j, n) slope[j] = h_gamma == 0 ? previous[j] : (w->stage[j] - w->base[j]) / h_gamma;
    EACH(j, n) counted += isfinite(w->newton_scale[j]) != 0;
    for (int iteration = 0;; iteration++) {
        EACH(j, n) w->stage[j] = w->base[j] + h_gamma * slope[j];
        if (sum_of_squares <= (real)counted) return true;
        if (iteration == NEWTON_ITERATIONS || (iteration && !isfinite(sum_of_squares))) return false;
        evaluate(w, FIELD, time_at(e, tableau_of(w, e)->c[stage]), e->row, w->stage, correction, w->saved);
        add_scaled(correction, -1, slope, n);
        linear_solve(w->linear, correction);
        add_scaled(slope, 1, correction, n);
        EACH(j, n) correction[j] *= h_gamma / w->newton_scale[j];
        sum_of_squares = dot(correction, correction, n);
    }
}

static bool esdirk_stages(Workspace *w, TapeEntry *e) {
    const Tableau *tableau = tableau_of(w, e);
    bool converged = true;
    factorise_stage(w, e, 0, false);
    copy(w->stage, state_of(e), w->model.states);
    for (count_t i = 1; i < tableau->stages; i++) {
        combine(w, e, tableau->a + i * tableau->stages, i, w->base);
        converged &= newton(w, e, i);
        if (w->recording) /* the VJP is taken at the converged stage, not at Newton's last evaluation */
            evaluate(w, FIELD, time_at(e, tableau->c[i]), e->row, w->stage, w->values, saved_of(w, e, i));
    }
    return converged;
}

/* First same as last (FSAL): keeps the slope at this step's end as the first of the next. */
static void keep_fsal(Workspace *w, const TapeEntry *e) {
    const count_t stage = tableau_of(w, e)->fsal;
    w->fsal_valid = stage != NONE && e->root == NONE;
    if (!w->fsal_valid) return;
    copy(w->fsal, slope_of(w, e, stage), w->model.states);
    if (w->recording) team_copy_reals(w->fsal_saved, saved_of(w, e, stage), w->saved_size);
}

/* Fills in the entry's slopes and w->y_next. False if Newton's corrections did not get below newton_scale. */
static bool take_step(Workspace *w, TapeEntry *e) {
    const Tableau *tableau = tableau_of(w, e);
    bool converged = true;
    if (w->fsal_valid && !tableau->implicit) { /* the Jacobian needs the first stage's saved values */
        copy(slope_of(w, e, 0), w->fsal, w->model.states);
        if (w->recording) team_copy_reals(saved_of(w, e, 0), w->fsal_saved, w->saved_size);
    } else {
        evaluate(w, FIELD, e->t, e->row, state_of(e), slope_of(w, e, 0), saved_of(w, e, 0));
    }
    if (tableau->implicit) converged = esdirk_stages(w, e);
    else explicit_stages(w, e);
    if (tableau->fsal == NONE) combine(w, e, tableau->b, tableau->stages, w->y_next);
    return converged;
}

#endif
