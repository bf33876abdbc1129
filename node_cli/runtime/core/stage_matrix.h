/* The matrix I - h gamma J of implicit stages: its Jacobian, from VJPs, and the factors that Newton's method keeps
   from step to step. See "Large stiff systems" in docs/numerics.md. */
#ifndef CORE_STAGE_MATRIX_H
#define CORE_STAGE_MATRIX_H

#include "workspace.h"

static inline const Elimination *shape_of(const Workspace *w) { return &w->method.matrix.shape; }

static inline void stage_solve(const Workspace *w, const LinearSolver *solver, bool transposed, real *x) {
    linear_solve(shape_of(w), w->model.states, solver, transposed, x, &w->linear_scratch);
}

static inline void scatter_probe(const Probes *probes, count_t probe, const real *found, real *matrix) {
    for (int i = probes->entry_starts[probe]; i < probes->entry_starts[probe + 1]; i++)
        matrix[probes->positions[i]] = found[probes->elements[i]];
}

/* Each VJP gives all the rows of one colour. Without colours, it gives one row of a dense matrix. */
static void take_rows(Workspace *w, const real *saved, real *matrix) {
    const Probes *probes = &w->method.matrix.probes;
    const count_t n = w->model.states;
    const bool coloured = w->method.matrix.kept && probes->colours;
    EACH(probe, coloured ? probes->colours : n) {
        clear_padded(w->values, n), clear_padded(w->grad_stage, n);
        if (coloured)
            for (int i = probes->seed_starts[probe]; i < probes->seed_starts[probe + 1]; i++)
                w->values[probes->seeds[i]] = 1;
        else w->values[probe] = 1;
        evaluate_vjp(w, FIELD, saved, w->values, w->grad_stage, false);
        if (coloured) scatter_probe(probes, probe, w->grad_stage, matrix);
        else copy_state(matrix + probe * n, w->grad_stage, n);
    }
}

/* A column with many entries would need as many colours, so it is a forward difference instead. That only
   slows the iterations a little, since their residuals are exact. `y` may be w->stage. */
static void take_columns(Workspace *w, double t, count_t row, const real *y, real *matrix) {
    const Probes *probes = &w->method.matrix.probes;
    const count_t n = w->model.states;
    const real root = (real)sqrt(w->method.epsilon);
    real *moved = w->stage, *slope = w->grad_stage;
    if (y != moved) copy(moved, y, n);
    evaluate(w, FIELD, t, row, moved, slope, w->saved);
    for (count_t probe = probes->colours; probe < probes->colours + probes->differences; probe++) {
        const int j = probes->seeds[probes->seed_starts[probe]];
        const real before = moved[j], least = (real)(w->newton_scale[j] / w->method.newton_tolerance);
        moved[j] += (real)larger(root * fabs(before), isfinite(least) ? least : root);
        evaluate(w, FIELD, t, row, moved, w->values, w->saved);
        add_scaled(w->values, -1, slope, n), set_scaled(w->values, 1 / (moved[j] - before), w->values, n);
        scatter_probe(probes, probe, w->values, matrix), moved[j] = before;
    }
}

/* w->newton_scale must be set: it is each row's unit. */
static void factorise_stage(Workspace *w, const LinearSolver *solver, real h_gamma) {
    if (!shape_of(w)->sparse) EACH(i, w->model.states) w->values[i] = 1 / w->newton_scale[i];
    w->linear_scratch.weights = w->values;
    factorise(shape_of(w), w->model.states, solver, h_gamma, (real)sqrt(w->method.epsilon), &w->linear_scratch);
}

/* Makes Newton's factors from what the integrator's state says of them, so a checkpoint gives the same bits. */
static void make_kept_factors(Workspace *w, bool with_jacobian) {
    const KeptJacobian *kept = &w->state->kept;
    set_newton_scale(w, w->kept_y);
    if (with_jacobian) {
        evaluate(w, FIELD, kept->t, kept->row, w->kept_y, w->values, w->saved);
        take_rows(w, w->saved, w->linear->matrix);
        if (w->method.matrix.probes.differences) take_columns(w, kept->t, kept->row, w->kept_y, w->linear->matrix);
    }
    factorise_stage(w, w->linear, (real)kept->upkeep.h_gamma);
    w->factors_lost = false;
}

/* Says whether the factors are now those of this very step, so that no others would do better. */
static bool prepare_kept_factors(Workspace *w, const TapeEntry *e, real h_gamma, bool insist) {
    const StageMatrix *m = &w->method.matrix;
    KeptJacobian *kept = &w->state->kept;
    const bool current = kept->upkeep.uses && kept->t == e->t;
    const bool worn = insist || is_worn(&kept->upkeep), serves = !worn && suits(&kept->upkeep, h_gamma);
    /* For a new step size alone, a Jacobian that costs more than its factors is kept. */
    const bool renew = !current && (worn || (!serves && (m->jacobian_cost <= m->factor_cost ||
                                                         w->state->accepted - kept->step >= MOST_FACTOR_USES)));
    if (renew) {
        kept->t = e->t, kept->row = e->row, kept->step = w->state->accepted;
        copy(w->kept_y, state_of(e), w->model.states);
    }
    if (!serves) note_factors(&kept->upkeep, h_gamma, m->factor_cost + m->jacobian_cost);
    if (!serves || w->factors_lost) make_kept_factors(w, renew || w->factors_lost);
    return !serves && (renew || current);
}

#endif
