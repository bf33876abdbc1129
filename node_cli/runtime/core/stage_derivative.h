/* The derivative of an implicit stage k = f(base + h gamma k). Its JVP solves with I - h gamma J for that stage's own
   Jacobian, and its VJP with the transpose. See "Large stiff systems" in docs/numerics.md. */
#ifndef CORE_STAGE_DERIVATIVE_H
#define CORE_STAGE_DERIVATIVE_H

#include "stepper.h"

/* The system (I - h gamma J) x = w->right of one stage, or its transpose. */
typedef struct {
    const TapeEntry *e;
    count_t stage;
    bool transposed;
    const LinearSolver *solver;
} StageSystem;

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

/* An adjoint times its state's unit has the loss's unit, and a tangent over it a parameter's reciprocal. States
   without a tolerance are left out. */
static real derivative_norm(const Workspace *w, const StageSystem *s, const real *x) {
    return largest_product(x, s->transposed ? w->newton_scale : w->newton_weights, states_with_tolerance(w));
}

/* Into w->residual, with the stage's exact Jacobian. */
static void take_residual(Workspace *w, const StageSystem *s, const real *x) {
    const count_t n = w->model.states;
    if (s->transposed) {
        clear_padded(w->grad_stage, n);
        evaluate_vjp(w, FIELD, saved_of(w, s->e, s->stage), x, w->grad_stage, false);
    } else {
        copy(w->direction, x, n), evaluate_jvp(w, FIELD, tangent_saved_of(w, s->stage), w->grad_stage, n);
    }
    copy(w->residual, w->right, n), add_scaled(w->residual, -1, x, n);
    add_scaled(w->residual, h_gamma_of(w, s->e), w->grad_stage, n);
}

/* Whether x solves a system that is within rounding of the true one, which is all that any solver can give. */
static bool is_backward_stable(Workspace *w, const StageSystem *s, const real *x) {
    take_residual(w, s, x);
    term_sizes(shape_of(w), w->model.states, s->solver, h_gamma_of(w, s->e), s->transposed, x, w->values);
    const double rounding = w->method.epsilon * derivative_norm(w, s, w->values);
    return derivative_norm(w, s, w->residual) <= BACKWARD_ROUNDINGS * rounding;
}

/* Iterative refinement, until the corrections are at rounding or no longer halve. `fresh` factors are the stage's
   own. Returns the iterations that it took, or 0 if x cannot be trusted. */
static count_t refine(Workspace *w, const StageSystem *s, bool fresh, real *x) {
    const count_t n = w->model.states;
    const double root = sqrt(w->method.epsilon), tolerance = root * sqrt(root);
    copy(x, w->right, n), stage_solve(w, s->solver, s->transposed, x);
    const double size = derivative_norm(w, s, x);
    double before = size;
    for (count_t iterations = 2;; iterations++) {
        take_residual(w, s, x), stage_solve(w, s->solver, s->transposed, w->residual);
        add_scaled(x, 1, w->residual, n);
        const double change = derivative_norm(w, s, w->residual), rate = change / before;
        if (!all_finite(x, n)) return 0;
        if (change <= tolerance * size || (fresh && change * rate <= w->method.epsilon * size)) return iterations;
        if (rate > 0.5 || iterations == MOST_REFINEMENTS) return fresh && is_backward_stable(w, s, x) ? iterations : 0;
        before = change;
    }
}

/* With factors from an earlier stage, for as long as they serve. */
static bool solve_with_kept_factors(Workspace *w, const StageSystem *s, real *x) {
    const StageMatrix *m = &w->method.matrix;
    Upkeep *upkeep = &w->progress.upkeep;
    const bool serves = !is_worn(upkeep) && suits(upkeep, h_gamma_of(w, s->e));
    count_t iterations = serves ? refine(w, s, false, x) : 0;
    if (!iterations) {
        factorise_at_stage(w, s->e, s->stage, s->solver);
        note_factors(upkeep, h_gamma_of(w, s->e), m->jacobian_cost + m->factor_cost);
        iterations = refine(w, s, true, x);
    }
    if (iterations) note_use(upkeep, iterations);
    return iterations != 0;
}

/* Replaces the right-hand side x by the solution, or by NaN if no accurate one was found. */
static void solve_at_stage(Workspace *w, const TapeEntry *e, count_t stage, bool transposed, real *x) {
    const StageMatrix *m = &w->method.matrix;
    /* All rows or columns of a Jacobian share an entry's factors, so there each stage's own are worth making. */
    const bool own_factors = !m->kept || !w->progress.reversing;
    const StageSystem s = {e, stage, transposed, w->linear + (own_factors ? stage : 1)};
    if (h_gamma_of(w, e) == 0) return;
    if (w->factorised_entry != e) {
        set_newton_scale(w, state_of(e));
        if (m->kept && !transposed) EACH(j, w->model.states) w->newton_weights[j] = 1 / w->newton_scale[j];
        for (count_t i = 1; own_factors && i < tableau_of(w, e)->stages; i++)
            factorise_at_stage(w, e, i, w->linear + i);
    }
    w->factorised_entry = e;
    if (!m->kept) {
        stage_solve(w, s.solver, transposed, x);
        return;
    }
    copy(w->right, x, w->model.states);
    if (own_factors ? !refine(w, &s, true, x) : !solve_with_kept_factors(w, &s, x)) EACH(j, w->model.states) x[j] = NAN;
}

#endif
