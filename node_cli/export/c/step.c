/* One Runge-Kutta step, explicit or diagonally implicit: where it ends, its stages, and whether it stands. */
#include "solver.h"

/* out = y + h * the weighted sum of the first `count` slopes */
static void combine(const Walk *w, const real *weights, long count, real *out) {
    EACH(j, N) {
        real sum = 0;
        EACH(i, count) if (weights[i] != 0) sum += weights[i] * w->slopes[i][j];
        out[j] = w->y[j] + (real)(w->goal - w->t) * sum;
    }
}

void node_interpolate(const Walk *w, double fraction, real *state, real *rate) {
    real weights[STAGES];
    if (rate) EACH(j, N) rate[j] = 0;
    EACH(i, STAGES) {
        double value = 0, slope = 0;
        for (int power = DENSE_TERMS; power > 0; power--) {
            value = (value + node_dense[i * DENSE_TERMS + power - 1]) * fraction;
            slope = slope * fraction + power * node_dense[i * DENSE_TERMS + power - 1];
        }
        weights[i] = fraction == 1 ? node_b[i] : (real)value;
        if (rate && slope != 0) EACH(j, N) rate[j] += (real)slope * w->slopes[i][j];
    }
    combine(w, weights, STAGES, state);
}

#if IMPLICIT
/* In place, with partial pivoting. A singular matrix gives infinities, which reject the step. */
static void factorise(real *a, long *pivots) {
    EACH(k, N) {
        long best = k;
        for (long i = k + 1; i < N; i++)
            if (fabs(a[i * N + k]) > fabs(a[best * N + k])) best = i;
        pivots[k] = best;
        EACH(j, N) {
            const real held = a[k * N + j];
            a[k * N + j] = a[best * N + j], a[best * N + j] = held;
        }
        for (long i = k + 1; i < N; i++) {
            a[i * N + k] /= a[k * N + k];
            for (long j = k + 1; j < N; j++) a[i * N + j] -= a[i * N + k] * a[k * N + j];
        }
    }
}

static void solve_factorised(const real *a, const long *pivots, real *x) {
    EACH(i, N) {
        const real held = x[i];
        x[i] = x[pivots[i]], x[pivots[i]] = held;
    }
    EACH(i, N) EACH(j, i) x[i] -= a[i * N + j] * x[j];
    for (long i = N - 1; i >= 0; i--) {
        for (long j = i + 1; j < N; j++) x[i] -= a[i * N + j] * x[j];
        x[i] /= a[i * N + i];
    }
}

/* Solves k = f(base + reach * k), from the previous stage's state, which it replaces with this one's. */
static bool newton(Walk *w, long stage, real reach, const long *pivots, real *state) {
    real base[N], correction[N], *slope = w->slopes[stage];
    double size = INFINITY;
    combine(w, node_a + stage * STAGES, stage, base);
    EACH(j, N) slope[j] = reach == 0 ? w->slopes[stage - 1][j] : (state[j] - base[j]) / reach;
    for (int iteration = 0;; iteration++) {
        EACH(j, N) state[j] = base[j] + reach * slope[j];
        if (size <= N || iteration == NEWTON_ITERATIONS || (iteration && !isfinite(size))) return size <= N;
        call(w, FIELD, time_at(w, node_c[stage]), state, correction);
        EACH(j, N) correction[j] -= slope[j];
        solve_factorised(w->model->matrix, pivots, correction);
        size = 0;
        EACH(j, N) {
            const double scaled = correction[j] * reach / (NEWTON_TOLERANCE * (ATOL + RTOL * fabs(w->y[j])));
            slope[j] += correction[j], size += scaled * scaled;
        }
    }
}

/* False if a stage was not solved. The last call must be the field's, at the start of the step. */
static bool later_stages(Walk *w) {
    const real reach = (real)(w->goal - w->t) * node_a[STAGES + 1];
    real state[N], *matrix = w->model->matrix;
    long pivots[N];
    bool converged = true;
    EACH(i, N) {
        node_pull(w->model, FIELD, i, state);
        EACH(j, N) matrix[i * N + j] = (real)(i == j) - reach * state[j];
    }
    factorise(matrix, pivots);
    EACH(j, N) state[j] = w->y[j];
    for (long i = 1; i < STAGES; i++) converged &= newton(w, i, reach, pivots, state);
    return converged;
}
#else
static bool later_stages(Walk *w) {
    real state[N + 1] = {0};
    for (long i = 1; i < STAGES; i++) {
        combine(w, node_a + i * STAGES, i, state);
        call(w, FIELD, time_at(w, node_c[i]), state, w->slopes[i]);
    }
    return true;
}
#endif

static bool ends_finite(const Walk *w) {
    EACH(j, N) if (!isfinite(w->next[j])) return false;
    return true;
}

#if ADAPTIVE
static double scaled_norm(const Walk *w, const real *x) {
    double sum = 0;
    EACH(j, N) sum += pow(x[j] / (ATOL + RTOL * fabs(w->y[j])), 2);
    return sqrt(sum / N);
}

/* Hairer, Norsett and Wanner's rule, with a probe that stays in the room. */
static double first_length(Walk *w, double room) {
    real slope[N], probe[N], change[N];
    call(w, FIELD, w->t, w->y, slope);
    const double size = scaled_norm(w, w->y), speed = scaled_norm(w, slope);
    const bool telling = size > 1e-5 && speed > 1e-5 && isfinite(speed);
    const double trial = smaller(telling ? 0.01 * size / speed : 1e-6 * room, room);
    EACH(j, N) probe[j] = w->y[j] + (real)trial * slope[j];
    call(w, FIELD, w->t + trial, probe, change);
    EACH(j, N) change[j] -= slope[j];
    const double rate = larger(scaled_norm(w, change) / trial, speed);
    const double h = smaller(pow(0.01 / rate, 1.0 / ERROR_ORDER), 100 * trial);
    return h > 0 ? h : trial;
}

static double goal_towards(Walk *w, double stop) {
    if (isnan(w->h)) w->h = first_length(w, stop - w->t);
    const double h = smaller(w->h, LONGEST_STEP);
    return h * (1 + SLIVER) >= stop - w->t ? stop : w->t + h;
}

static double mean_square(const Walk *w, const real *weights) {
    double total = 0;
    EACH(j, N) {
        real sum = 0;
        EACH(i, STAGES) if (weights[i] != 0) sum += weights[i] * w->slopes[i][j];
        total += pow(sum * (w->goal - w->t) / (ATOL + RTOL * larger(fabs(w->y[j]), fabs(w->next[j]))), 2);
    }
    return total / N;
}

/* As a share of the tolerance; NaN if the step is not finite, infinite if it was not solved. */
static double step_error(const Walk *w, bool converged) {
    if (!ends_finite(w)) return NAN;
    double error = mean_square(w, node_error);
    const double both = error + 0.01 * mean_square(w, node_coarse_error);
    if (both != error) error *= error / both;
    return converged || isnan(error) ? sqrt(error) : INFINITY;
}

static bool stands(Walk *w, bool converged) {
    const double h = w->goal - w->t, error = step_error(w, converged);
    const double factor = isnan(error) ? 0 : SAFETY * pow(error, -1.0 / ERROR_ORDER);
    const double proposed = h * smaller(larger(factor, MOST_SHRINK), w->after_rejection ? 1 : MOST_GROWTH);
    const bool accepted = error <= 1;
    /* A step that was cut short to land on a stop says nothing against the longer one. */
    w->h = accepted && factor >= 1 && h < w->h ? larger(proposed, w->h) : proposed;
    w->after_rejection = !accepted;
    if (!(w->h > UNDERFLOW * larger(w->t, 1e-20 * w->marks[w->mark_count - 1].time)))
        finish(w, isnan(error) ? NODE_NON_FINITE : NODE_STEP_UNDERFLOW);
    /* No shorter step can mend its own first slope. */
    if (isnan(error)) EACH(j, N) if (!isfinite(w->slopes[0][j])) finish(w, NODE_NON_FINITE);
    return accepted && w->running;
}
#else
/* The next point of the even grid between two rows. Events and samples cut that grid, and never move it. */
static double goal_towards(Walk *w, double stop) {
    const double first = w->grid_start, last = w->marks[w->cursor].grid;
    const double count = ceil((last - first) / LONGEST_STEP * (1 - SLIVER));
    if (count <= 1) return stop;
    const double h = (last - first) / count, index = floor((w->t - first) / h + 1e3 * SLIVER) + 1;
    const double goal = index >= count ? last : first + index * h;
    return stop - goal <= SLIVER * (goal - w->t) ? stop : goal;
}

static bool stands(Walk *w, bool converged) {
    if (!(converged && ends_finite(w))) finish(w, NODE_NON_FINITE);
    return w->running;
}
#endif

/* Leaves the slopes, and the state at the goal in w->next. False if the step is rejected. */
bool node_try_step(Walk *w, double stop) {
    w->goal = w->end = goal_towards(w, stop);
    if (!w->carrying) call(w, FIELD, w->t, w->y, w->slopes[0]);
    const bool converged = later_stages(w);
    combine(w, node_b, STAGES, w->next);
    return stands(w, converged);
}
