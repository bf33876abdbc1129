/* Finds the first zero of each condition inside a step.
   A polynomial through samples of the condition only says where else to look: its turning points. */
#include "worker.h"

typedef struct {
    double at, value;
} Sample;

static const real *conditions_at(Worker *w, const Record *r, double fraction) {
    interpolate(w, r, fraction, w->stage);
    call(w, CONDITIONS, time_at(r, fraction), r->row, w->stage, w->values, w->frame);
    return w->values;
}

/* How fast one condition changes along the interpolant. It leaves that condition's unit seed and frame. */
static real condition_rate(Worker *w, const Record *r, count_t which, double fraction) {
    real weights[MAX_STAGES], slopes[MAX_STAGES];
    dense_weights(&w->method, fraction, weights, slopes);
    if (fraction == 0) EACH(i, w->method.stages) slopes[i] = i == 0; /* exactly, as a halt must give zero */
    conditions_at(w, r, fraction);
    clear_padded(w->seed, w->model.conditions), clear_padded(w->by_stage, w->model.states);
    w->seed[which] = 1;
    const real direct = pull(w, CONDITIONS, w->frame, w->seed, w->by_stage, false).t;
    return direct + along_slope(w, r, slopes, w->by_stage);
}

static double horner(const double *c, int terms, double x) {
    double value = 0;
    while (terms--) value = value * x + c[terms];
    return value;
}

/* The zeros in (-1, 1) of a polynomial's derivative, in order.
   That is monotone between its own turning points. */
static int turning_points(const double *c, int terms, double *points) {
    if (terms < 3) return 0;
    double slope[CROSSING_NODES], edges[CROSSING_NODES + 1] = {-1};
    EACH(i, terms - 1) slope[i] = (double)(i + 1) * c[i + 1];
    const int pieces = turning_points(slope, terms - 1, edges + 1) + 1;
    int found = 0;
    edges[pieces] = 1;
    EACH(piece, pieces) {
        double a = edges[piece], b = edges[piece + 1];
        const bool below = horner(slope, terms - 1, a) < 0;
        if (below == (horner(slope, terms - 1, b) < 0)) continue;
        EACH(halving, 52) *((horner(slope, terms - 1, (a + b) / 2) < 0) == below ? &a : &b) = (a + b) / 2;
        points[found++] = (a + b) / 2;
    }
    return found;
}

static void transform(const double *matrix, const double *samples, double *out) {
    EACH(i, CROSSING_NODES) {
        out[i] = 0;
        EACH(j, CROSSING_NODES) out[i] += matrix[i * CROSSING_NODES + j] * samples[j];
    }
}

static bool may_cross(const Method *m, const double *samples) {
    double series[CROSSING_NODES], reach = 0;
    transform(m->to_chebyshev, samples, series);
    for (int i = 1; i < CROSSING_NODES; i++) reach += fabs(series[i]);
    return fabs(series[0]) <= 1.5 * reach;
}

/* The Illinois method. It returns the far side of the bracket, where the crossing has happened. */
static double refine(Worker *w, const Record *r, count_t which, double level, Sample a, Sample b) {
    int side = 0;
    for (int i = 0; i < ROOT_ITERATIONS && b.value != 0 && a.at < b.at * (1 - 4 * w->method.epsilon); i++) {
        double at = b.at - b.value * (b.at - a.at) / (b.value - a.value);
        if (!(at > a.at && at < b.at)) at = (a.at + b.at) / 2;
        const Sample found = {at, conditions_at(w, r, at)[which] - level};
        const int moved = (a.value < 0 ? found.value < 0 : found.value > 0) ? -1 : 1;
        *(moved < 0 ? &a : &b) = found;
        if (moved == side) (moved < 0 ? &b : &a)->value /= 2;
        side = moved;
    }
    return b.at;
}

static double first_crossing(Worker *w, const Record *r, count_t which, const double *samples, double level) {
    const count_t direction = w->model.event[w->model.event_of_condition[which]].direction;
    double powers[CROSSING_NODES], turns[CROSSING_NODES];
    transform(w->method.to_powers, samples, powers);
    const int count = turning_points(powers, CROSSING_NODES, turns);
    Sample a = {0, samples[0]};
    for (int node = 1, turn = 0; node < CROSSING_NODES;) {
        Sample b = {w->method.nodes[node], samples[node]};
        if (turn < count && (turns[turn] + 1) / 2 < b.at) {
            b.at = (turns[turn++] + 1) / 2;
            b.value = conditions_at(w, r, b.at)[which] - level;
        } else {
            node++;
        }
        if ((a.value < 0 && b.value >= 0 && direction >= 0) ||
            (a.value > 0 && b.value <= 0 && direction <= 0))
            return refine(w, r, which, level, a, b);
        a = b;
    }
    return INFINITY;
}

/* A condition that starts on its surface has not crossed it by leaving. */
static double search(Worker *w, const Record *r, count_t which) {
    double *samples = w->samples + which * CROSSING_NODES, swing = 0;
    const bool resting = fabs(samples[0]) <= w->condition[which].rest;
    const double level = resting ? samples[0] : 0;
    if (!resting) w->condition[which].rest = 0;
    EACH(i, CROSSING_NODES) swing = larger(swing, fabs(samples[i] -= level));
    if (fabs(samples[CROSSING_NODES - 1]) <= w->method.near * swing) samples[CROSSING_NODES - 1] = 0;
    w->swing[which] = swing;
    if (!resting) w->condition[which].far_side = 0;
    if (!(swing > 0 && isfinite(swing) && may_cross(&w->method, samples))) return INFINITY;
    return first_crossing(w, r, which, samples, level);
}

/* A bounce that is too low to resolve, or has no height at all, shows no crossing. The trajectory has sunk
   through if its event turned it back or halted it, and yet it leaves steadily for the far side. */
static bool has_sunk(Worker *w, const Record *r, count_t which) {
    Condition *c = w->condition + which;
    const double *samples = w->samples + which * CROSSING_NODES;
    if (c->far_side != 0 && c->last == r->t && !(condition_rate(w, r, which, 0) * c->far_side <= 0))
        c->far_side = 0;
    if (c->far_side != 0 && w->swing[which] == 0 && condition_rate(w, r, which, 1) == 0)
        c->far_side = 0; /* a mode holds it still, and may let it go either way */
    if (c->far_side == 0 || w->swing[which] == 0) return false;
    /* So short a bounce is lower than the step's rounding. */
    if (!isinf(w->roots[which])) return c->last == r->t && w->roots[which] <= sqrt(w->method.epsilon);
    EACH(i, CROSSING_NODES - 1) if (!((samples[i + 1] - samples[i]) * c->far_side >= 0)) return false;
    return true;
}

static count_t first_mark_from(const Worker *w, double t) {
    count_t mark = w->place->cursor;
    while (w->job->schedule.time[mark] < t) mark++;
    return mark;
}

/* Ends the step at its first crossing, and makes the events that cross at that time pending. */
static void cut_at_crossings(Worker *w, Record *r) {
    const count_t count = w->model.conditions;
    double first = INFINITY;
    EACH(node, CROSSING_NODES) {
        const real *values = conditions_at(w, r, w->method.nodes[node]);
        EACH(which, count) w->samples[which * CROSSING_NODES + node] = values[which];
    }
    EACH(which, count) first = smaller(first, w->roots[which] = search(w, r, which));
    EACH(which, count) if (has_sunk(w, r, which)) finish(w, EVENTS_PILED_UP);
    if (isinf(first) || !w->place->running) return;
    const double h = r->goal - r->t, time = smaller(time_at(r, first), r->goal);
    const double slack = w->method.near * larger(fabs(time), fabs(r->t));
    const double landing = smaller(w->job->schedule.time[first_mark_from(w, time - slack)], r->goal);
    const bool snaps = fabs(landing - time) <= slack;
    r->end = snaps ? landing : time, r->fraction = snaps ? (landing - r->t) / h : first;
    interpolate(w, r, r->fraction, w->next);
    /* A step far longer than the gaps between events would bury them in its own rounding. */
    w->place->h *= smaller(larger(MOST_GROWTH * r->fraction, MOST_SHRINK / MOST_GROWTH), 1);
    for (count_t which = count - 1; which >= 0; which--) {
        if (!((w->roots[which] - first) * h <= slack)) continue;
        r->root = which;
        w->pending[w->model.event_of_condition[which]] = true;
        const real rate = condition_rate(w, r, which, r->fraction);
        w->condition[which].far_side = (rate > 0) - (rate < 0);
        w->condition[which].rest = 4 * fabs(w->values[which]) + 256 * w->method.epsilon * w->swing[which];
    }
}

/* Notes a firing, and says whether the gaps between firings are shrinking to nothing. */
static bool piles_up(Worker *w, Condition *c) {
    const double previous = c->gap;
    c->gap = w->place->t - c->last, c->last = w->place->t, c->longest = larger(c->longest, c->gap);
    c->shrinking = c->gap < previous || c->gap == 0 ? c->shrinking + 1 : 0;
    return c->shrinking >= 3 && c->gap * c->gap <= w->method.pile_up * c->longest * previous;
}
