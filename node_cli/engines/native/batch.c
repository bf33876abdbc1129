/* The native engine's driver: shares the trajectories among threads. Each fixed chunk of trajectories sums
   its own gradient, and the chunks are summed in order, so no bit of a result depends on the threads. */
#include <pthread.h>
#include <stdatomic.h>

#include "cpu.h"
#include "sensitivity.h"

#define MAX_THREADS 64

/* GRADIENT is RECORD and then VJP for each trajectory in turn, while its tape is still in the cache. */
enum { SOLVE, RECORD, VJP, GRADIENT, JACOBIAN };

typedef struct {
    const double *origin, *start, *knots;
    const count_t *first_row, *resumed, *offsets, *sample_counts;
    const SchedulePoint *points;
    const real *table;
} Schedule;

typedef struct {
    Model model;
    Method method;
    Schedule schedule;
    const FunctionSource *functions;
    const volatile int *interrupt;
} Job;

/* `args` has a row for each trajectory of the schedule. All other arrays follow the order of `indices`. */
typedef struct {
    count_t mode, checkpoints, count, chunks, threads;
    count_t stiff_steps;    /* a result: the sum over the trajectories */
    const count_t *indices; /* NULL for all */
    const real *weights, *args, *cotangent;
    real *outputs, *grad_weights, *grad_parameters, *jacobian;
    count_t *counts; /* status, accepted steps, rejected steps */
    double *end;
    Tape *tapes;
    count_t *firings;                 /* NULL, or how many each trajectory has */
    const count_t *event_log_offsets; /* NULL, or where each trajectory's firings go in event_log */
    double *event_log;
} Call;

typedef struct {
    const Job *job;
    const Call *call;
    atomic_long next_chunk, stiff_steps;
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

static count_t index_at(const Call *call, count_t position) {
    return call->indices ? call->indices[position] : position;
}

static Trajectory trajectory_at(const Batch *batch, count_t position) {
    const Call *call = batch->call;
    const Schedule *s = &batch->job->schedule;
    const Model *m = &batch->job->model;
    const count_t i = index_at(call, position), output = batch->first_sample[position] * m->outputs;
    return (Trajectory){
        .origin = s->origin[i], .start = s->start[i], .first_row = s->first_row[i], .resumed = s->resumed[i],
        .points = s->points + s->offsets[i], .point_count = s->offsets[i + 1] - s->offsets[i],
        .knots = s->knots, .table = s->table, .args = m->args ? call->args + i * m->args : NULL,
        .cotangent = call->cotangent ? call->cotangent + output : NULL,
        .outputs = call->outputs ? call->outputs + output : NULL,
        .jacobian = call->jacobian ? call->jacobian + output * (m->weights + m->parameters) : NULL,
        .event_log = call->event_log ? call->event_log + 2 * call->event_log_offsets[position] : NULL};
}

static void report(const Workspace *w, Batch *batch, count_t position) {
    const Call *call = batch->call;
    const IntegratorState *s = w->state;
    const count_t samples = batch->job->schedule.sample_counts[index_at(call, position)];
    const count_t reached =
        s->cursor < w->trajectory.point_count ? w->trajectory.points[s->cursor].sample : samples;
    count_t *counts = call->counts + 3 * position;
    counts[0] = s->status, counts[1] = s->accepted, counts[2] = s->rejected, call->end[position] = s->t;
    if (s->stiff_steps) atomic_fetch_add(&batch->stiff_steps, s->stiff_steps);
    if (call->firings) call->firings[position] = s->firings;
    for (count_t i = reached * w->model.outputs; i < samples * w->model.outputs; i++)
        w->trajectory.outputs[i] = NAN;
}

static void run_trajectory(Worker *worker, count_t position) {
    Workspace *w = &worker->workspace;
    const Call *call = worker->batch->call;
    const count_t mode = call->mode, parameters = w->model.parameters;
    Tape *tape = call->tapes ? call->tapes + position : &worker->tape;
    w->trajectory = trajectory_at(worker->batch, position);
    if (mode == SOLVE) solve_trajectory(w);
    if (mode == RECORD || mode == GRADIENT) record_trajectory(w, tape, call->checkpoints);
    if (mode == JACOBIAN) trajectory_jacobian(w, (real *)worker->tangents.data);
    if (mode != VJP) report(w, worker->batch, position);
    if (mode == VJP || (mode == GRADIENT && w->state->status >= REACHED_END && w->outcome == DONE))
        trajectory_vjp(w, tape, parameters ? call->grad_parameters + position * parameters : NULL);
}

static void *run_chunks(void *argument) {
    Worker *worker = argument;
    Workspace *w = &worker->workspace;
    Batch *batch = worker->batch;
    const Call *call = batch->call;
    const count_t size = PADDED(w->model.weights),
                  tangents = 2 * adjoint_size(&w->model) * tangent_size(&w->model);
    w->outcome = DONE;
    set_weights(w, call->weights);
    if (call->mode == JACOBIAN) reserve(w, &worker->tangents, (size_t)tangents * sizeof(real));
    for (count_t chunk;
         w->outcome == DONE && (chunk = atomic_fetch_add(&batch->next_chunk, 1)) < call->chunks;) {
        if (batch->partial_sums)
            w->grad_weights = memset(batch->partial_sums + chunk * size, 0, (size_t)size * sizeof(real));
        for (count_t i = chunk * call->count / call->chunks; i < (chunk + 1) * call->count / call->chunks;
             i++)
            run_trajectory(worker, i);
        flush_gradient(w);
    }
    return NULL;
}

static int run_threads(Worker **workers, Batch *batch) {
    pthread_t threads[MAX_THREADS];
    count_t started = 1;
    int outcome = DONE;
    EACH(i, batch->call->threads) workers[i]->batch = batch;
    /* If a thread cannot be made, the others take its chunks. */
    while (started < batch->call->threads &&
           !pthread_create(threads + started, NULL, run_chunks, workers[started]))
        started++;
    run_chunks(workers[0]);
    EACH(i, started) {
        if (i) pthread_join(threads[i], NULL);
        if (workers[i]->workspace.outcome != DONE) outcome = workers[i]->workspace.outcome;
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
int run_batch(const Job *job, Worker **workers, Call *call) {
    Tape *arrays = &workers[0]->batch_arrays;
    const bool sums = call->mode == VJP || call->mode == GRADIENT;
    const size_t index_bytes = ALIGNED((size_t)call->count * sizeof(count_t));
    const size_t sum_bytes = sums ? (size_t)(call->chunks * PADDED(job->model.weights)) * sizeof(real) : 0;
    if (!reserve(&workers[0]->workspace, arrays, index_bytes + sum_bytes)) return OUT_OF_MEMORY;
    real *partial_sums = sums ? (real *)(arrays->data + index_bytes) : NULL;
    Batch batch = {job, call, 0, 0, (count_t *)arrays->data, partial_sums};
    count_t samples = 0;
    EACH(i, call->count)
        batch.first_sample[i] = samples, samples += job->schedule.sample_counts[index_at(call, i)];
    const int outcome = run_threads(workers, &batch);
    if (sums && outcome == DONE) sum_chunks(&batch, job->model.weights);
    call->stiff_steps = batch.stiff_steps;
    return outcome;
}

const size_t structure_sizes[] = {sizeof(Job), sizeof(Call), sizeof(Tape), sizeof(SchedulePoint)};
