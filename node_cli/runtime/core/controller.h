/* The step size controller: where the next step ends, and whether a step is accepted. It sees error
   estimates, but no model and no tableau. See "Step control" in docs/numerics.md. */
#ifndef CORE_CONTROLLER_H
#define CORE_CONTROLLER_H

#include "arrays.h"

typedef struct {
    double h; /* the next step size; NaN until the first is chosen */
    bool after_rejection;
} Controller;

static inline double tolerance_at(const StepControl *control, count_t state, double size) {
    return control->atol[state] + control->rtol * size;
}

/* The mean square of h x over the tolerance, which follows the larger of the two states. */
static double scaled_mean_square(const StepControl *control, double h, const real *x, const real *y,
                                 const real *y_next) {
    double sum = 0;
    EACH(j, control->controlled) {
        const double scaled = x[j] * h / tolerance_at(control, j, larger(fabs(y[j]), fabs(y_next[j])));
        sum += scaled * scaled;
    }
    return sum / (double)control->controlled;
}

static double scaled_norm(const StepControl *control, const real *x, const real *y) {
    return sqrt(scaled_mean_square(control, 1, x, y, y));
}

/* DOP853's blend of the squares of its fifth- and third-order estimates. */
static double blended(double fine, double coarse) {
    const double both = fine + 0.01 * coarse;
    return both > 0 ? fine * (fine / both) : both;
}

static double shortest_step(double t, double span) { return UNDERFLOW_RATIO * larger(fabs(t), 1e-20 * span); }

/* The starting step of Hairer, Norsett and Wanner (section II.4) is in two halves, around an Euler step.
   This is that step's length. It ends by the next tstop, past which the model may be undefined. */
static double trial_step_size(const StepControl *control, double y_norm, double slope_norm, double to_tstop) {
    const bool usable = y_norm > 1e-5 && slope_norm * control->time_scale > 1e-5 && isfinite(slope_norm);
    return smaller(usable ? 0.01 * y_norm / slope_norm : 1e-6 * to_tstop, to_tstop);
}

static double initial_step_size(const StepControl *control, count_t error_order, double trial,
                                double slope_norm, double change_norm) {
    const double unit = control->time_scale, rate = unit * larger(unit * change_norm / trial, slope_norm);
    const double h = smaller(unit * pow(0.01 / rate, 1 / (double)error_order), 100 * trial);
    return h > 0 ? h : trial;
}

static double adaptive_t_next(const Controller *c, const StepControl *control, double t, double tstop) {
    const double h = smaller(c->h, control->max_step);
    return h * (1 + SLIVER) >= tstop - t ? tstop : t + h;
}

/* The next point of the even grid from `first` to `last`. A tstop cuts a step in two, and moves no other. */
static double fixed_t_next(const StepControl *control, double first, double last, double t, double tstop) {
    const double steps = (last - first) / control->max_step * (1 - SLIVER);
    if (steps <= 1) return tstop;
    const double count = ceil(steps), h = (last - first) / count;
    const double index = floor((t - first) / h + 1e3 * SLIVER) + 1;
    const double t_next = index >= count ? last : first + index * h;
    return tstop - t_next <= SLIVER * (t_next - t) ? tstop : t_next;
}

/* An integral controller. `error` is in units of the tolerance, and may be NaN or infinite. */
static bool accept_step(Controller *c, count_t error_order, double h, double error) {
    const double factor = isnan(error) ? 0 : SAFETY * pow(error, -1 / (double)error_order);
    const double proposed = h * smaller(larger(factor, MIN_FACTOR), c->after_rejection ? 1 : MAX_FACTOR);
    const bool accepted = error <= 1;
    /* A step that was shortened to reach a tstop is no reason to shorten the next. */
    c->h = accepted && factor >= 1 && h < c->h ? larger(proposed, c->h) : proposed;
    c->after_rejection = !accepted;
    return accepted;
}

/* After an event at a fraction theta of a step. The next step is at most MAX_FACTOR times what was taken,
   since a root is only found to the rounding of the step that holds it. */
static void shorten_after_event(Controller *c, double theta) {
    c->h *= smaller(larger(MAX_FACTOR * theta, MIN_FACTOR / MAX_FACTOR), 1);
}

static bool step_underflows(const Controller *c, double t, double span) {
    return !(c->h > shortest_step(t, span));
}

#endif
