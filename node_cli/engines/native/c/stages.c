/* The stages of one Runge-Kutta step, explicit or diagonally implicit, and its interpolant. */
#include "worker.h"

/* out = y + h * the weighted sum of the first `count` slopes */
static inline void combine(const Worker *w, const Record *r, const real *weights, count_t count, real *out) {
    const real h = (real)(r->goal - r->t), *y = state_of(r), *slopes = slope_of(w, r, 0);
    count_t j = 0;
    for (; j + LANES <= w->model.states; j += LANES) {
        vec sum = {0};
        EACH(i, count) if (weights[i] != 0) sum += weights[i] * load(slopes + i * w->stride + j);
        store(out + j, load(y + j) + h * sum);
    }
    for (; j < w->model.states; j++) {
        real sum = 0;
        EACH(i, count) if (weights[i] != 0) sum += weights[i] * slopes[i * w->stride + j];
        out[j] = y[j] + h * sum;
    }
}

static void dense_weights(const Method *m, double fraction, real *weights, real *slopes) {
    EACH(i, m->stages) {
        double value = 0, slope = 0;
        for (count_t j = m->dense_terms; j > 0; j--) {
            value = (value + m->dense[i * m->dense_terms + j - 1]) * fraction;
            slope = slope * fraction + (double)j * m->dense[i * m->dense_terms + j - 1];
        }
        weights[i] = fraction == 1 ? m->b[i] : (real)value;
        slopes[i] = (real)slope;
    }
}

static void interpolate(const Worker *w, const Record *r, double fraction, real *out) {
    real weights[MAX_STAGES], slopes[MAX_STAGES];
    dense_weights(&w->method, fraction, weights, slopes);
    combine(w, r, weights, w->method.stages, out);
}

/* The interpolant's rate of change, dotted with a vector. */
static real along_slope(const Worker *w, const Record *r, const real *slope_weights, const real *x) {
    real sum = 0;
    EACH(i, w->method.stages)
        if (slope_weights[i] != 0) sum += slope_weights[i] * dot(slope_of(w, r, i), x, w->model.states);
    return sum;
}

/* In place, with partial pivoting. A singular matrix gives infinities, which reject the step. */
static void factorise(real *a, count_t *pivots, count_t n) {
    EACH(k, n) {
        count_t best = k;
        for (count_t i = k + 1; i < n; i++)
            if (fabs(a[i * n + k]) > fabs(a[best * n + k])) best = i;
        pivots[k] = best;
        EACH(j, n) {
            const real held = a[k * n + j];
            a[k * n + j] = a[best * n + j], a[best * n + j] = held;
        }
        for (count_t i = k + 1; i < n; i++) {
            a[i * n + k] /= a[k * n + k];
            add_scaled(a + i * n + k + 1, -a[i * n + k], a + k * n + k + 1, n - k - 1);
        }
    }
}

static void solve_factorised(const real *a, const count_t *pivots, count_t n, real *x) {
    EACH(i, n) {
        const real held = x[i];
        x[i] = x[pivots[i]], x[pivots[i]] = held;
    }
    EACH(i, n) x[i] -= dot(a + i * n, x, i);
    for (count_t i = n - 1; i >= 0; i--)
        x[i] = (x[i] - dot(a + i * n + i + 1, x + i + 1, n - i - 1)) / a[i * n + i];
}

/* How far an implicit stage's own slope carries it. */
static real reach(const Worker *w, const Record *r) {
    return (real)(r->goal - r->t) * w->method.a[w->method.stages + 1];
}

/* Factorises I - reach * J, or its transpose, for the Jacobian at one stage. */
static void factorise_stage(Worker *w, const Record *r, count_t stage, bool transposed) {
    const count_t n = w->model.states;
    real *matrix = w->matrices + stage * n * n;
    EACH(i, n) {
        clear_padded(w->values, n), clear_padded(w->by_stage, n);
        w->values[i] = 1;
        pull(w, FIELD, frame_of(w, r, stage), w->values, w->by_stage, false);
        EACH(j, n) matrix[transposed ? j * n + i : i * n + j] = (real)(i == j) - reach(w, r) * w->by_stage[j];
    }
    factorise(matrix, w->pivots + stage * n, n);
}

/* Solves k = f(base + reach * k), from the previous stage's state, which is in w->stage. */
static bool newton(Worker *w, Record *r, count_t stage) {
    const count_t n = w->model.states;
    const real length = reach(w, r), *previous = slope_of(w, r, stage - 1);
    real *slope = slope_of(w, r, stage), *correction = w->values, size = INFINITY;
    EACH(j, n) slope[j] = length == 0 ? previous[j] : (w->stage[j] - w->base[j]) / length;
    for (int iteration = 0;; iteration++) {
        EACH(j, n) w->stage[j] = w->base[j] + length * slope[j];
        if (size <= (real)n || iteration == NEWTON_ITERATIONS || (iteration && !isfinite(size)))
            return size <= (real)n;
        call(w, FIELD, time_at(r, w->method.c[stage]), r->row, w->stage, correction, w->frame);
        add_scaled(correction, -1, slope, n);
        solve_factorised(w->matrices, w->pivots, n, correction);
        add_scaled(slope, 1, correction, n);
        EACH(j, n) correction[j] *= length / w->scale[j];
        size = dot(correction, correction, n);
    }
}

static bool implicit_stages(Worker *w, Record *r) {
    const Method *m = &w->method;
    bool converged = true;
    factorise_stage(w, r, 0, false);
    copy(w->stage, state_of(r), w->model.states);
    EACH(j, w->model.states)
        w->scale[j] = (real)(m->newton_tolerance * (m->atol + m->rtol * fabs(w->stage[j])));
    for (count_t i = 1; i < m->stages; i++) {
        combine(w, r, m->a + i * m->stages, i, w->base);
        converged &= newton(w, r, i);
        /* The derivative is taken at the converged stage. */
        if (w->recording) call(w, FIELD, time_at(r, m->c[i]), r->row, w->stage, w->values, frame_of(w, r, i));
    }
    return converged;
}

static void carry_slope(Worker *w, const Record *r, count_t stage) {
    copy(w->carry, slope_of(w, r, stage), w->model.states);
    if (w->recording) copy(w->carry + w->stride, frame_of(w, r, stage), w->frame_size);
    w->carrying = true;
}

/* Fills in a step's slopes and leaves its end in w->next. False if an implicit stage was not solved. */
static bool take_stages(Worker *w, Record *r) {
    const Method *m = &w->method;
    bool converged = true;
    if (w->carrying) {
        copy(slope_of(w, r, 0), w->carry, w->model.states);
        if (w->recording) copy(frame_of(w, r, 0), w->carry + w->stride, w->frame_size);
    } else {
        call(w, FIELD, r->t, r->row, state_of(r), slope_of(w, r, 0), frame_of(w, r, 0));
    }
    if (m->implicit) {
        converged = implicit_stages(w, r);
    } else {
        for (count_t i = 1; i < m->stages; i++) {
            real *state = i == m->carried ? w->next : w->stage;
            combine(w, r, m->a + i * m->stages, i, state);
            call(w, FIELD, time_at(r, m->c[i]), r->row, state, slope_of(w, r, i), frame_of(w, r, i));
        }
    }
    if (m->carried == NONE) combine(w, r, m->b, m->stages, w->next);
    return converged;
}
