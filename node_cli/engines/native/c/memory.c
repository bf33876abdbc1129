/* Workers and their tapes. Running out of memory is an outcome, never a crash. */
#include "worker.h"

#define SLACK (PAD * sizeof(real)) /* kernels may read one vector past an array */

static bool reserve(Worker *w, Buffer *buffer, size_t more) {
    if (buffer->used + more + SLACK <= buffer->capacity) return true;
    const size_t capacity = ALIGNED(2 * (buffer->used + more) + SLACK);
    unsigned char *data = aligned_alloc(64, capacity);
    if (!data) {
        w->outcome = OUT_OF_MEMORY;
        return false;
    }
    if (buffer->used) memcpy(data, buffer->data, buffer->used);
    free(buffer->data);
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

/* Zeroed memory that lives as long as the worker. */
static void *own(Worker *w, size_t bytes) {
    void *block = reserve(w, &w->owned, sizeof block) ? aligned_alloc(64, ALIGNED(bytes + SLACK)) : NULL;
    if (!block) {
        w->outcome = OUT_OF_MEMORY;
        return NULL;
    }
    memcpy(w->owned.data + w->owned.used, &block, sizeof block);
    w->owned.used += sizeof block;
    return memset(block, 0, ALIGNED(bytes + SLACK));
}

static real *reals(Worker *w, count_t n) { return own(w, (size_t)PADDED(n) * sizeof(real)); }

/* The next record. It is on the tape only once it is committed. */
static Record *draft(Worker *w, count_t kind) {
    const size_t size = kind == STEP ? w->step_size : w->move_size;
    if (!reserve(w, &w->tape, size)) return NULL;
    Record *r = (Record *)(w->tape.data + w->tape.used);
    const Place *p = w->place;
    r->kind = kind, r->size = size, r->previous_size = w->last_size;
    r->row = p->row, r->live = p->anchor != FIXED, r->first_mark = p->cursor, r->marks = 0;
    r->event = r->target = r->root = NONE;
    r->t = r->goal = r->end = p->t, r->dt = p->dt, r->fraction = 0;
    copy_state(state_of(r), w->y, w->model.states);
    return r;
}

static void commit(Worker *w, const Record *r) {
    if (!w->recording) return;
    w->tape.used += r->size;
    w->last_size = r->size;
}

static count_t largest(count_t a, count_t b) { return a > b ? a : b; }

static void own_contexts(Worker *w) {
    count_t frame = 0;
    if (!(w->context = own(w, (size_t)w->model.functions * sizeof(Context)))) return;
    EACH(f, w->model.functions) {
        const Function *function = w->model.function + f;
        if (!function->kernel) continue;
        w->context[f] = (Context){.fixed = function->fixed,
                                  .prepared = reals(w, function->kernel->prepared),
                                  .scratch = reals(w, function->kernel->scratch),
                                  .queue = reals(w, function->kernel->queue)};
        frame = largest(frame, function->kernel->frame);
    }
    w->frame = reals(w, frame);
}

static void own_place(Worker *w) {
    const Model *m = &w->model;
    const size_t y = ALIGNED(sizeof(Place)), times = y + (size_t)w->stride * sizeof(real);
    const size_t conditions = times + (size_t)m->times * sizeof(double);
    const size_t pending = conditions + (size_t)m->conditions * sizeof(Condition);
    w->place_size = ALIGNED(pending + (size_t)m->events * sizeof(bool));
    unsigned char *block = own(w, w->place_size);
    if (!block) return;
    w->place = (Place *)block, w->y = (real *)(block + y), w->event_times = (double *)(block + times);
    w->condition = (Condition *)(block + conditions), w->pending = (bool *)(block + pending);
}

static void own_arrays(Worker *w) {
    const Model *m = &w->model;
    const count_t n = m->states, stages = w->method.stages;
    const count_t widest = largest(largest(n + m->times, m->outputs), m->conditions);
    real **const states[] = {&w->stage, &w->next, &w->base, &w->scale, &w->by_start, &w->by_stage};
    EACH(i, 6) *states[i] = reals(w, n);
    w->values = reals(w, widest), w->seed = reals(w, widest), w->unused = reals(w, m->locals);
    w->carry = reals(w, w->stride + w->frame_size), w->by_slopes = reals(w, stages * w->stride);
    w->adjoint = reals(w, n + 2 + m->times);
    w->samples = own(w, (size_t)m->conditions * CROSSING_NODES * sizeof(double));
    w->roots = own(w, (size_t)m->conditions * sizeof(double));
    w->swing = own(w, (size_t)m->conditions * sizeof(double));
    if (w->method.implicit)
        w->matrices = reals(w, stages * n * n), w->pivots = own(w, (size_t)(stages * n) * sizeof(count_t));
}

void worker_free(Worker *w) {
    if (!w) return;
    for (size_t at = 0; at < w->owned.used; at += sizeof(void *)) free(*(void **)(w->owned.data + at));
    free(w->owned.data), free(w->tape.data), free(w->snapshots.data), free(w->shared.data), free(w);
}

Worker *worker_new(const Job *job) {
    Worker *w = aligned_alloc(64, ALIGNED(sizeof *w)); /* two workers never share a cache line */
    if (!w) return NULL;
    *w =
        (Worker){.job = job, .model = job->model, .method = job->method, .stride = PADDED(job->model.states)};
    w->frame_size = job->model.function[FIELD].kernel->frame;
    w->move_size = ALIGNED(sizeof(Record)) + (size_t)w->stride * sizeof(real);
    w->step_size = w->move_size + (size_t)(w->method.stages * (w->stride + w->frame_size)) * sizeof(real);
    own_contexts(w), own_place(w), own_arrays(w);
    if (w->outcome == DONE) return w;
    worker_free(w);
    return NULL;
}
