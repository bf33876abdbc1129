/* The step loop of one trajectory. It computes what the torch engine's walk defines. */
#include "worker.h"

static count_t output_of(const Worker *w, count_t mark) {
    return (w->first_output + w->job->schedule.samples_before[mark]) * w->model.outputs;
}

/* Reads one of a record's samples. The state that it saw is left in w->stage, and its frame in w->frame. */
static void read_sample(Worker *w, const Record *r, count_t mark, real *out) {
    const Schedule *s = &w->job->schedule;
    const double t = r->kind == STEP ? s->time[mark] : r->t;
    if (r->kind == STEP) interpolate(w, r, (t - r->t) / (r->goal - r->t), w->stage);
    call_at(w, READOUT, t, s->time[mark], 0, s->row[mark], r->kind == STEP ? w->stage : state_of(r), out,
            w->frame);
}

#define EACH_SAMPLE(mark, w, r)                                                                    \
    for (count_t mark = (r)->first_mark; mark < (r)->first_mark + (r)->marks; mark++)              \
        if ((w)->job->schedule.kind[mark] == SAMPLE)

static void read_up_to(Worker *w, Record *r, count_t end) {
    r->marks = end - r->first_mark;
    EACH_SAMPLE(mark, w, r) read_sample(w, r, mark, w->call->outputs + output_of(w, mark));
    w->place->cursor = end;
}

static void read_here(Worker *w, count_t end) {
    Record *r = draft(w, READING);
    if (!r) return;
    read_up_to(w, r, end);
    commit(w, r);
}

/* From the origin. An event time within rounding of a mark is that mark's time; a past one is infinite. */
static double snapped(const Worker *w, double absolute) {
    const Schedule *s = &w->job->schedule;
    const double start = s->start[w->member];
    double t = absolute - w->origin, nearest = start;
    for (count_t mark = s->offsets[w->member]; mark < w->last_mark; mark++)
        if (fabs(s->time[mark] - t) < fabs(nearest - t)) nearest = s->time[mark];
    if (fabs(nearest - t) <=
        w->method.near * fabs(nearest) + 2 * w->method.epsilon * fabs(nearest + w->origin))
        t = nearest;
    return t > start || (t == start && !s->resumed[w->member]) ? t : INFINITY;
}

static void call_start(Worker *w) {
    const Schedule *s = &w->job->schedule;
    clear_padded(w->stage, w->model.states);
    call(w, START, s->start[w->member], s->first_row[w->member], w->stage, w->values, w->frame);
}

static void begin(Worker *w) {
    const Schedule *s = &w->job->schedule;
    const double t = s->start[w->member];
    const count_t row = s->first_row[w->member], n = w->model.states;
    *w->place = (Place){.t = t, .h = NAN, .last_mark = t, .cursor = s->offsets[w->member], .row = row,
                        .held_row = row, .anchor = FIXED, .running = true};
    w->carrying = false, w->tape.used = w->last_size = 0;
    call_start(w);
    copy(w->y, w->values, n);
    EACH(event, w->model.events) w->pending[event] = false;
    EACH(which, w->model.conditions) w->condition[which] = (Condition){.last = t};
    EACH(slot, w->model.times) {
        w->event_times[slot] = snapped(w, w->values[n + slot]);
        if (isnan(w->values[n + slot])) finish(w, NON_FINITE);
    }
}

static count_t anchor_of(const Worker *w, count_t slot) { return w->model.time_moves[slot] ? slot : FIXED; }

/* Things at one time may move apart as parameters change: a step of no length lies between them. */
static void tie_time(Worker *w, count_t anchor) {
    Place *p = w->place;
    if (anchor == p->anchor || anchor == ANY) return;
    if (anchor < ANY) { /* an earlier action may have moved the state off this condition's zero */
        call(w, CONDITIONS, p->t, p->row, w->y, w->values, w->frame);
        if (!(fabs(w->values[ROOT_ANCHOR(anchor)]) <= w->condition[ROOT_ANCHOR(anchor)].rest)) return;
    }
    w->carrying = false;
    Record *r = w->recording ? draft(w, STEP) : NULL;
    if (r) {
        r->target = anchor >= 0 ? anchor : NONE, r->root = anchor < ANY ? ROOT_ANCHOR(anchor) : NONE;
        take_stages(w, r);
        commit(w, r);
    }
    p->anchor = anchor;
}

static void act(Worker *w, const Record *r, real *out) {
    call_at(w, w->model.event[r->event].action, r->t, r->t, r->dt, r->row, state_of(r), out, w->frame);
}

static void fire(Worker *w, count_t index, count_t row) {
    const Event *event = w->model.event + index;
    Place *p = w->place;
    if (w->call->firing_log) {
        double *entry = w->call->firing_log + 2 * (w->call->firing_positions[w->position] + p->firings);
        entry[0] = (double)index, entry[1] = p->t;
    }
    p->firings++;
    w->pending[index] = false;
    Record *r = event->action == NONE ? NULL : draft(w, ACTION);
    if (r) {
        r->event = index, r->row = row;
        act(w, r, w->y);
        commit(w, r);
        w->carrying = false;
    }
    if (event->stop) {
        read_here(w, w->last_mark); /* the samples that are left all read the final state */
        finish(w, STOPPED + index);
    } else if (event->trigger == WHEN && piles_up(w, w->condition + event->condition)) {
        finish(w, EVENTS_PILED_UP);
    }
}

/* The first event as written that is pending or whose time has come, else the number of events. */
static count_t first_event(const Worker *w, count_t *slot) {
    count_t first = 0;
    while (first < w->model.events && !w->pending[first]) first++;
    *slot = NONE;
    EACH(i, w->model.times)
        if (w->event_times[i] <= w->place->t && w->model.event_of_time[i] < first)
            first = w->model.event_of_time[*slot = i];
    return first;
}

static void take_mark(Worker *w) {
    Place *p = w->place;
    const count_t kind = w->job->schedule.kind[p->cursor], row = w->job->schedule.row[p->cursor];
    tie_time(w, FIXED);
    p->last_mark = p->t;
    if (kind == SAMPLE) {
        read_here(w, p->cursor + 1);
        return;
    }
    p->cursor++;
    if (kind == INPUT) p->row = row, w->carrying = false;
    else fire(w, kind, row);
}

static void take_event(Worker *w, count_t index, count_t slot) {
    const Event *event = w->model.event + index;
    if (slot != NONE) tie_time(w, anchor_of(w, slot));
    else if (event->trigger == WHEN) tie_time(w, ROOT_ANCHOR(event->condition));
    if (slot != NONE) w->event_times[slot] = INFINITY;
    fire(w, index, event->trigger == EVERY_STEP ? w->place->held_row : w->place->row);
}

/* Does the next thing that is due, if any: inputs, then events as written, then samples. */
static bool do_chore(Worker *w) {
    const Schedule *s = &w->job->schedule;
    const Place *p = w->place;
    count_t slot;
    const count_t event = first_event(w, &slot);
    const bool marks_left = p->cursor < w->last_mark, due = marks_left && s->time[p->cursor] <= p->t;
    if (due && (event == w->model.events || (s->kind[p->cursor] != SAMPLE && s->kind[p->cursor] < event)))
        take_mark(w);
    else if (event < w->model.events) take_event(w, event, slot);
    else if (!marks_left) finish(w, REACHED_END);
    else return false;
    return true;
}

static void propose(Worker *w, Record *r) {
    const double mark = w->job->schedule.stops[w->place->cursor];
    count_t slot = NONE;
    EACH(i, w->model.times) if (slot == NONE || w->event_times[i] < w->event_times[slot]) slot = i;
    const double stop = slot == NONE ? mark : smaller(mark, w->event_times[slot]);
    r->goal = r->end = w->method.adaptive ? adaptive_goal(w, stop) : fixed_goal(w, mark, stop);
    r->fraction = 1;
    if (slot != NONE && r->goal == w->event_times[slot]) r->target = anchor_of(w, slot);
}

static void accept(Worker *w, Record *r) {
    Place *p = w->place;
    if (w->method.adaptive) read_up_to(w, r, first_mark_from(w, r->end));
    commit(w, r);
    copy_state(w->y, w->next, w->model.states);
    w->carrying = false;
    if (w->method.carried != NONE && r->root == NONE) carry_slope(w, r, w->method.carried);
    p->t = r->end, p->dt = r->end - r->t, p->held_row = r->row, p->accepted++;
    p->anchor = r->root == NONE ? r->target : ROOT_ANCHOR(r->root);
    EACH(event, w->model.events) w->pending[event] |= w->model.event[event].trigger == EVERY_STEP;
}

static void attempt(Worker *w) {
    if (w->place->accepted + w->place->rejected >= w->method.budget) finish(w, STEP_BUDGET);
    Record *r = w->place->running ? draft(w, STEP) : NULL;
    if (!r) return;
    propose(w, r);
    if (!judge(w, r, take_stages(w, r))) return;
    if (w->model.conditions) cut_at_crossings(w, r);
    if (w->place->running) accept(w, r);
}

static bool may_go_on(Worker *w) {
    if (*w->job->interrupt) w->outcome = INTERRUPTED;
    return w->outcome == DONE;
}

/* Makes up to this many moves, and says whether the trajectory is still running. */
static bool advance(Worker *w, count_t moves) {
    while (moves-- && w->place->running && may_go_on(w))
        if (!do_chore(w)) attempt(w);
    return w->place->running && w->outcome == DONE;
}
