/* Shares the trajectories among threads. They go in chunks that each sum their own gradient, and the
   chunks are summed in order, so the result does not depend on the threads. */
#include <pthread.h>
#include <stdatomic.h>

#include "worker.h"

#define MAX_THREADS 64

typedef struct {
    const Call *call;
    atomic_long next_chunk;
    count_t *first_sample; /* of each member, among the outputs */
    real *partial;         /* a gradient for each chunk */
} Batch;

typedef struct {
    Worker *worker;
    Batch *batch;
} Task;

static count_t member_at(const Call *call, count_t position) {
    return call->members ? call->members[position] : position;
}

static void report(Worker *w) {
    const Call *call = w->call;
    const Place *p = w->place;
    count_t *counts = call->counts + 3 * w->position;
    counts[0] = p->status, counts[1] = p->accepted, counts[2] = p->rejected;
    call->end[w->position] = p->t;
    if (call->firings) call->firings[w->position] = p->firings;
    for (count_t i = output_of(w, p->cursor); i < output_of(w, w->last_mark); i++) call->outputs[i] = NAN;
}

static void solve_member(Worker *w, const Batch *batch, count_t position) {
    const Schedule *s = &w->job->schedule;
    const count_t member = member_at(w->call, position), locals = w->model.locals;
    w->member = member, w->position = position, w->last_mark = s->offsets[member + 1];
    w->first_output = batch->first_sample[position] - s->samples_before[s->offsets[member]];
    w->origin = s->origin[member], w->span = s->time[w->last_mark - 1] - s->start[member];
    w->local = locals ? w->call->local + member * locals : w->unused;
    w->by_local = locals && w->call->by_local ? w->call->by_local + position * locals : w->unused;
    EACH(i, locals) w->by_local[i] = 0;
    solve_trajectory(w);
    report(w);
}

static void *work(void *argument) {
    Worker *w = ((Task *)argument)->worker;
    Batch *batch = ((Task *)argument)->batch;
    const Call *call = w->call = batch->call;
    w->outcome = DONE;
    EACH(f, w->model.functions) {
        w->context[f].weights = call->weights, w->context[f].queued = 0;
        if (w->model.function[f].kernel) w->model.function[f].kernel->prepare(w->context + f);
    }
    for (count_t chunk;
         w->outcome == DONE && (chunk = atomic_fetch_add(&batch->next_chunk, 1)) < call->chunks;) {
        const count_t size = PADDED(w->model.weights);
        if (batch->partial)
            w->gradient = memset(batch->partial + chunk * size, 0, (size_t)size * sizeof(real));
        for (count_t i = chunk * call->count / call->chunks; i < (chunk + 1) * call->count / call->chunks;
             i++)
            solve_member(w, batch, i);
        flush(w);
    }
    return NULL;
}

static int run_threads(Worker **workers, Batch *batch) {
    pthread_t threads[MAX_THREADS];
    Task tasks[MAX_THREADS];
    count_t started = 1;
    int outcome = DONE;
    for (; started < batch->call->threads && started < MAX_THREADS; started++) {
        tasks[started] = (Task){workers[started], batch};
        if (pthread_create(threads + started, NULL, work, tasks + started))
            break; /* the others take its share */
    }
    work(&(Task){workers[0], batch});
    EACH(i, started) {
        if (i) pthread_join(threads[i], NULL);
        if (workers[i]->outcome != DONE) outcome = workers[i]->outcome;
    }
    return outcome;
}

static void sum_chunks(const Batch *batch, count_t weights) {
    real *sum = batch->partial;
    const count_t size = PADDED(weights);
    for (count_t chunk = 1; chunk < batch->call->chunks; chunk++)
        EACH_VECTOR(i, size) store(sum + i, load(sum + i) + load(sum + chunk * size + i));
    if (weights) copy(batch->call->by_weights, sum, weights);
}

/* Room for the batch's own arrays is kept in the first worker, from call to call. */
int solve_batch(Worker **workers, const Call *call) {
    Worker *w = workers[0];
    const Schedule *s = &w->job->schedule;
    const bool sums = call->mode == BACKPROP || call->mode == CHECKPOINT;
    const size_t index_bytes = ALIGNED((size_t)call->count * sizeof(count_t));
    if (!reserve(w, &w->shared,
                 index_bytes + (size_t)(sums * call->chunks * PADDED(w->model.weights)) * sizeof(real)))
        return OUT_OF_MEMORY;
    Batch batch = {call, 0, (count_t *)w->shared.data, sums ? (real *)(w->shared.data + index_bytes) : NULL};
    count_t samples = 0;
    EACH(i, call->count) {
        const count_t *marks = s->offsets + member_at(call, i);
        batch.first_sample[i] = samples;
        samples += s->samples_before[marks[1]] - s->samples_before[marks[0]];
    }
    const int outcome = run_threads(workers, &batch);
    if (sums && outcome == DONE) sum_chunks(&batch, w->model.weights);
    return outcome;
}

const size_t structure_sizes[] = {sizeof(Job), sizeof(Call)};
