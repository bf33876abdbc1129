/* The step loop of one trajectory. At one time, inputs come first, then events as written, then samples. */
#include <stdlib.h>

#include "solver.h"

static void read_sample(Walk *w, const Mark *mark, double t, const real *state) {
    NodeSample *sample = w->samples + mark->sample;
    EACH(j, N) sample->state[j] = state[j];
    node_call_at(w->model, CHANNELS, t, mark->time, 0, mark->row, state, sample->channel);
}

/* An event time within rounding of a mark is that mark's time; one before the start never comes. */
static double snapped(const Walk *w, double absolute) {
    const double origin = w->model->trajectory->start;
    double t = absolute - origin, nearest = 0;
    EACH(i, w->mark_count) if (fabs(w->marks[i].time - t) < fabs(nearest - t)) nearest = w->marks[i].time;
    if (fabs(nearest - t) <= NEAR * nearest + 2 * EPSILON * fabs(nearest + origin)) t = nearest;
    return t >= 0 ? t : INFINITY;
}

static void begin(Walk *w, const real *initial) {
    const NodeTrajectory *data = w->model->trajectory;
    const double needed = w->marks[w->mark_count - 1].time / LONGEST_STEP + 2.0 * (double)w->mark_count;
    real values[N + EVENT_TIMES + 1];
    w->budget = (long)smaller(MAX_STEPS > 0 ? MAX_STEPS : SPARE_STEPS + needed, 2e9);
    w->row = w->held_row = data->t[0] > data->start ? NONE : 0;
    w->h = NAN, w->running = true;
    call(w, START, 0, w->y, values);
    EACH(j, N) w->y[j] = initial ? initial[j] : values[j];
    EACH(slot, EVENT_TIMES) {
        w->event_times[slot] = snapped(w, values[N + slot]);
        if (isnan(values[N + slot])) finish(w, NODE_NON_FINITE);
    }
}

static void fire(Walk *w, long index, long row) {
    const Event *event = node_events + index;
    w->pending[index] = false;
    if (node_functions[FIRST_ACTION + index].kernel) {
        node_call_at(w->model, FIRST_ACTION + (int)index, w->t, w->t, w->dt, row, w->y, w->next);
        EACH(j, N) w->y[j] = w->next[j];
        w->carrying = false;
    }
    if (event->stop) {
        for (; w->cursor < w->mark_count; w->cursor++)
            if (w->marks[w->cursor].kind == SAMPLE) read_sample(w, w->marks + w->cursor, w->t, w->y);
        finish(w, NODE_STOPPED + (int)index);
    } else if (event->trigger == WHEN && node_piles_up(w->conditions + event->place, w->t)) {
        finish(w, NODE_EVENTS_PILED_UP);
    }
}

static void take_mark(Walk *w) {
    const Mark *mark = w->marks + w->cursor++;
    if (mark->on_grid) w->grid_start = w->t;
    if (mark->kind == SAMPLE) read_sample(w, mark, w->t, w->y);
    if (mark->kind == INPUT) w->row = mark->row, w->carrying = false;
    if (NODE_EVENTS > 0 && mark->kind >= 0) fire(w, mark->kind, mark->row);
}

/* The first event as written that is pending or whose time has come, else the number of events. */
static long first_event(const Walk *w, long *slot) {
    long first = 0;
    while (first < NODE_EVENTS && !w->pending[first]) first++;
    EACH(i, EVENT_TIMES)
        if (w->event_times[i] <= w->t && node_event_of_time[i] < first)
            *slot = i, first = node_event_of_time[i];
    return first;
}

/* Does the next thing that is due, if there is one. */
static bool do_chore(Walk *w) {
    long slot = NONE;
    const long event = first_event(w, &slot);
    const Mark *mark = w->cursor < w->mark_count ? w->marks + w->cursor : NULL;
    if (mark && mark->time <= w->t &&
        (event == NODE_EVENTS || (mark->kind != SAMPLE && mark->kind < event))) {
        take_mark(w);
    } else if (event < NODE_EVENTS) {
        if (slot != NONE) w->event_times[slot] = INFINITY;
        fire(w, event, node_events[event].trigger == EVERY_STEP ? w->held_row : w->row);
    } else if (!mark) {
        finish(w, NODE_REACHED_END);
    } else {
        return false;
    }
    return true;
}

static void accept(Walk *w, bool crossed) {
    real state[N + 1] = {0};
    for (; w->marks[w->cursor].time < w->end; w->cursor++) { /* only samples lie inside a step */
        const Mark *mark = w->marks + w->cursor;
        node_interpolate(w, (mark->time - w->t) / (w->goal - w->t), state, NULL);
        read_sample(w, mark, mark->time, state);
    }
    EACH(j, N) w->y[j] = w->next[j];
    w->carrying = CARRIED > 0 && !crossed;
    if (w->carrying) EACH(j, N) w->slopes[0][j] = w->slopes[CARRIED][j];
    w->dt = w->end - w->t, w->t = w->end, w->held_row = w->row;
    EACH(event, NODE_EVENTS) w->pending[event] |= node_events[event].trigger == EVERY_STEP;
}

static void attempt(Walk *w) {
    double stop = w->marks[w->cursor].stop;
    EACH(slot, EVENT_TIMES) stop = smaller(stop, w->event_times[slot]);
    if (w->steps++ >= w->budget) finish(w, NODE_STEP_BUDGET);
    if (!w->running || !node_try_step(w, stop)) return;
    const bool crossed = WHEN_EVENTS > 0 && node_cut_at_crossings(w);
    if (w->running) accept(w, crossed);
}

static void solve(Walk *w, const real *initial) {
    if (N == 0) { /* a function of the rows, with nothing to solve */
        for (const Mark *mark = w->marks; mark < w->marks + w->mark_count; mark++)
            if (mark->kind == SAMPLE) read_sample(w, mark, w->t = mark->time, w->y);
        return;
    }
    begin(w, initial);
    while (w->running)
        if (!do_chore(w)) attempt(w);
}

/* How many samples stand. After a stop, the next one moves to that time. */
static long trim(Walk *w, double end) {
    double before = -1;
    for (const Mark *mark = w->marks; mark < w->marks + w->mark_count; mark++) {
        if (mark->kind != SAMPLE) continue;
        if (mark->time > w->t) {
            w->samples[mark->sample].t = end;
            return mark->sample + (w->status >= NODE_STOPPED && before < w->t);
        }
        before = mark->time;
    }
    return w->marks[w->mark_count - 1].sample + 1;
}

NodeResult node_simulate(NodeModel *model, const NodeTrajectory *data, const NodeRequest *request,
                         NodeSample *samples) {
    Mark *marks;
    const long count = node_mark(data, request, samples, &marks);
    NodeResult result = {count < 0 ? (int)count : NODE_BAD_REQUEST, data->start, 0};
    if (count > 0) {
        Walk w = {.model = model, .marks = marks, .samples = samples, .mark_count = count};
        model->trajectory = data;
        solve(&w, request->initial);
        if (node_observe(model, samples, marks[count - 1].sample + 1)) {
            result.status = w.status, result.end = w.t + data->start;
            result.samples = trim(&w, result.end);
        }
    }
    free(marks);
    return result;
}
