/* The native engine's driver for CUDA: team t takes the chunks t, t + teams, and so on.

   A launch ends after a fixed time, which keeps a display's watchdog quiet and lets the host answer signals.
   A team that is not done by then saves its workspace, and the next launch continues from it. */
#include "cuda.h"

/* Parts of the core that have several callers. Inlining them multiplies the time to compile. */
struct StepVjp;
static __noinline__ void begin_trajectory(Workspace *);
static __noinline__ void advance(Workspace *);
static __noinline__ bool take_step(Workspace *, TapeEntry *);
static __noinline__ void set_time_source(Workspace *, count_t);
static __noinline__ void fire(Workspace *, count_t, count_t);
static __noinline__ void save_samples(Workspace *, TapeEntry *, count_t);
static __noinline__ void dense_output(const Workspace *, const TapeEntry *, double, real *);
static __noinline__ void take_rows(Workspace *, const real *, real *);
static __noinline__ void factorise_stage(Workspace *, const LinearSolver *, real);
static __noinline__ double mean_square_error(Workspace *, const TapeEntry *, const real *);
static __noinline__ double find_root(Workspace *, const TapeEntry *, count_t, double);
static __noinline__ real condition_rate(Workspace *, const TapeEntry *, count_t, double);
static __noinline__ void dense_output_vjp(Workspace *, StepVjp *, double, const real *);
static __noinline__ void finish_step_vjp(Workspace *, StepVjp *);
static __noinline__ void start_vjp(Workspace *);
static __noinline__ void finish_row(Workspace *, const real *);

#include "batch.h"

typedef struct {
    count_t outcome, stiff_steps;
} TeamReport;

typedef struct {
    Job job;
    Call call;
    count_t resuming, cycles;
    count_t team_bytes, tape_bytes, scratch_tape_bytes; /* each of the three buffers below has one for each team, */
    unsigned char *team_memory, *tape_memory, *scratch_tape_memory; /* but call.tapes one for each trajectory */
    const count_t *first_sample;
    real *prepared, *partial_sums; /* the second has a gradient for each chunk, or is NULL */
    TeamReport *reports;
} Launch;

/* All that a thread has to itself. It is the same in each thread of a team, but for the deadline. */
struct Worker : TimedWorkspace {
    count_t chunk, position;
    bool begun; /* the trajectory at that position */
    Tape own_tape;
    real *tangents;
    Function own_functions[FUNCTIONS];
    double block[PRIVATE_BYTES / sizeof(double)];
};

/* Sets every pointer, and changes nothing that they point to. With no blocks, the arenas only add up sizes. */
static __noinline__ void lay_out(Worker *w, const Launch *l, Arena *own, Arena *team, Arena *common, real *scratch) {
    TAKE(team, Worker, 1); /* where it is kept between launches */
    if (!SCRATCH_FITS) scratch = take_reals(team, MOST_SCRATCH + MOST_SAVED);
    w->functions = w->own_functions, w->saved_size = kernel0_saved;
#define LAY_OUT(f)                                                                            \
    {                                                                                         \
        Context *context = &w->functions[f].context;                                          \
        context->weights = l->call.weights, context->constants = l->job.functions[f].constants; \
        context->tables = kernel##f##_tables;                                                 \
        context->prepared = take_reals(common, kernel##f##_prepared);                         \
        context->scratch = scratch, context->queue = take_reals(team, kernel##f##_queue);     \
    }
    EACH_FUNCTION(LAY_OUT)
    w->saved = scratch + MOST_SCRATCH, w->fsal_saved = take_reals(team, w->saved_size);
    w->tangents = take_reals(team, MODES >> JACOBIAN & 1 ? 2 * tangents_size(&w->model) : 0);
    lay_out_workspace(w, own);
}

static __noinline__ void clear_worker(Worker *w, const Launch *l) {
    EACH(i, sizeof *w / sizeof(word)) ((word *)w)[i] = 0;
    w->model = l->job.model, w->method = l->job.method;
}

static void restore_worker(Worker *w, const unsigned char *kept) {
    EACH(i, sizeof *w / sizeof(word)) ((word *)w)[i] = ((const word *)kept)[i];
}

static void begin_position(Worker *w, const Launch *l, count_t team) {
    const Call *call = &l->call;
    const count_t owner = call->tapes ? w->position : team;
    const Tape empty = {l->tape_memory + owner * l->tape_bytes, NULL, 0, (size_t)l->tape_bytes, 0, 0};
    w->own_tape = IS_MODE(call, VJP) ? call->tapes[w->position] : empty;
    w->trajectory = trajectory_at(&l->job, call, w->position, l->first_sample[w->position]);
    if (l->partial_sums && w->position == first_of_chunk(call, w->chunk))
        team_clear(w->grad_weights = l->partial_sums + w->chunk * w->model.weights, w->model.weights);
    begin_work(w, call, &w->own_tape, w->tangents);
    w->begun = true;
}

static void end_position(Worker *w, const Call *call) {
    if (IS_MODE(call, RECORD)) team_copy(call->tapes + w->position, &w->own_tape, sizeof(Tape));
    w->begun = false;
    if (++w->position < first_of_chunk(call, w->chunk + 1)) return;
    if (!IS_MODE(call, SOLVE)) flush_gradient(w);
    w->chunk += call->teams, w->position = first_of_chunk(call, w->chunk);
}

static void run_chunks(Worker *w, const Launch *l, count_t team) {
    const Call *call = &l->call;
    const bool own = (IS_MODE(call, RECORD) || IS_MODE(call, GRADIENT)) && !call->checkpoints;
    w->scratch_tape.data = l->scratch_tape_memory + team * l->scratch_tape_bytes;
    w->scratch_tape.capacity = l->scratch_tape_bytes, w->tape = own ? &w->own_tape : &w->scratch_tape;
    w->outcome = DONE, w->cycles = l->cycles, w->deadline = 0;
    while (w->chunk < call->chunks && w->outcome == DONE) {
        if (!w->begun) begin_position(w, l, team);
        continue_work(w, &l->job, call, w->position, &w->own_tape, w->tangents);
        if (w->outcome == DONE) end_position(w, call);
    }
}

#define ENTRY_POINT extern "C" __global__ __launch_bounds__(32) void
#define TEAM_INDEX (TEAM == 1 ? (count_t)blockIdx.x * blockDim.x + threadIdx.x : (count_t)blockIdx.x)

/* The layers' values are kept close at hand if they fit, and else in the team's part of global memory. */
#if !SCRATCH_FITS
#define TEAM_SCRATCH real *const scratch = NULL
#elif TEAM == 1
#define TEAM_SCRATCH real scratch[MOST_SCRATCH + MOST_SAVED + 1]
#else
#define TEAM_SCRATCH __shared__ real scratch[MOST_SCRATCH + MOST_SAVED + 1]
#endif

/* For one team. It gives the sizes that the host needs, as cuda/program.py lists them. */
ENTRY_POINT describe(const __grid_constant__ Launch l, count_t *sizes) {
    TEAM_SCRATCH;
    Worker w;
    Arena own = {NULL, 0}, team = {NULL, 0}, common = {NULL, 0};
    clear_worker(&w, &l), lay_out(&w, &l, &own, &team, &common, scratch);
    const size_t found[] = {sizeof l, own.used, team.used, common.used, w.entry_bytes, w.step_bytes, w.state_bytes};
    team_copy(sizes, found, sizeof found);
}

/* For one team. It computes what depends on the weights alone, which all teams then read. */
ENTRY_POINT prepare(const __grid_constant__ Launch l) {
    Arena common = {(unsigned char *)l.prepared, 0};
#define PREPARE(f)                                                                                     \
    {                                                                                                  \
        real *prepared = take_reals(&common, kernel##f##_prepared);                                    \
        Context context = {l.call.weights, l.job.functions[f].constants, prepared, NULL, NULL, 0, kernel##f##_tables}; \
        kernel##f##_prepare(&context);                                                                 \
    }
    EACH_FUNCTION(PREPARE)
}

ENTRY_POINT run(const __grid_constant__ Launch l) {
    TEAM_SCRATCH;
    const count_t index = TEAM_INDEX;
    if (index >= l.call.teams || (l.resuming && l.reports[index].outcome != INTERRUPTED)) return;
    unsigned char *kept = l.team_memory + index * l.team_bytes;
    Worker w;
    Arena own = {(unsigned char *)w.block, 0}, team = {kept, 0}, common = {(unsigned char *)l.prepared, 0};
    if (l.resuming) restore_worker(&w, kept);
    else clear_worker(&w, &l), w.chunk = index, w.position = first_of_chunk(&l.call, index);
    lay_out(&w, &l, &own, &team, &common, scratch);
    run_chunks(&w, &l, index);
    if (w.outcome == INTERRUPTED) team_copy(kept, &w, sizeof w);
    const TeamReport found = {w.outcome, w.stiff_steps};
    team_copy(l.reports + index, &found, sizeof found);
}
