/* One trajectory's solve and derivative: by a whole tape, by checkpoints, or forward. */
#include "worker.h"

static count_t adjoint_size(const Worker *w) { return w->model.states + 2 + w->model.times; }
static bool succeeded(const Worker *w) { return w->place->status >= REACHED_END && w->outcome == DONE; }

/* Pulls the adjoint back through the tape, which is then empty. */
static void sweep(Worker *w) {
    while (w->tape.used && may_go_on(w)) {
        const Record *r = (const Record *)(w->tape.data + (w->tape.used -= w->last_size));
        w->factored = NULL;
        pull_record(w, r, true);
        w->last_size = r->previous_size;
    }
}

static void backprop(Worker *w) {
    advance(w, INT64_MAX);
    if (!succeeded(w)) return;
    clear_padded(w->adjoint, adjoint_size(w));
    sweep(w);
    pull_start(w);
}

static unsigned char *snapshot(const Worker *w, count_t i) {
    return w->snapshots.data + (size_t)i * w->place_size;
}

static count_t save_snapshot(Worker *w, count_t count) {
    w->snapshots.used = (size_t)count * w->place_size;
    if (!reserve(w, &w->snapshots, w->place_size)) return count;
    memcpy(snapshot(w, count), w->place, w->place_size);
    return count + 1;
}

/* Snapshots are thinned as the walk grows, so that their number and spacing both go as its square root. */
static void checkpoint(Worker *w) {
    count_t count = 0, spacing = 16;
    w->recording = false;
    do {
        if (count == 4 * spacing) {
            for (count_t i = 1; i < count / 2; i++) memcpy(snapshot(w, i), snapshot(w, 2 * i), w->place_size);
            count /= 2, spacing *= 2;
        }
        count = save_snapshot(w, count);
    } while (advance(w, spacing));
    if (!succeeded(w)) return;
    const Place final = *w->place;
    w->recording = true;
    clear_padded(w->adjoint, adjoint_size(w));
    while (count--) {
        memcpy(w->place, snapshot(w, count), w->place_size);
        w->carrying = false; /* the slope is computed again, to the same bits */
        advance(w, spacing);
        sweep(w);
    }
    pull_start(w);
    *w->place = final;
}

static count_t tangent_size(const Worker *w) { return PADDED(w->model.weights + w->model.locals); }

/* A row of a Jacobian is the pullback of one unit vector, chained with the tangents so far. */
static void begin_row(Worker *w, real *row) {
    memset(row, 0, (size_t)tangent_size(w) * sizeof(real));
    clear_padded(w->adjoint, adjoint_size(w));
    w->gradient = row, w->by_local = row + w->model.weights;
}

static void finish_row(Worker *w) {
    const count_t size = tangent_size(w);
    real *row = w->gradient;
    flush(w);
    EACH(j, adjoint_size(w)) {
        const real factor = w->adjoint[j], *tangent = w->tangents + j * size;
        if (factor != 0) EACH_VECTOR(i, size) store(row + i, load(row + i) + factor * load(tangent + i));
    }
}

static void sample_rows(Worker *w, const Record *r, count_t mark) {
    const count_t width = w->model.weights + w->model.locals;
    EACH(output, w->model.outputs) {
        begin_row(w, w->new_tangents);
        clear_padded(w->seed, w->model.outputs);
        w->seed[output] = 1;
        Pull p = begin_pull(w, r);
        pull_sample(w, r, r->kind == STEP ? &p : NULL, mark);
        if (r->kind == STEP) finish_pull(w, &p);
        finish_row(w);
        copy(w->call->by_weights + (output_of(w, mark) + output) * width, w->new_tangents, width);
    }
}

static void push_forward(Worker *w, const Record *r) {
    w->factored = NULL;
    EACH_SAMPLE(mark, w, r) sample_rows(w, r, mark);
    if (r->kind == READING) return;
    EACH(i, w->model.states + 2 * w->model.timed) {
        begin_row(w, w->new_tangents + i * tangent_size(w));
        w->adjoint[i] = 1;
        pull_record(w, r, false);
        finish_row(w);
    }
    real *const old = w->tangents;
    w->tangents = w->new_tangents, w->new_tangents = old;
}

static void start_tangents(Worker *w) {
    const count_t n = w->model.states, size = tangent_size(w);
    EACH(i, adjoint_size(w)) {
        begin_row(w, w->tangents + i * size);
        if (i == n || i == n + 1) continue;
        w->adjoint[i] = 1;
        pull_start(w);
        flush(w);
    }
    copy(w->new_tangents, w->tangents, adjoint_size(w) * size); /* the event times' rows never change */
}

static void forward(Worker *w) {
    if (!w->new_tangents) w->tangents = reals(w, adjoint_size(w) * tangent_size(w));
    if (!w->new_tangents && w->tangents) w->new_tangents = reals(w, adjoint_size(w) * tangent_size(w));
    if (!w->new_tangents) return;
    start_tangents(w);
    for (bool running = true; running; w->tape.used = w->last_size = 0) {
        running = advance(w, 1);
        for (size_t at = 0; at < w->tape.used; at += ((const Record *)(w->tape.data + at))->size)
            push_forward(w, (const Record *)(w->tape.data + at));
    }
}

static void solve_trajectory(Worker *w) {
    const count_t mode = w->call->mode;
    w->recording = mode != SOLVE;
    begin(w);
    if (mode == SOLVE) advance(w, INT64_MAX);
    else if (mode == BACKPROP) backprop(w);
    else if (mode == CHECKPOINT) checkpoint(w);
    else forward(w);
}
