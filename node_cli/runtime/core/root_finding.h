/* Event location: the first zero of each condition on a step's dense output. See "Finding events" in
   docs/numerics.md. */
#ifndef CORE_ROOT_FINDING_H
#define CORE_ROOT_FINDING_H

#include "stepper.h"

typedef struct {
    double theta, value;
} ConditionValue;

static const real *conditions_at(Workspace *w, const TapeEntry *e, double theta) {
    dense_output(w, e, theta, w->stage);
    evaluate(w, CONDITIONS, time_at(e, theta), e->row, w->stage, w->values, w->saved);
    return w->values;
}

/* One condition's time derivative along the dense output. It leaves its unit cotangent and saved values. */
static real condition_rate(Workspace *w, const TapeEntry *e, count_t which, double theta) {
    conditions_at(w, e, theta);
    clear_padded(w->cotangent, w->model.conditions), clear_padded(w->grad_stage, w->model.states);
    w->cotangent[which] = 1;
    const real partial = evaluate_vjp(w, CONDITIONS, w->saved, w->cotangent, w->grad_stage, false).t;
    if (theta != 0) return partial + dense_rate_dot(w, e, theta, w->grad_stage);
    /* The first slope itself, so that a state at rest has a rate of exactly zero. */
    return partial + dot(slope_of(w, e, 0), w->grad_stage, w->model.states);
}

static double horner(const double *c, int terms, double x) {
    double value = 0;
    while (terms--) value = value * x + c[terms];
    return value;
}

/* Replaces the `count` extrema of a polynomial by its zeros in (-1, 1), by bisection between them. */
static int zeros_between(const double *c, int terms, double *points, int count) {
    double edges[CROSSING_NODES + 1] = {-1};
    int found = 0;
    EACH(i, count) edges[i + 1] = points[i];
    edges[count + 1] = 1;
    EACH(piece, count + 1) {
        double a = edges[piece], b = edges[piece + 1];
        const bool negative = horner(c, terms, a) < 0;
        if (negative == (horner(c, terms, b) < 0)) continue;
        EACH(halving, 52) *((horner(c, terms, (a + b) / 2) < 0) == negative ? &a : &b) = (a + b) / 2;
        points[found++] = (a + b) / 2;
    }
    return found;
}

/* A polynomial's extrema in (-1, 1), in order. Each derivative's zeros bracket those of the one before. */
static int extrema(const double *powers, double *points) {
    double bending = 0;
    int count = 0;
    for (int i = 2; i < CROSSING_NODES; i++) bending += i * fabs(powers[i]);
    if (fabs(powers[1]) > bending) return 0; /* its derivative keeps the sign of its constant term */
    for (int order = CROSSING_NODES - 2; order > 0; order--) {
        double c[CROSSING_NODES];
        EACH(i, CROSSING_NODES) c[i] = powers[i];
        EACH(k, order) EACH(i, CROSSING_NODES - 1 - k) c[i] = (double)(i + 1) * c[i + 1];
        count = zeros_between(c, CROSSING_NODES - order, points, count);
    }
    return count;
}

static void transform(const double *matrix, const double *values, double *out) {
    EACH(i, CROSSING_NODES) {
        out[i] = 0;
        EACH(j, CROSSING_NODES) out[i] += matrix[i * CROSSING_NODES + j] * values[j];
    }
}

/* A Chebyshev series has no zero if its constant term outweighs the rest; 1.5 allows for its own error. */
static bool may_cross(const double *values) {
    double series[CROSSING_NODES], variation = 0;
    transform(TO_CHEBYSHEV, values, series);
    for (int i = 1; i < CROSSING_NODES; i++) variation += fabs(series[i]);
    return fabs(series[0]) <= 1.5 * variation;
}

/* The Illinois method. It returns the later end of the bracket, where the sign has already changed. */
static double refine_root(Workspace *w, const TapeEntry *e, count_t which, double level, ConditionValue a,
                          ConditionValue b) {
    int last_moved = 0;
    for (int i = 0; i < ROOT_ITERATIONS && b.value != 0 && a.theta < b.theta * (1 - 4 * w->method.epsilon);
         i++) {
        double theta = b.theta - b.value * (b.theta - a.theta) / (b.value - a.value);
        if (!(theta > a.theta && theta < b.theta)) theta = (a.theta + b.theta) / 2;
        const ConditionValue found = {theta, conditions_at(w, e, theta)[which] - level};
        const int moved = (a.value < 0 ? found.value < 0 : found.value > 0) ? -1 : 1;
        *(moved < 0 ? &a : &b) = found;
        if (moved == last_moved) (moved < 0 ? &b : &a)->value /= 2;
        last_moved = moved;
    }
    return b.theta;
}

static count_t direction_of(const Workspace *w, count_t which) {
    return w->model.event[w->model.event_of_condition[which]].direction;
}

/* Looks for a change of sign among the nodes and the extrema of the polynomial through them. The nodes lie
   in the first `span` of the step. */
static double first_root(Workspace *w, const TapeEntry *e, count_t which, const double *values, double level,
                         double span) {
    const count_t direction = direction_of(w, which);
    double powers[CROSSING_NODES], turns[CROSSING_NODES];
    transform(TO_POWERS, values, powers);
    const int count = extrema(powers, turns);
    ConditionValue a = {0, values[0]};
    for (int node = 1, turn = 0; node < CROSSING_NODES;) {
        ConditionValue b = {span * NODES[node], values[node]};
        if (turn < count && (turns[turn] + 1) / 2 < NODES[node]) {
            b.theta = span * (turns[turn++] + 1) / 2;
            b.value = conditions_at(w, e, b.theta)[which] - level;
        } else {
            node++;
        }
        const bool rises = a.value < 0 && b.value >= 0, falls = a.value > 0 && b.value <= 0;
        if ((rises && direction >= 0) || (falls && direction <= 0))
            return refine_root(w, e, which, level, a, b);
        a = b;
    }
    return INFINITY;
}

/* A condition that starts on its surface is measured from its starting value, so leaving is no crossing.
   A guard has no such grace: it fires whenever it is not above zero. */
static double find_root(Workspace *w, const TapeEntry *e, count_t which, double span) {
    ConditionState *c = w->conditions + which;
    double *values = w->node_values + which * CROSSING_NODES, amplitude = 0;
    const bool guard = direction_of(w, which) == GUARD;
    const bool on_surface = !guard && fabs(values[0]) <= c->surface_band;
    const double level = on_surface ? values[0] : 0;
    if (!on_surface) c->surface_band = c->far_side = 0;
    EACH(i, CROSSING_NODES) amplitude = larger(amplitude, fabs(values[i] -= level));
    if (fabs(values[CROSSING_NODES - 1]) <= w->method.same_time * amplitude) values[CROSSING_NODES - 1] = 0;
    w->amplitudes[which] = amplitude;
    if (guard && values[0] <= 0) return 0;
    if (!(amplitude > 0 && isfinite(amplitude) && may_cross(values))) return INFINITY;
    return first_root(w, e, which, values, level, span);
}

static void sample_conditions(Workspace *w, const TapeEntry *e, double span, bool guards_only) {
    EACH(node, CROSSING_NODES) {
        const real *values = conditions_at(w, e, span * NODES[node]);
        EACH(which, w->model.conditions) if (!guards_only || direction_of(w, which) == GUARD)
            w->node_values[which * CROSSING_NODES + node] = values[which];
    }
}

/* Sets w->roots to each condition's first root, as a fraction of the step or infinity. Returns the least.
   A long step can hide a guard's root among many, so the part before the first root is searched again. */
static double find_roots(Workspace *w, const TapeEntry *e) {
    double first = INFINITY;
    sample_conditions(w, e, 1, false);
    EACH(which, w->model.conditions) first = smaller(first, w->roots[which] = find_root(w, e, which, 1));
    const double span = first;
    bool sampled = false;
    EACH(which, w->model.conditions) {
        if (direction_of(w, which) != GUARD || !(span > 0 && w->roots[which] > span)) continue;
        if (!sampled) sample_conditions(w, e, span, true);
        sampled = true;
        w->roots[which] = smaller(w->roots[which], find_root(w, e, which, span));
        first = smaller(first, w->roots[which]);
    }
    return first;
}

/* A bounce that is too low to resolve shows no change of sign. The trajectory has penetrated the surface if
   its event reversed or stopped it, and it moves monotonically to the far side all the same. */
static bool has_penetrated(Workspace *w, const TapeEntry *e, count_t which) {
    ConditionState *c = w->conditions + which;
    const double *values = w->node_values + which * CROSSING_NODES;
    const bool just_fired = c->last_firing == e->t, constant = w->amplitudes[which] == 0;
    if (c->far_side != 0 && just_fired && !(condition_rate(w, e, which, 0) * c->far_side <= 0))
        c->far_side = 0; /* the event let it pass */
    if (c->far_side != 0 && constant && condition_rate(w, e, which, 1) == 0)
        c->far_side = 0; /* a mode holds it still, and may release it to either side */
    if (c->far_side == 0 || constant) return false;
    /* A bounce's height goes as its duration squared, so this one is below the step's rounding. */
    if (!isinf(w->roots[which])) return just_fired && w->roots[which] <= sqrt(w->method.epsilon);
    EACH(i, CROSSING_NODES - 1) if (!((values[i + 1] - values[i]) * c->far_side >= 0)) return false;
    return true;
}

/* Records on which side, and how near to zero, a condition is at the root that ends this step. */
static void note_root(Workspace *w, const TapeEntry *e, count_t which) {
    const real rate = condition_rate(w, e, which, e->theta);
    w->conditions[which].far_side = (rate > 0) - (rate < 0);
    w->conditions[which].surface_band =
        4 * fabs(w->values[which]) + 256 * w->method.epsilon * w->amplitudes[which];
}

/* Records a firing. Zeno: the gaps shrink, and the next would be below zeno_ratio of the longest.
   A guard may fire again within rounding of its root, so only a run of short gaps counts. */
static bool is_zeno(ConditionState *c, double t, double zeno_ratio, bool guard) {
    const double previous = c->gap;
    if (guard && previous > zeno_ratio * c->longest_gap) c->shrinking_gaps = 0;
    c->gap = t - c->last_firing, c->last_firing = t, c->longest_gap = larger(c->longest_gap, c->gap);
    c->shrinking_gaps = c->gap < previous || c->gap == 0 ? c->shrinking_gaps + 1 : 0;
    return c->shrinking_gaps >= 3 && c->gap * c->gap <= zeno_ratio * c->longest_gap * previous;
}

#endif
