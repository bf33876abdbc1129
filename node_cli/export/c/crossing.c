/* Finds the first zero of each `when` condition inside a step.
   A polynomial through samples of the condition only says where else to look: its turning points. */
#include "solver.h"

typedef struct {
    double at, value;
} Probe;

typedef struct {
    double values[CROSSING_NODES], swing, root;
} Search;

static void conditions_at(Walk *w, double fraction, real *values) {
    real state[N + 1] = {0};
    node_interpolate(w, fraction, state, NULL);
    call(w, CONDITIONS, time_at(w, fraction), state, values);
}

static double condition_at(Walk *w, long which, double fraction) {
    real values[WHEN_EVENTS + 1];
    conditions_at(w, fraction, values);
    return values[which];
}

static real condition_rate(Walk *w, long which, double fraction) {
    real state[N + 1] = {0}, slope[N + 1] = {0}, by_state[N + 1], values[WHEN_EVENTS + 1];
    node_interpolate(w, fraction, state, slope);
    if (fraction == 0) EACH(j, N) slope[j] = w->slopes[0][j]; /* exactly, as a halt must give zero */
    call(w, CONDITIONS, time_at(w, fraction), state, values);
    real rate = node_pull(w->model, CONDITIONS, which, by_state);
    EACH(j, N) rate += by_state[j] * slope[j];
    return rate;
}

static double horner(const double *c, int terms, double x) {
    double value = 0;
    while (terms--) value = value * x + c[terms];
    return value;
}

/* The zeros in (-1, 1) of a polynomial's derivative, which is monotone between its own turning points. */
static int turning_points(const double *c, int terms, double *points) {
    if (terms < 3) return 0;
    double slope[CROSSING_NODES] = {0}, edges[CROSSING_NODES + 1] = {-1};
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

static void transform(const double *matrix, const double *values, double *out) {
    EACH(i, CROSSING_NODES) {
        out[i] = 0;
        EACH(j, CROSSING_NODES) out[i] += matrix[i * CROSSING_NODES + j] * values[j];
    }
}

static bool may_cross(const double *values) {
    double series[CROSSING_NODES], reach = 0;
    transform(node_to_chebyshev, values, series);
    for (int i = 1; i < CROSSING_NODES; i++) reach += fabs(series[i]);
    return fabs(series[0]) <= 1.5 * reach;
}

/* The Illinois method. It returns the far side of the bracket, where the crossing has happened. */
static double refine(Walk *w, long which, double level, Probe a, Probe b) {
    int side = 0;
    for (int i = 0; i < ROOT_ITERATIONS && b.value != 0 && a.at < b.at * (1 - 4 * EPSILON); i++) {
        double at = b.at - b.value * (b.at - a.at) / (b.value - a.value);
        if (!(at > a.at && at < b.at)) at = (a.at + b.at) / 2;
        const Probe found = {at, condition_at(w, which, at) - level};
        const int moved = (a.value < 0 ? found.value < 0 : found.value > 0) ? -1 : 1;
        *(moved < 0 ? &a : &b) = found;
        if (moved == side) (moved < 0 ? &b : &a)->value /= 2;
        side = moved;
    }
    return b.at;
}

static double first_crossing(Walk *w, long which, const double *values, double level) {
    const int direction = node_events[node_event_of_condition[which]].direction;
    double powers[CROSSING_NODES], turns[CROSSING_NODES];
    transform(node_to_powers, values, powers);
    const int count = turning_points(powers, CROSSING_NODES, turns);
    Probe a = {0, values[0]};
    for (int node = 1, turn = 0; node < CROSSING_NODES;) {
        Probe b = {node_nodes[node], values[node]};
        if (turn < count && (turns[turn] + 1) / 2 < b.at) {
            b.at = (turns[turn++] + 1) / 2;
            b.value = condition_at(w, which, b.at) - level;
        } else {
            node++;
        }
        if ((a.value < 0 && b.value >= 0 && direction >= 0) ||
            (a.value > 0 && b.value <= 0 && direction <= 0))
            return refine(w, which, level, a, b);
        a = b;
    }
    return INFINITY;
}

/* A condition that starts on its surface has not crossed it by leaving. */
static void search(Walk *w, long which, Search *s) {
    Condition *c = w->conditions + which;
    const bool resting = fabs(s->values[0]) <= c->rest;
    const double level = resting ? s->values[0] : 0;
    if (!resting) c->rest = c->far_side = 0;
    s->swing = 0;
    EACH(i, CROSSING_NODES) {
        s->values[i] -= level;
        s->swing = larger(s->swing, fabs(s->values[i]));
    }
    if (fabs(s->values[CROSSING_NODES - 1]) <= NEAR * s->swing) s->values[CROSSING_NODES - 1] = 0;
    const bool possible = s->swing > 0 && isfinite(s->swing) && may_cross(s->values);
    s->root = possible ? first_crossing(w, which, s->values, level) : INFINITY;
}

/* A bounce that is too low to resolve shows no crossing. The trajectory has sunk through if its event
   turned it back or halted it, and yet it leaves steadily for the far side. */
static bool has_sunk(Walk *w, long which, const Search *s) {
    Condition *c = w->conditions + which;
    if (c->far_side != 0 && c->last == w->t && !(condition_rate(w, which, 0) * c->far_side <= 0))
        c->far_side = 0;
    if (c->far_side != 0 && s->swing == 0 && condition_rate(w, which, 1) == 0)
        c->far_side = 0; /* a mode holds it still, and may let it go either way */
    if (c->far_side == 0 || s->swing == 0) return false;
    /* So short a bounce is lower than the step's rounding. */
    if (!isinf(s->root)) return c->last == w->t && s->root <= sqrt(EPSILON);
    EACH(i, CROSSING_NODES - 1) if (!((s->values[i + 1] - s->values[i]) * c->far_side >= 0)) return false;
    return true;
}

/* Ends the step at its first crossing, if it has one, and makes the events that cross there pending. */
bool node_cut_at_crossings(Walk *w) {
    Search searches[WHEN_EVENTS + 1];
    real values[WHEN_EVENTS + 1];
    double first = INFINITY;
    EACH(node, CROSSING_NODES) {
        conditions_at(w, node_nodes[node], values);
        EACH(which, WHEN_EVENTS) searches[which].values[node] = values[which];
    }
    EACH(which, WHEN_EVENTS) {
        search(w, which, searches + which);
        first = smaller(first, searches[which].root);
        if (has_sunk(w, which, searches + which)) finish(w, NODE_EVENTS_PILED_UP);
    }
    if (isinf(first) || !w->running) return false;
    const double h = w->goal - w->t, time = smaller(time_at(w, first), w->goal), slack = NEAR * time;
    const double landing = smaller(w->marks[first_mark_from(w, time - slack)].time, w->goal);
    const bool snaps = fabs(landing - time) <= slack;
    const double fraction = snaps ? (landing - w->t) / h : first;
    w->end = snaps ? landing : time;
    node_interpolate(w, fraction, w->next, NULL);
    /* A step far longer than the gaps between events would bury them in its own rounding. */
    w->h *= smaller(larger(MOST_GROWTH * fraction, MOST_SHRINK / MOST_GROWTH), 1);
    conditions_at(w, fraction, values);
    EACH(which, WHEN_EVENTS) {
        if (!((searches[which].root - first) * h <= slack)) continue;
        const real rate = condition_rate(w, which, fraction);
        w->pending[node_event_of_condition[which]] = true;
        w->conditions[which].far_side = (rate > 0) - (rate < 0);
        w->conditions[which].rest = 4 * fabs(values[which]) + 256 * EPSILON * searches[which].swing;
    }
    return true;
}

/* Notes a firing, and says whether the gaps between firings are shrinking to nothing. */
bool node_piles_up(Condition *c, double t) {
    const double previous = c->gap;
    c->gap = t - c->last, c->last = t, c->longest = larger(c->longest, c->gap);
    c->shrinking = c->gap < previous || c->gap == 0 ? c->shrinking + 1 : 0;
    return c->shrinking >= 3 && c->gap * c->gap <= PILE_UP * c->longest * previous;
}
