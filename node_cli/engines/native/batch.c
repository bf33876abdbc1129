/* The native engine's driver for the CPU: shares the chunks of trajectories among threads. */
#include <pthread.h>
#include <stdatomic.h>

#include "cpu.h"

#include "batch.h"
#include "crew.h"

#define MAX_THREADS 64

typedef struct {
    const Job *job;
    Call *call;
    int threads_each; /* for each worker, itself included */
    atomic_long next_chunk;
    count_t *first_sample; /* of each trajectory, among the outputs */
    real *partial_sums;    /* a gradient for each chunk, or NULL */
} Batch;

typedef struct {
    Workspace workspace;
    void *allocation;
    Tape tape, tangents, batch_arrays; /* the last two are only buffers that grow */
    Batch *batch;
} Worker;

void worker_free(Worker *worker) {
    if (!worker) return;
    const Tape *tapes[] = {&worker->workspace.scratch_tape, &worker->tape, &worker->tangents,
                           &worker->batch_arrays};
    EACH(i, 4) free(tapes[i]->allocation);
    free(worker->allocation), free(worker);
}

Worker *worker_new(const Job *job) {
    Worker *worker = aligned_alloc(64, ALIGNED(sizeof *worker)); /* so that two never share a cache line */
    if (!worker) return NULL;
    *worker =
        (Worker){.workspace = {.model = job->model, .method = job->method, .interrupt = job->interrupt}};
    if ((worker->allocation = open_workspace(&worker->workspace, job->functions))) return worker;
    free(worker);
    return NULL;
}

void tapes_free(Tape *tapes, count_t count) {
    EACH(i, count) free(tapes[i].allocation);
}

static void run_trajectory(Worker *worker, count_t position) {
    Workspace *w = &worker->workspace;
    const Batch *batch = worker->batch;
    const Call *call = batch->call;
    Tape *tape = call->tapes ? call->tapes + position : &worker->tape;
    real *tangents = (real *)worker->tangents.data;
    w->trajectory = trajectory_at(batch->job, call, position, batch->first_sample[position]);
    begin_work(w, call, tape, tangents), continue_work(w, batch->job, call, position, tape, tangents);
}

static void lend_crew(Workspace *w, Crew *crew) {
    EACH(i, w->model.functions) w->functions[i].context.crew = crew;
}

static void *run_chunks(void *argument) {
    Worker *worker = argument;
    Workspace *w = &worker->workspace;
    Batch *batch = worker->batch;
    const Call *call = batch->call;
    const count_t size = PADDED(w->model.weights), tangents = tangents_room(&w->model);
    w->outcome = DONE, w->stiff_steps = 0;
    set_weights(w, call->weights);
    Threads helpers;
    const int parts = w->functions[w->model.first_jvp + FIELD].kernel.parts;
    const int crew_size = parts < batch->threads_each ? parts : batch->threads_each;
    if (crew_size > 1) lend_crew(w, gather_crew(&helpers, crew_size));
    if (call->mode == JACOBIAN) reserve(w, &worker->tangents, (size_t)tangents * sizeof(real));
    for (count_t chunk;
         w->outcome == DONE && (chunk = atomic_fetch_add(&batch->next_chunk, 1)) < call->chunks;) {
        if (batch->partial_sums)
            w->grad_weights = memset(batch->partial_sums + chunk * size, 0, (size_t)size * sizeof(real));
        for (count_t i = first_of_chunk(call, chunk), end = first_of_chunk(call, chunk + 1); i < end; i++)
            run_trajectory(worker, i);
        flush_gradient(w);
    }
    if (crew_size > 1) dismiss_crew(&helpers), lend_crew(w, NULL);
    return NULL;
}

static int run_threads(Worker **workers, Batch *batch) {
    pthread_t threads[MAX_THREADS];
    count_t started = 1;
    int outcome = DONE;
    EACH(i, batch->call->teams) workers[i]->batch = batch;
    /* If a thread cannot be made, the others take its chunks. */
    while (started < batch->call->teams &&
           !pthread_create(threads + started, NULL, run_chunks, workers[started]))
        started++;
    run_chunks(workers[0]);
    EACH(i, started) {
        if (i) pthread_join(threads[i], NULL);
        if (workers[i]->workspace.outcome != DONE) outcome = workers[i]->workspace.outcome;
        batch->call->stiff_steps += workers[i]->workspace.stiff_steps;
    }
    return outcome;
}

static void sum_chunks(const Batch *batch, count_t weights) {
    real *sum = batch->partial_sums;
    const count_t size = PADDED(weights);
    for (count_t chunk = 1; chunk < batch->call->chunks; chunk++)
        add_scaled(sum, 1, sum + chunk * size, size);
    if (weights) copy(batch->call->grad_weights, sum, weights);
}

/* Everything that it writes is in the workers or the call, so calls with their own may run at once. */
int run_batch(const Job *job, Worker **workers, Call *call, int threads_each) {
    Tape *arrays = &workers[0]->batch_arrays;
    const bool sums = call->mode == VJP || call->mode == GRADIENT;
    const size_t index_bytes = ALIGNED((size_t)call->count * sizeof(count_t));
    const size_t sum_bytes = sums ? (size_t)(call->chunks * PADDED(job->model.weights)) * sizeof(real) : 0;
    if (!reserve(&workers[0]->workspace, arrays, index_bytes + sum_bytes)) return OUT_OF_MEMORY;
    real *partial_sums = sums ? (real *)(arrays->data + index_bytes) : NULL;
    Batch batch = {job, call, threads_each, 0, (count_t *)arrays->data, partial_sums};
    count_t samples = 0;
    EACH(i, call->count)
        batch.first_sample[i] = samples, samples += job->schedule.sample_counts[index_at(call, i)];
    const int outcome = run_threads(workers, &batch);
    if (sums && outcome == DONE) sum_chunks(&batch, job->model.weights);
    return outcome;
}

const size_t structure_sizes[] = {sizeof(Job), sizeof(Call), sizeof(Tape), sizeof(SchedulePoint)};
