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
        evaluate_vjp(w, coloured ? w->method.matrix.sparse_field : (count_t)FIELD, saved, w->values, w->grad_stage, false);
        if (coloured) scatter_probe(probes, probe, w->grad_stage, matrix);
        else copy_state(matrix + probe * n, w->grad_stage, n);
    }
}

/* A column with many entries would need as many colours, so it is a forward difference instead. That only
   slows the iterations a little, since their residuals are exact. `slope` is the field's at y. */
static void take_columns(Workspace *w, double t, count_t row, real *y, const real *slope, real *matrix) {
    const Probes *probes = &w->method.matrix.probes;
    const count_t n = w->model.states;
    const real root = (real)sqrt(w->method.epsilon);
    for (count_t probe = probes->colours; probe < probes->colours + probes->differences; probe++) {
        const int j = probes->seeds[probes->seed_starts[probe]];
        const real before = y[j], least = (real)(w->newton_scale[j] / w->method.newton_tolerance);
        y[j] += (real)larger(root * fabs(before), isfinite(least) ? least : root);
        evaluate(w, FIELD, t, row, y, w->values, w->saved);
        add_scaled(w->values, -1, slope, n), set_scaled(w->values, 1 / (y[j] - before), w->values, n);
        scatter_probe(probes, probe, w->values, matrix), y[j] = before;
    }
}

/* Evenly spread over [-1, 1), with no pattern that a model would share. */
static inline real scrambled(count_t index) {
    unsigned long long bits = (unsigned long long)(index + 1) * 0x9e3779b97f4a7c15ull;
    EACH(round, 2) bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9ull;
    return (real)(bits >> 40) / (1 << 23) - 1;
}

/* What the sparse matrix leaves of the Jacobian, E, has a low rank. So its products with as many scrambled vectors
   span its rows (Halko, Martinsson and Tropp). This leaves an orthonormal basis in term.v, in each state's unit. */
static void span_low_rank_rows(Workspace *w, const LinearSolver *solver) {
    const count_t n = w->model.states, controlled = states_with_tolerance(w);
    EACH(k, shape_of(w)->rank) {
        real *v = solver->term.v + k * n;
        clear_padded(w->values, n), clear_padded(w->grad_stage, n);
        EACH(j, controlled) w->values[j] = scrambled(k * n + j) / w->newton_scale[j];
        evaluate_vjp(w, FIELD, w->saved, w->values, w->grad_stage, false);
        subtract_sparse_product(shape_of(w), n, solver->matrix, true, w->values, w->grad_stage);
        EACH(j, n) v[j] = j < controlled ? w->grad_stage[j] * w->newton_scale[j] : 0;
        orthonormalise(solver->term.v, n, k);
    }
}

/* E = (E Q) Q' for that basis Q. Each column of E Q is a central difference, since it may cancel most of the sparse
   part. A state that this would carry past zero is moved away from it first. w->saved must be those at y. */
static void take_low_rank(Workspace *w, double t, count_t row, const real *y, const LinearSolver *solver) {
    const Method *m = &w->method;
    const count_t n = w->model.states, controlled = states_with_tolerance(w);
    const double share = pow(m->epsilon, 1.0 / 3);
    real *above = w->grad_stage, *below = w->residual;
    double reach = 1 / m->newton_tolerance; /* in units: the tolerance, or that share of the largest state */
    EACH(j, controlled) reach = larger(reach, share * fabs(y[j]) / w->newton_scale[j]);
    span_low_rank_rows(w, solver);
    EACH(k, shape_of(w)->rank) {
        real *u = solver->term.u + k * n, *v = solver->term.v + k * n, most = 0;
        EACH(j, n) most = (real)larger(most, fabs(v[j]));
        EACH(j, n) {
            const real half = v[j] != 0 ? (real)reach * (v[j] / most) * w->newton_scale[j] : 0;
            const real middle = fabs(y[j]) > fabs(half) ? y[j] : y[j] + (y[j] < 0 ? -fabs(half) : fabs(half));
            above[j] = middle + half, below[j] = middle - half;
        }
        evaluate(w, FIELD, t, row, above, w->values, w->saved), copy(u, w->values, n);
        evaluate(w, FIELD, t, row, below, w->values, w->saved), add_scaled(u, -1, w->values, n);
        add_scaled(above, -1, below, n), subtract_sparse_product(shape_of(w), n, solver->matrix, false, above, u);
        set_scaled(u, most / (real)(2 * reach), u, n);
        EACH(j, controlled) v[j] /= w->newton_scale[j];
    }
}

/* Of a system whose factors are kept, at y, which is the same afterwards. w->newton_scale must be set. */
static void take_jacobian(Workspace *w, double t, count_t row, real *y, const LinearSolver *solver) {
    real *slope = w->residual;
    evaluate(w, w->method.matrix.sparse_field, t, row, y, slope, w->saved);
    take_rows(w, w->saved, solver->matrix), take_columns(w, t, row, y, slope, solver->matrix);
    if (!shape_of(w)->rank) return;
    evaluate(w, FIELD, t, row, y, slope, w->saved), take_low_rank(w, t, row, y, solver);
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
    if (with_jacobian) take_jacobian(w, kept->t, kept->row, w->kept_y, w->linear);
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
