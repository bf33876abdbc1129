/* The VJP of an implicit stage k = f(base + h gamma k), which solves with (I - h gamma J)' for that stage's own
   Jacobian. See "Large stiff systems" in docs/numerics.md. */
#ifndef CORE_STAGE_ADJOINT_H
#define CORE_STAGE_ADJOINT_H

#include "stepper.h"

static void factorise_at_stage(Workspace *w, const TapeEntry *e, count_t stage, const LinearSolver *solver) {
    const Tableau *tableau = tableau_of(w, e);
    if (w->method.matrix.kept) {
        combine(w, e, tableau->a + stage * tableau->stages, stage + 1, w->stage);
        take_jacobian(w, time_at(e, tableau->c[stage]), e->row, w->stage, solver);
    } else {
        take_rows(w, saved_of(w, e, stage), solver->matrix);
    }
    factorise_stage(w, solver, h_gamma_of(w, e));
}

/* An adjoint times its state's unit has the loss's unit. States without a tolerance are left out. */
static real adjoint_norm(const Workspace *w, const real *x) {
    return largest_product(x, w->newton_scale, states_with_tolerance(w));
}

/* w->residual = right - (I - h gamma J)' x, with the stage's exact Jacobian. */
static void take_residual(Workspace *w, const TapeEntry *e, count_t stage, const real *x) {
    const count_t n = w->model.states;
    clear_padded(w->grad_stage, n);
    evaluate_vjp(w, FIELD, saved_of(w, e, stage), x, w->grad_stage, false);
    copy(w->residual, w->right, n), add_scaled(w->residual, -1, x, n);
    add_scaled(w->residual, h_gamma_of(w, e), w->grad_stage, n);
}

/* Whether x solves a system that is within rounding of the true one, which is all that any solver can give. */
static bool is_backward_stable(Workspace *w, const TapeEntry *e, count_t stage, const LinearSolver *solver,
                               const real *x) {
    take_residual(w, e, stage, x);
    transposed_term_sizes(shape_of(w), w->model.states, solver, h_gamma_of(w, e), x, w->values);
    return adjoint_norm(w, w->residual) <= BACKWARD_ROUNDINGS * w->method.epsilon * adjoint_norm(w, w->values);
}

/* Iterative refinement for w->right, until the corrections are at rounding or no longer halve. `fresh` factors
   are the stage's own. Returns the iterations that it took, or 0 if x cannot be trusted. */
static count_t refine(Workspace *w, const TapeEntry *e, count_t stage, const LinearSolver *solver, bool fresh,
                      real *x) {
    const count_t n = w->model.states;
    const double root = sqrt(w->method.epsilon), tolerance = root * sqrt(root);
    copy(x, w->right, n), stage_solve(w, solver, true, x);
    const double size = adjoint_norm(w, x);
    double before = size;
    for (count_t iterations = 2;; iterations++) {
        take_residual(w, e, stage, x), stage_solve(w, solver, true, w->residual);
        add_scaled(x, 1, w->residual, n);
        const double change = adjoint_norm(w, w->residual), rate = change / before;
        if (!all_finite(x, n)) return 0;
        if (change <= tolerance * size || (fresh && change * rate <= w->method.epsilon * size)) return iterations;
        if (rate > 0.5 || iterations == MOST_REFINEMENTS)
            return fresh && is_backward_stable(w, e, stage, solver, x) ? iterations : 0;
        before = change;
    }
}

/* With factors from an earlier stage, for as long as they serve. */
static bool solve_with_kept_factors(Workspace *w, const TapeEntry *e, count_t stage, real *x) {
    const StageMatrix *m = &w->method.matrix;
    const LinearSolver *solver = w->linear + 1;
    Upkeep *upkeep = &w->progress.upkeep;
    const bool serves = !is_worn(upkeep) && suits(upkeep, h_gamma_of(w, e));
    count_t iterations = serves ? refine(w, e, stage, solver, false, x) : 0;
    if (!iterations) {
        factorise_at_stage(w, e, stage, solver);
        note_factors(upkeep, h_gamma_of(w, e), m->jacobian_cost + m->factor_cost);
        iterations = refine(w, e, stage, solver, true, x);
    }
    if (iterations) note_use(upkeep, iterations);
    return iterations != 0;
}

/* Replaces the slope's cotangent x by the solution, or by NaN if no accurate one was found. */
static void implicit_stage_vjp(Workspace *w, const TapeEntry *e, count_t stage, real *x) {
    const StageMatrix *m = &w->method.matrix;
    /* All rows of a Jacobian share an entry's factors, so there each stage's own are worth making. */
    const bool own_factors = !m->kept || !w->progress.reversing;
    if (h_gamma_of(w, e) == 0) return;
    if (w->factorised_entry != e) {
        set_newton_scale(w, state_of(e));
        for (count_t i = 1; own_factors && i < tableau_of(w, e)->stages; i++)
            factorise_at_stage(w, e, i, w->linear + i);
    }
    w->factorised_entry = e;
    if (!m->kept) {
        stage_solve(w, w->linear + stage, true, x);
        return;
    }
    copy(w->right, x, w->model.states);
    if (own_factors ? !refine(w, e, stage, w->linear + stage, true, x) : !solve_with_kept_factors(w, e, stage, x))
        EACH(j, w->model.states) x[j] = NAN;
}

#endif
