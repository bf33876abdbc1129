/* Merges a trajectory's rows with the times asked for, into the core's schedule points. */
#include <float.h>
#include <stdlib.h>

#include "solver.h"

typedef struct {
    const NodeTrajectory *data;
    const NodeRequest *request;
    NodeSample *samples;
    SchedulePoint *points;
    long count, capacity, sampled, asked, row; /* row is NONE before the first */
    double grid_start;
    bool failed;
} List;

/* Fixed steps are even between the points that are on the grid. Any other point cuts one step in two. */
static void add(List *list, double t, int kind, bool on_grid) {
    if (list->count == list->capacity) {
        SchedulePoint *more = realloc(list->points, (size_t)(2 * list->capacity + 64) * sizeof *more);
        list->failed |= !more;
        if (!more) return;
        list->points = more, list->capacity = 2 * list->capacity + 64;
    }
    const double time = t - list->data->start;
    const long row = list->row == NONE ? list->data->rows : list->row;
    list->points[list->count++] =
        (SchedulePoint){time, time, list->grid_start, on_grid ? time : NAN, kind, row, list->sampled};
    if (on_grid) list->grid_start = time;
    if (kind != SAMPLE) return;
    NodeSample *sample = list->samples + list->sampled++;
    const bool at_row =
        list->row != NONE && (list->row == list->data->rows - 1 || list->data->t[list->row] == t);
    sample->t = t, sample->row = list->row + !at_row;
}

/* A time within rounding of `previous` or `next` is that time: one more tiny step would fire `every_step`
 * events. */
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
    if (inputs_change(data, row) || !node_method.control.adaptive) add(list, data->t[row], INPUT, true);
    EACH(event, NODE_EVENTS) {
        const int column = node_event_columns[event];
        if (column != NONE && data->table[row * NODE_COLUMNS + column] != 0)
            add(list, data->t[row], (int)event, true);
    }
    if (row < list->request->rows) add(list, data->t[row], SAMPLE, true);
}

static void add_forecast(List *list) {
    const NodeRequest *request = list->request;
    const double last = list->data->t[list->data->rows - 1], spacing = list->data->spacing;
    for (double k = 0;
         !node_method.control.adaptive && spacing > 0 && list->asked < request->count && !list->failed; k++) {
        add_times_between(list, last + k * spacing, last + (k + 1) * spacing);
        add(list, last + (k + 1) * spacing, INPUT, true);
    }
    while (list->asked < request->count) add(list, fmax(request->times[list->asked++], last), SAMPLE, true);
}

/* Fills in each point's tstop and grid_end, and says how many points lead up to the last sample. */
static long look_ahead(List *list) {
    long count = 0;
    double tstop = 0, grid_end = list->points[list->count - 1].time;
    for (long i = list->count - 1; i >= 0; i--) {
        SchedulePoint *point = list->points + i;
        if (!count && point->kind == SAMPLE) count = i + 1;
        if (!node_method.control.adaptive || point->kind != SAMPLE || i + 1 == count) tstop = point->time;
        if (!isnan(point->grid_end)) grid_end = point->grid_end;
        point->tstop = tstop, point->grid_end = grid_end;
    }
    return count;
}

static bool in_order(double start, const double *times, long count) {
    EACH(i, count) if (!(times[i] >= (i ? times[i - 1] : start) && isfinite(times[i]))) return false;
    return true;
}

long node_schedule(const NodeTrajectory *data, const NodeRequest *request, NodeSample *samples,
                   SchedulePoint **points) {
    List list = {data, request, samples, NULL, 0, 0, 0, 0, NONE, 0, false};
    const bool counted = request->rows >= 0 && request->count >= 0 && request->rows + request->count > 0;
    *points = NULL;
    if (!counted || data->rows < 1 || request->rows > data->rows ||
        !in_order(data->start, data->t, data->rows) || !in_order(data->start, request->times, request->count))
        return NODE_BAD_REQUEST;
    EACH(row, data->rows) {
        const double previous = row ? data->t[row - 1] : data->start;
        if (data->t[row] > previous) add_times_between(&list, previous, data->t[row]);
        add_row(&list, row);
    }
    add_forecast(&list);
    *points = list.points;
    return list.failed ? NODE_OUT_OF_MEMORY : look_ahead(&list);
}
