/* Decides where the next step ends, and whether it stands. */
#include "worker.h"

/* These let a NaN in `a` through, and fmin and fmax are calls. */
static inline double smaller(double a, double b) { return b < a ? b : a; }
static inline double larger(double a, double b) { return b > a ? b : a; }

static double scaled_norm(const Worker *w, const real *x) {
    double sum = 0;
    EACH(j, w->model.states) {
        const double scaled = x[j] / (w->method.atol + w->method.rtol * fabs(w->y[j]));
        sum += scaled * scaled;
    }
    return sqrt(sum / (double)w->model.states);
}

/* Hairer, Norsett and Wanner's rule, with a probe that stays in the room. */
static double first_length(Worker *w, double room) {
    const Place *p = w->place;
    real *slope = w->base, *change = w->next;
    call(w, FIELD, p->t, p->row, w->y, slope, w->frame);
    const double size = scaled_norm(w, w->y), speed = scaled_norm(w, slope);
    const double trial =
        smaller(size > 1e-5 && speed > 1e-5 && isfinite(speed) ? 0.01 * size / speed : 1e-6 * room, room);
    EACH(j, w->model.states) w->stage[j] = w->y[j] + (real)trial * slope[j];
    call(w, FIELD, p->t + trial, p->row, w->stage, change, w->frame);
    add_scaled(change, -1, slope, w->model.states);
    const double rate = larger(scaled_norm(w, change) / trial, speed);
    const double h = smaller(pow(0.01 / rate, 1 / (double)w->method.error_order), 100 * trial);
    return h > 0 ? h : trial;
}

static double adaptive_goal(Worker *w, double stop) {
    Place *p = w->place;
    if (isnan(p->h)) p->h = first_length(w, stop - p->t);
    const double h = smaller(p->h, w->method.max_step);
    return h * (1 + SLIVER) >= stop - p->t ? stop : p->t + h;
}

/* The next point of the even grid from one mark to the next. Events cut that grid, and never move it. */
static double fixed_goal(const Worker *w, double mark, double stop) {
    const double t = w->place->t, first = w->place->last_mark;
    const double steps = (mark - first) / w->method.step * (1 - SLIVER);
    if (steps <= 1) return stop;
    const double count = ceil(steps), h = (mark - first) / count;
    const double index = floor((t - first) / h + 1e3 * SLIVER) + 1;
    const double goal = index >= count ? mark : first + index * h;
    return stop - goal <= SLIVER * (goal - t) ? stop : goal;
}

static double mean_square(const Worker *w, const Record *r, const real *weights) {
    const Method *m = &w->method;
    double total = 0;
    EACH(j, w->model.states) {
        real sum = 0;
        EACH(i, m->stages) if (weights[i] != 0) sum += weights[i] * slope_of(w, r, i)[j];
        const double scaled =
            sum * (r->goal - r->t) / (m->atol + m->rtol * larger(fabs(w->y[j]), fabs(w->next[j])));
        total += scaled * scaled;
    }
    return total / (double)w->model.states;
}

/* As a share of the tolerance; NaN if the step is not finite, infinite if it was not solved. */
static double step_error(const Worker *w, const Record *r, bool converged) {
    if (!all_finite(w->next, w->model.states)) return NAN;
    double error = mean_square(w, r, w->method.error);
    if (w->method.coarse_error) {
        const double both = error + 0.01 * mean_square(w, r, w->method.coarse_error);
        error = both > 0 ? error * (error / both) : both;
    }
    return converged || isnan(error) ? sqrt(error) : INFINITY;
}

static bool judge(Worker *w, const Record *r, bool converged) {
    Place *p = w->place;
    if (!w->method.adaptive) {
        if (!all_finite(w->next, w->model.states)) finish(w, NON_FINITE);
        return p->running;
    }
    const double h = r->goal - r->t, error = step_error(w, r, converged);
    const double factor = isnan(error) ? 0 : SAFETY * pow(error, -1 / (double)w->method.error_order);
    const double proposed = h * smaller(larger(factor, MOST_SHRINK), p->after_rejection ? 1 : MOST_GROWTH);
    const bool accepted = error <= 1;
    /* A step that was cut short to land on a stop says nothing against the longer one. */
    p->h = accepted && factor >= 1 && h < p->h ? larger(proposed, p->h) : proposed;
    p->after_rejection = !accepted;
    p->rejected += !accepted;
    if (!(p->h > UNDERFLOW * larger(fabs(r->t), 1e-20 * w->span)))
        finish(w, isnan(error) ? NON_FINITE : STEP_UNDERFLOW);
    /* No shorter step can mend its own first slope. */
    if (isnan(error) && !all_finite(slope_of(w, r, 0), w->model.states)) finish(w, NON_FINITE);
    return accepted && p->running;
}
