/* Step control for derivatives. A solution at rest shows the controller nothing, though its derivative follows the
   dynamics. So a solve that is differentiated also carries a perturbation, p' = J' p, through its stages, and its
   error counts too. See "Steps for the derivative" in docs/numerics.md.

   It is a cotangent, so its size in a state is its value times that state's tolerance. During a step, grad_slopes
   holds its slopes and cotangent its own tolerance: no sweep is in progress then. */
#ifndef CORE_PERTURBATION_H
#define CORE_PERTURBATION_H

#include "stepper.h"

static inline double unit_of(const Workspace *w, count_t j) {
    return tolerance_at(&w->method.control, j, fabs(w->y[j]));
}

static inline double perturbed_size(const Workspace *w, count_t j) { return fabs(w->perturbation[j]) * unit_of(w, j); }

/* Of either sign, and from a half to one in size. */
static inline real seed_of(const Workspace *w, count_t j) {
    const real x = scrambled(w->state->accepted * states_with_tolerance(w) + j);
    return (real)((x + (x < 0 ? -1 : 1)) / (2 * unit_of(w, j)));
}

static bool is_at_rest(const Workspace *w, const TapeEntry *e, count_t j) {
    const double left = w->trajectory.points[w->trajectory.point_count - 1].time - e->t;
    return fabs(slope_of(w, e, 0)[j]) * left * w->method.perturbation_rtol < AT_REST * unit_of(w, j);
}

/* In the states at rest; and at an explicit start in all, since such steps need not damp a mode that they miss. */
static void seed_perturbation(Workspace *w, const TapeEntry *e) {
    const bool all = !w->state->accepted && !tableau_of(w, e)->implicit;
    EACH(j, states_with_tolerance(w))
        if (perturbed_size(w, j) < 0.25 && (all || is_at_rest(w, e, j)))
            w->perturbation[j] = seed_of(w, j), w->state->perturbation.safe_h = 0;
}

/* Implicit steps keep it to the states that are still at rest. In the others it would chase fast modes for nothing. */
static bool perturbation_is_due(Workspace *w, const TapeEntry *e) {
    Perturbation *p = &w->state->perturbation;
    if (p->jumped) seed_perturbation(w, e), p->jumped = false;
    if (!p->watched && e->t_next - e->t <= p->safe_h && ++p->skipped <= MOST_UNPERTURBED_STEPS) return false;
    if (!tableau_of(w, e)->implicit) return true;
    EACH(j, states_with_tolerance(w)) if (!is_at_rest(w, e, j)) w->perturbation[j] = 0;
    return !all_zero(w->perturbation, states_with_tolerance(w));
}

static void confine(const Workspace *w, const TapeEntry *e, real *x) {
    if (tableau_of(w, e)->implicit) EACH(j, w->model.states) if (w->perturbation[j] == 0) x[j] = 0;
}

static void combine_perturbed(Workspace *w, const TapeEntry *e, const real *weights, count_t count, real *out) {
    const real h = (real)(e->t_next - e->t);
    for (count_t j = 0; j < w->model.states; j += LANES)
        store(out + j, load(w->perturbation + j) + h * vector_of_sum(weights, count, w->grad_slopes + j, w->stride));
}

/* At w->stage, by the Jacobian of one of the step's stages. */
static void perturbed_slope(Workspace *w, const TapeEntry *e, count_t stage, real *out) {
    clear_padded(out, w->model.states), evaluate_vjp(w, FIELD, saved_of(w, e, stage), w->stage, out, false);
    confine(w, e, out);
}

/* As solve_stage does, with the transpose of Newton's factors. */
static bool solve_perturbed_stage(Workspace *w, const TapeEntry *e, count_t stage) {
    const count_t n = w->model.states, controlled = states_with_tolerance(w);
    const real h_gamma = h_gamma_of(w, e), factor = h_gamma / (real)w->method.newton_tolerance;
    real *slope = w->grad_slopes + stage * w->stride, *correction = w->values;
    clear_padded(slope, n), slope_from_stage(w, h_gamma, slope), stage_from_slope(w, h_gamma, slope);
    EACH(iteration, w->method.matrix.kept ? MOST_REFINEMENTS : NEWTON_ITERATIONS) {
        perturbed_slope(w, e, stage, correction);
        add_scaled(correction, -1, slope, n), stage_solve(w, w->linear, true, correction), confine(w, e, correction);
        add_scaled(slope, 1, correction, n), stage_from_slope(w, h_gamma, slope);
        if (squared_ratios(factor, correction, w->cotangent, controlled) <= (real)controlled) return true;
    }
    return false;
}

/* False if an implicit stage did not converge. A push shows an explicit step any mode
   for which it is unstable. At that limit there is none, since it could cancel the growth that the derivative has. */
static bool perturbed_stages(Workspace *w, const TapeEntry *e) {
    const Tableau *tableau = tableau_of(w, e);
    const double rtol = w->method.perturbation_rtol;
    const double push = tableau->implicit || w->state->perturbation.watched ? 0 : PUSH * rtol;
    EACH(j, states_with_tolerance(w)) {
        w->perturbation[j] += (real)push * seed_of(w, j);
        w->cotangent[j] = (real)(rtol * (1 + perturbed_size(w, j)) / unit_of(w, j));
    }
    copy_state(w->stage, w->perturbation, w->model.states);
    EACH(i, tableau->stages) {
        const bool implicit = tableau->implicit && i;
        combine_perturbed(w, e, tableau->a + i * tableau->stages, i, implicit ? w->base : w->stage);
        if (!implicit) perturbed_slope(w, e, i, w->grad_slopes + i * w->stride);
        else if (!solve_perturbed_stage(w, e, i)) return false;
    }
    return true;
}

/* The largest square of h times a weighted sum of its slopes, over its tolerance. NaN if that is not finite. */
static double perturbed_square(Workspace *w, const TapeEntry *e, const real *weights) {
    const count_t stages = tableau_of(w, e)->stages;
    double most = 0;
    for (count_t j = 0; j < w->model.states; j += LANES)
        store(w->values + j, vector_of_sum(weights, stages, w->grad_slopes + j, w->stride));
    EACH(j, states_with_tolerance(w)) most = larger(most, fabs(w->values[j] / (double)w->cotangent[j]));
    most *= e->t_next - e->t;
    return all_finite(w->values, states_with_tolerance(w)) ? most * most : NAN;
}

static void advance_perturbation(Workspace *w, const TapeEntry *e) {
    const count_t n = states_with_tolerance(w);
    double most = 0;
    combine_perturbed(w, e, tableau_of(w, e)->b, tableau_of(w, e)->stages, w->stage);
    copy(w->perturbation, w->stage, n);
    EACH(j, n) most = larger(most, perturbed_size(w, j));
    if (most > LARGEST_PERTURBATION) set_scaled(w->perturbation, (real)(1 / most), w->perturbation, n);
}

/* In units of its tolerance; and it goes on to the step's end if that is met. It is zero where the Jacobian is not
   finite or no step will do, as at the root of a power: the solve must not fail for that. */
static double perturbation_error(Workspace *w, const TapeEntry *e, double own, double shortest) {
    const Tableau *tableau = tableau_of(w, e);
    Perturbation *p = &w->state->perturbation;
    const double h = e->t_next - e->t;
    double error = perturbed_stages(w, e) ? perturbed_square(w, e, tableau->error) : NAN;
    if (tableau->coarse_error) error = blended(error, perturbed_square(w, e, tableau->coarse_error));
    error = sqrt(error), p->skipped = 0;
    if (own < UNSEEN * error) error *= 10;
    p->watched = !tableau->implicit && error > larger(own, SAFE_ERROR) ? WATCHED_STEPS : largest(p->watched - 1, 0);
    if (isnan(error) || (error > 1 && (p->refusals >= MOST_REFUSALS || h < 1e3 * shortest))) {
        p->refusals = 0, p->safe_h = h;
        return 0;
    }
    const double room = smaller(pow(SAFE_ERROR / error, 1 / (double)tableau->error_order), MOST_SAFE_GROWTH);
    p->refusals = error > 1 ? p->refusals + 1 : 0, p->safe_h = error > SAFE_ERROR ? 0 : h * room;
    if (error <= 1) advance_perturbation(w, e);
    return error;
}

#endif
