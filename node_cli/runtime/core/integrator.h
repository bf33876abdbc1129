/* The step loop of one trajectory. It joins the stepper, the controller and the events, and computes what
   engines/eager/integrator.py defines. */
#ifndef CORE_INTEGRATOR_H
#define CORE_INTEGRATOR_H

#include "perturbation.h"
#include "root_finding.h"

#define EACH_SAMPLE(point, w, e)                                                 \
    for (const SchedulePoint *point = (w)->trajectory.points + (e)->first_point, \
                             *past_last = point + (e)->point_count;              \
         point < past_last; point++)                                             \
        if (point->kind == SAMPLE)

static void finish(Workspace *w, count_t status) {
    /* No step follows an action at the very end, to notice that it left the state not finite. */
    const bool non_finite = status >= REACHED_END && !all_finite(w->y, w->model.states);
    w->state->running = false, w->state->status = non_finite ? NON_FINITE : status;
}

static count_t first_point_from(const Workspace *w, double t) {
    count_t point = w->state->cursor;
    while (w->trajectory.points[point].time < t) point++;
    return point;
}

/* Evaluates the readout at one of an entry's samples, and leaves its saved values in w->saved. */
static void read_sample(Workspace *w, count_t readout, const TapeEntry *e, const SchedulePoint *point, real *out) {
    const bool inside = e->kind == STEP;
    if (inside) dense_output(w, e, (point->time - e->t) / (e->t_next - e->t), w->stage);
    evaluate_at(w, readout, inside ? point->time : e->t, point->time, 0, point->row,
                inside ? w->stage : state_of(e), out, w->saved);
}

static void save_samples(Workspace *w, TapeEntry *e, count_t end) {
    real *outputs = w->trajectory.outputs;
    e->point_count = end - e->first_point, w->state->cursor = end;
    if (outputs)
        EACH_SAMPLE(point, w, e) read_sample(w, READOUT, e, point, outputs + point->sample * w->model.outputs);
}

static void save_current_state(Workspace *w, count_t end) {
    TapeEntry *e = draft_entry(w, SAMPLES);
    if (e) save_samples(w, e, end), commit_entry(w, e);
}

/* An event time within rounding of a schedule point becomes that point's. A past one becomes infinite. */
static double snap_event_time(const Workspace *w, double absolute) {
    const Trajectory *path = &w->trajectory;
    double t = absolute - path->origin, nearest = path->start;
    EACH(i, path->point_count)
        if (fabs(path->points[i].time - t) < fabs(nearest - t)) nearest = path->points[i].time;
    const double slack =
        w->method.same_time * fabs(nearest) + 2 * w->method.epsilon * fabs(nearest + path->origin);
    if (fabs(nearest - t) <= slack) t = nearest;
    return t > path->start || (t == path->start && !path->resumed) ? t : INFINITY;
}

/* Leaves the initial state, then the event times, in w->values. */
static void evaluate_start(Workspace *w) {
    clear_padded(w->stage, w->model.states);
    evaluate(w, START, w->trajectory.start, w->trajectory.first_row, w->stage, w->values, w->saved);
}

static void begin_trajectory(Workspace *w) {
    const count_t n = w->model.states, row = w->trajectory.first_row;
    const double t = w->trajectory.start;
    IntegratorState *s = w->state;
    const ConditionState never_fired = {t, 0, 0, 0, 0, 0};
    memset(s, 0, sizeof *s);
    s->t = t, s->controller.h = NAN, s->row = s->last_step_row = row;
    s->time_source = CONSTANT_TIME, s->running = s->perturbation.jumped = true;
    clear_padded(w->perturbation, n), evaluate_start(w);
    copy(w->y, w->values, n);
    EACH(event, w->model.events) w->pending[event] = false;
    EACH(which, w->model.conditions) w->conditions[which] = never_fired;
    EACH(slot, w->model.event_times) {
        w->event_times[slot] = snap_event_time(w, w->values[n + slot]);
        if (isnan(w->values[n + slot])) finish(w, NON_FINITE);
    }
}

static double span_of(const Trajectory *path) { return path->points[path->point_count - 1].time - path->start; }

static count_t source_of(const Workspace *w, count_t slot) {
    return w->model.time_moves[slot] ? slot : (count_t)CONSTANT_TIME;
}

/* Two things at the same time may move apart as the parameters change. A step of zero length between them
   changes no value, but its derivative is the flow over that gap ("Coinciding times", docs/numerics.md). */
static void set_time_source(Workspace *w, count_t source) {
    IntegratorState *s = w->state;
    const count_t root = source < CONSTANT_TIME ? ROOT_SOURCE(source) : NONE;
    if (source == s->time_source) return;
    if (root != NONE) { /* an earlier action at this time may have moved the state off this zero */
        evaluate(w, CONDITIONS, s->t, s->row, w->y, w->values, w->saved);
        if (!(fabs(w->values[root]) <= w->conditions[root].surface_band)) return;
    }
    w->fsal_valid = false;
    TapeEntry *e = w->recording ? draft_entry(w, STEP) : NULL;
    if (e) {
        e->event_time = source >= 0 ? source : NONE, e->root = root;
        take_step(w, e), commit_entry(w, e);
    }
    s->time_source = source;
}

/* In the state or the inputs: the slope and the Jacobian from before it are no guide to those after. */
static void note_jump(Workspace *w) {
    w->fsal_valid = false, w->state->kept.upkeep.uses = 0, w->state->perturbation.jumped = true;
}

static void evaluate_action(Workspace *w, const TapeEntry *e, real *out) {
    evaluate_at(w, w->model.event[e->event].action, e->t, e->t, e->last_dt, e->row, state_of(e), out,
                w->saved);
}

static void fire(Workspace *w, count_t index, count_t row) {
    const Event *event = w->model.event + index;
    IntegratorState *s = w->state;
    double *log = w->trajectory.event_log;
    if (log) log[2 * s->firings] = (double)index, log[2 * s->firings + 1] = s->t;
    s->firings++, w->pending[index] = false;
    TapeEntry *e = event->action == NONE ? NULL : draft_entry(w, ACTION);
    if (e) {
        e->event = index, e->row = row, note_jump(w);
        evaluate_action(w, e, w->y), commit_entry(w, e);
    }
    if (event->stop) {
        save_current_state(w, w->trajectory.point_count); /* all later samples read the final state */
        finish(w, STOPPED + index);
    } else if (event->trigger == WHEN &&
               is_zeno(w->conditions + event->condition, s->t, w->method.zeno_ratio, event->direction == GUARD)) {
        finish(w, EVENTS_PILED_UP);
    }
}

/* The first event, as written, that is pending or whose time has come; else the number of events. */
static count_t first_due_event(const Workspace *w, count_t *slot) {
    count_t first = 0;
    while (first < w->model.events && !w->pending[first]) first++;
    *slot = NONE;
    EACH(i, w->model.event_times)
        if (w->event_times[i] <= w->state->t && w->model.event_of_time[i] < first)
            *slot = i, first = w->model.event_of_time[i];
    return first;
}

static void handle_point(Workspace *w, const SchedulePoint *point) {
    IntegratorState *s = w->state;
    set_time_source(w, CONSTANT_TIME);
    if (point->kind == SAMPLE) save_current_state(w, s->cursor + 1);
    else if (point->kind == INPUT) s->cursor++, s->row = point->row, note_jump(w);
    else s->cursor++, fire(w, point->kind, point->row);
}

static void handle_event(Workspace *w, count_t index, count_t slot) {
    const Event *event = w->model.event + index;
    if (slot != NONE) set_time_source(w, source_of(w, slot)), w->event_times[slot] = INFINITY;
    else if (event->trigger == WHEN) set_time_source(w, ROOT_SOURCE(event->condition));
    fire(w, index, event->trigger == EVERY_STEP ? w->state->last_step_row : w->state->row);
}

/* Handles one thing that is due now, if there is any: inputs first, then events as written, then samples. */
static bool handle_due_event(Workspace *w) {
    count_t slot;
    const count_t event = first_due_event(w, &slot), cursor = w->state->cursor;
    const SchedulePoint *point = cursor < w->trajectory.point_count ? w->trajectory.points + cursor : NULL;
    const bool point_due = point && point->time <= w->state->t, event_due = event < w->model.events;
    if (point_due && (!event_due || (point->kind != SAMPLE && point->kind < event))) handle_point(w, point);
    else if (event_due) handle_event(w, event, slot);
    else if (!point) finish(w, REACHED_END);
    else return false;
    return true;
}

static double choose_initial_step(Workspace *w, double to_tstop) {
    const IntegratorState *s = w->state;
    const StepControl *control = &w->method.control;
    const count_t n = w->model.states;
    real *slope = w->base, *change = w->y_next;
    evaluate(w, FIELD, s->t, s->row, w->y, slope, w->saved);
    const double slope_norm = scaled_norm(control, slope, w->y);
    const double trial = trial_step_size(control, scaled_norm(control, w->y, w->y), slope_norm, to_tstop);
    EACH(j, n) w->stage[j] = w->y[j] + (real)trial * slope[j];
    evaluate(w, FIELD, s->t + trial, s->row, w->stage, change, w->saved);
    add_scaled(change, -1, slope, n);
    const double change_norm = scaled_norm(control, change, w->y);
    const double h = initial_step_size(control, w->method.tableau.error_order, trial, slope_norm, change_norm);
    return larger(h, MAX_FACTOR * shortest_step(s->t, span_of(&w->trajectory)));
}

static void propose_step(Workspace *w, TapeEntry *e) {
    const StepControl *control = &w->method.control;
    const SchedulePoint *point = w->trajectory.points + w->state->cursor;
    Controller *controller = &w->state->controller;
    count_t slot = NONE;
    EACH(i, w->model.event_times) if (slot == NONE || w->event_times[i] < w->event_times[slot]) slot = i;
    const double tstop = slot == NONE ? point->tstop : smaller(point->tstop, w->event_times[slot]);
    if (control->adaptive && isnan(controller->h)) controller->h = choose_initial_step(w, tstop - e->t);
    e->t_next = control->adaptive ? adaptive_t_next(controller, control, e->t, tstop)
                                  : fixed_t_next(control, point->grid_start, point->grid_end, e->t, tstop);
    e->t_end = e->t_next, e->theta = 1, e->stiff = w->state->stiffness.stiff;
    if (slot != NONE && e->t_next == w->event_times[slot]) e->event_time = source_of(w, slot);
}

static double mean_square_error(Workspace *w, const TapeEntry *e, const real *weights) {
    error_estimate(w, e, weights, w->values);
    return scaled_mean_square(&w->method.control, e->t_next - e->t, w->values, w->y, w->y_next);
}

/* In units of the tolerance. NaN if the step is not finite, and infinite if Newton's method failed. */
static double error_norm(Workspace *w, const TapeEntry *e, bool converged) {
    const Tableau *tableau = tableau_of(w, e);
    if (!all_finite(w->y_next, w->model.states)) return NAN;
    double error = mean_square_error(w, e, tableau->error);
    if (tableau->coarse_error) error = blended(error, mean_square_error(w, e, tableau->coarse_error));
    return converged || isnan(error) ? sqrt(error) : INFINITY;
}

/* Hairer's estimate, from the last two stages, which are at the same time. */
static double h_rho(Workspace *w, const TapeEntry *e, bool perturbed) {
    const real *slopes = w->method.slope_gap, *states = w->method.state_gap;
    if (perturbed) return sqrt(perturbed_square(w, e, slopes) / perturbed_square(w, e, states));
    return sqrt(mean_square_error(w, e, slopes) / mean_square_error(w, e, states));
}

/* `perturbed` says that the perturbation, and not the solution, has limited the step. */
static void choose_next_tableau(Workspace *w, const TapeEntry *e, bool accepted, bool perturbed) {
    IntegratorState *s = w->state;
    const Trajectory *path = &w->trajectory;
    const double h = e->t_next - e->t, cost = w->method.stiff_cost;
    const double room = smaller(path->points[s->cursor].tstop - e->t, w->method.control.max_step);
    const double to_end = path->points[path->point_count - 1].time - e->t;
    if (e->stiff) note_stiff_step(&s->stiffness, &s->controller, cost, accepted ? h : 0);
    else if (stiffness_test_is_due(&s->stiffness, s->accepted + s->rejected, cost, h, room, to_end))
        note_explicit_step(&s->stiffness, h, h_rho(w, e, perturbed));
}

/* Whether the step is accepted. It ends the trajectory if no step can be. */
static bool control_step(Workspace *w, const TapeEntry *e, bool converged) {
    IntegratorState *s = w->state;
    if (!w->method.control.adaptive) {
        if (!all_finite(w->y_next, w->model.states)) finish(w, NON_FINITE);
        return s->running;
    }
    const double own = error_norm(w, e, converged);
    const bool perturbs = w->differentiated && w->method.control.perturbs && own <= 1 && perturbation_is_due(w, e);
    const double span = span_of(&w->trajectory);
    const double error = perturbs ? larger(own, perturbation_error(w, e, own, shortest_step(e->t, span))) : own;
    const bool accepted = accept_step(&s->controller, tableau_of(w, e)->error_order, e->t_next - e->t, error);
    if (w->method.stiff_tableau.stages) choose_next_tableau(w, e, accepted, error > own);
    s->rejected += !accepted;
    if (step_underflows(&s->controller, e->t, span)) finish(w, isnan(error) ? NON_FINITE : STEP_UNDERFLOW);
    /* The first slope does not depend on the step size, so a shorter step would fail too. */
    if (isnan(error) && !all_finite(slope_of(w, e, 0), w->model.states)) finish(w, NON_FINITE);
    return accepted && s->running;
}

/* Ends the step at its first root, if it has one, and makes every event with a root at that time pending. */
static void truncate_at_root(Workspace *w, TapeEntry *e) {
    const double first = find_roots(w, e);
    EACH(which, w->model.conditions) if (has_penetrated(w, e, which)) finish(w, EVENTS_PILED_UP);
    if (isinf(first) || !w->state->running) return;
    const double h = e->t_next - e->t, time = smaller(time_at(e, first), e->t_next);
    const double slack = w->method.same_time * larger(fabs(time), fabs(e->t));
    const double nearby = smaller(w->trajectory.points[first_point_from(w, time - slack)].time, e->t_next);
    const bool snaps = fabs(nearby - time) <= slack;
    e->t_end = snaps ? nearby : time, e->theta = snaps ? (nearby - e->t) / h : first;
    dense_output(w, e, e->theta, w->y_next);
    shorten_after_event(&w->state->controller, e->theta);
    for (count_t which = w->model.conditions - 1; which >= 0; which--) {
        if (!((w->roots[which] - first) * h <= slack)) continue;
        e->root = which, w->pending[w->model.event_of_condition[which]] = true;
        note_root(w, e, which);
    }
}

static void commit_step(Workspace *w, TapeEntry *e) {
    IntegratorState *s = w->state;
    if (w->method.control.adaptive) save_samples(w, e, first_point_from(w, e->t_end));
    keep_fsal(w, e), commit_entry(w, e);
    copy_state(w->y, w->y_next, w->model.states);
    s->t = e->t_end, s->last_dt = e->t_end - e->t, s->last_step_row = e->row, s->accepted++;
    s->stiff_steps += e->stiff, s->longest_dt = larger(s->longest_dt, s->last_dt);
    s->time_source = e->root == NONE ? e->event_time : ROOT_SOURCE(e->root);
    EACH(event, w->model.events) w->pending[event] |= w->model.event[event].trigger == EVERY_STEP;
}

static void attempt_step(Workspace *w) {
    if (w->state->accepted + w->state->rejected >= w->method.control.max_steps) finish(w, STEP_BUDGET);
    TapeEntry *e = w->state->running ? draft_entry(w, STEP) : NULL;
    if (!e) return;
    propose_step(w, e);
    if (!control_step(w, e, take_step(w, e))) return;
    if (w->model.conditions) truncate_at_root(w, e);
    if (w->state->running) commit_step(w, e);
}

static bool may_continue(Workspace *w) {
    if (w->outcome == DONE && is_interrupted(w)) w->outcome = INTERRUPTED;
    return w->outcome == DONE;
}

/* One pass of the loop: it handles one due event, or attempts one step. */
static void advance(Workspace *w) {
    if (!handle_due_event(w)) attempt_step(w);
}

static void integrate(Workspace *w) {
    while (w->state->running && may_continue(w)) advance(w);
}

#endif
