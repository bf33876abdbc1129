/* Merges a trajectory's rows with the times asked for, into the list of what happens when. */
#include <float.h>
#include <stdlib.h>

#include "solver.h"

typedef struct {
    const NodeTrajectory *data;
    const NodeRequest *request;
    NodeSample *samples;
    Mark *marks;
    long count, capacity, sampled, asked, row;
    bool failed;
} List;

static void add(List *list, double t, int kind, bool on_grid) {
    if (list->count == list->capacity) {
        Mark *more = realloc(list->marks, (size_t)(2 * list->capacity + 64) * sizeof(Mark));
        list->failed |= !more;
        if (!more) return;
        list->marks = more, list->capacity = 2 * list->capacity + 64;
    }
    const Mark mark = {t - list->data->start, 0, 0, list->row, list->sampled, kind, on_grid};
    list->marks[list->count++] = mark;
    if (kind != SAMPLE) return;
    NodeSample *sample = list->samples + list->sampled++;
    const bool at_row =
        list->row != NONE && (list->row == list->data->rows - 1 || list->data->t[list->row] == t);
    sample->t = t, sample->row = list->row + !at_row;
    EACH(j, N) sample->state[j] = NAN;
    EACH(j, NODE_CHANNELS) sample->channel[j] = NAN;
}

/* A time within rounding of `previous` or `next` is that time: a sliver of a step would fire events. */
static void add_times_between(List *list, double previous, double next) {
    const double slack = 10 * SLIVER * (next - previous) + 4 * DBL_EPSILON * fabs(next);
    for (; list->asked < list->request->count; list->asked++) {
        const double t = list->request->times[list->asked];
        if (t >= next - slack) return;
        add(list, t <= previous + slack ? previous : t, SAMPLE, false);
    }
}

static bool inputs_change(const NodeTrajectory *data, long row) {
    EACH(j, NODE_INPUTS) {
        const real *cell = data->table + row * NODE_COLUMNS + j;
        if (NODE_TERMS > 1 || (row > 0 && *cell != *(cell - NODE_COLUMNS))) return true;
    }
    return false;
}

static void add_row(List *list, long row) {
    const NodeTrajectory *data = list->data;
    list->row = row;
    if (inputs_change(data, row)) add(list, data->t[row], INPUT, true);
    else if (!ADAPTIVE) add(list, data->t[row], LANDING, true);
    EACH(event, NODE_EVENTS)
        if (node_events[event].trigger == ROWS &&
            data->table[row * NODE_COLUMNS + node_events[event].place] != 0)
            add(list, data->t[row], (int)event, true);
    if (row < list->request->rows) add(list, data->t[row], SAMPLE, true);
}

static void add_forecast(List *list) {
    const NodeRequest *request = list->request;
    const double last = list->data->t[list->data->rows - 1], spacing = list->data->spacing;
    for (double k = 0; !ADAPTIVE && spacing > 0 && list->asked < request->count && !list->failed; k++) {
        add_times_between(list, last + k * spacing, last + (k + 1) * spacing);
        add(list, last + (k + 1) * spacing, LANDING, true);
    }
    while (list->asked < request->count) add(list, larger(request->times[list->asked++], last), SAMPLE, true);
}

/* Drops the marks after the last sample, once the others know what lies ahead of them. */
static long look_ahead(List *list) {
    long count = 0;
    double stop = 0, grid = list->marks[list->count - 1].time;
    for (long i = list->count - 1; i >= 0; i--) {
        Mark *mark = list->marks + i;
        if (!count && mark->kind == SAMPLE) count = i + 1;
        if (!ADAPTIVE || mark->kind != SAMPLE || i + 1 == count) stop = mark->time;
        if (mark->on_grid) grid = mark->time;
        mark->stop = stop, mark->grid = grid;
    }
    return count;
}

static bool in_order(double start, const double *times, long count) {
    EACH(i, count) if (!(times[i] >= (i ? times[i - 1] : start) && isfinite(times[i]))) return false;
    return true;
}

long node_mark(const NodeTrajectory *data, const NodeRequest *request, NodeSample *samples, Mark **marks) {
    List list = {data, request, samples, NULL, 0, 0, 0, 0, NONE, false};
    const bool counted = request->rows >= 0 && request->count >= 0 && request->rows + request->count > 0;
    *marks = NULL;
    if (!counted || data->rows < 1 || request->rows > data->rows ||
        !in_order(data->start, data->t, data->rows) || !in_order(data->start, request->times, request->count))
        return NODE_BAD_REQUEST;
    EACH(row, data->rows) {
        const double previous = row ? data->t[row - 1] : data->start;
        if (data->t[row] > previous) add_times_between(&list, previous, data->t[row]);
        add_row(&list, row);
    }
    add_forecast(&list);
    *marks = list.marks;
    return list.failed ? NODE_OUT_OF_MEMORY : look_ahead(&list);
}
