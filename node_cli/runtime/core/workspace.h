/* The memory in which one team solves one trajectory at a time, and the tape that it writes. */
#ifndef CORE_WORKSPACE_H
#define CORE_WORKSPACE_H

#include "linear_solver.h"
#include "stiffness.h"
#include "teamwork.h"
#include "upkeep.h"

/* How a call ends, whatever became of its trajectories. One that was interrupted can be continued. */
enum { DONE, INTERRUPTED, OUT_OF_MEMORY };

/* What the current time depends on: nothing, an event time (from 0 up), or the root of a condition. */
enum { CONSTANT_TIME = -1 };
#define ROOT_SOURCE(condition) (-2 - (condition)) /* its own inverse */

typedef struct {
    double last_firing, gap, longest_gap, shrinking_gaps; /* for the Zeno test */
    double surface_band; /* within this of zero, it has not yet left the surface that it fired on */
    double far_side;     /* the sign that it was heading for then; 0 once it cannot pass through unseen */
} ConditionState;

/* Where the Jacobian of Newton's kept factors was taken: at w->kept_y, after so many accepted steps. */
typedef struct {
    Upkeep upkeep;
    double t;
    count_t row, step;
} KeptJacobian;

/* When the steps must carry the perturbation of perturbation.h. */
typedef struct {
    double safe_h;             /* a step up to this long need not */
    count_t skipped, refusals; /* the steps in a row that did not, and that it rejected */
    count_t watched;           /* the steps that are still to carry it in any case */
    bool jumped;
} Perturbation;

/* The state, the perturbation, kept_y, event times, ConditionStates and pending flags follow it in memory: one copy
   is a checkpoint. */
typedef struct {
    double t, last_dt, longest_dt;
    Controller controller;
    Stiffness stiffness;
    KeptJacobian kept;
    Perturbation perturbation;
    count_t cursor;             /* the next schedule point */
    count_t row, last_step_row; /* the table rows whose inputs hold now, and held during the last step */
    count_t time_source, status, accepted, rejected, stiff_steps, firings;
    bool running;
} IntegratorState;

enum { STEP, ACTION, SAMPLES };

/* The state before it follows, and for a step each stage's slope and then each stage's saved values. */
typedef struct {
    count_t kind, row, event;
    count_t stiff;                    /* whether this step is by the stiff tableau */
    count_t first_point, point_count; /* the samples among these are read from this entry */
    count_t t_moves;                  /* whether t is an event's time, and so has a derivative */
    count_t event_time;               /* the event time that t_next is, or NONE */
    count_t root;                     /* the condition whose zero ends the step at t_end, or NONE */
    double t, t_next, t_end, theta;   /* theta is the fraction of the step up to t_end */
    double last_dt;
    size_t size, previous_size;
} TapeEntry;

/* TapeEntries end to end or, if `spacing` is not 0, a checkpoint for each `spacing` passes of the loop. */
typedef struct {
    unsigned char *data;
    void *allocation; /* for the platform */
    size_t used, capacity, last_size;
    count_t spacing;
} Tape;

/* How far the derivative of a trajectory has got. */
typedef struct {
    bool reversing;
    count_t passes_left;          /* until the next checkpoint */
    count_t checkpoints_left;     /* whose stretches are still to be solved again and swept */
    size_t sweep_end, sweep_size; /* the end and the size of the next entry to sweep */
    count_t newest_tangents;      /* which of the two sets */
    Upkeep upkeep;                /* of the factors that a sweep keeps */
} Progress;

typedef struct Function Function; /* a compiled model function, as the platform holds it */

typedef struct {
    Model model;
    Method method;
    Trajectory trajectory;
    Function *functions;
    const volatile int *interrupt;
    count_t most_stages;
    count_t stride, saved_size; /* of a slope and of the field's saved values, in whole vectors */
    size_t entry_bytes, head_bytes, step_bytes, state_bytes; /* a step's head is all but its saved values */
    int outcome;
    Progress progress;
    count_t stiff_steps; /* of all the trajectories so far */

    IntegratorState *state;
    real *y, *perturbation, *kept_y;
    double *event_times;
    ConditionState *conditions;
    bool *pending;

    Tape *tape, scratch_tape;
    bool recording, fsal_valid;
    bool differentiated; /* whether the steps must suit a derivative too; then each stage keeps its saved values */
    TapeEntry *draft;         /* NULL unless PRIVATE_DRAFTS */
    real *fsal;               /* the slope at the current state */
    real *saved, *fsal_saved; /* the team's, which the platform sets: of any function, and of that slope */
    real *stage, *y_next, *base, *values, *newton_scale;
    LinearSolver *linear;              /* Newton's, and then one for the VJP of each implicit stage */
    LinearScratch linear_scratch;
    const TapeEntry *factorised_entry; /* the step that the latter and newton_scale are set for */
    bool factors_lost;                 /* Newton's are not those of state->kept, as after a checkpoint */
    real *right, *residual, *newton_weights; /* of iterative refinement; the last are 1 / newton_scale */
    double *node_values, *roots, *amplitudes;

    real *adjoint; /* by the state, the time, the last step's length and the event times */
    real *grad_slopes, *grad_start, *grad_stage, *cotangent;
    real *grad_weights, *grad_args, *discarded;
    real *direction, *tangent_saved; /* what a JVP reads: see tangent.h; and the field's values at each stage */
    count_t tangent_saved_size;
} Workspace;

/* The platform's hooks. `saved` receives what the function's vector-Jacobian product (VJP) needs. */
static inline void function_forward(Workspace *w, count_t function, const real *const *in, real *out,
                                    real *saved);
static inline void function_vjp(Workspace *w, count_t function, const real *saved, const real *cotangent,
                                real *const *grad_in, real *grad_weights);
static inline void flush_gradient(Workspace *w); /* grad_weights is complete only after this */
static inline bool grow(Tape *tape, size_t bytes);
static inline bool is_interrupted(Workspace *w);

#define ALIGNED(bytes) (((bytes) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT)
#define OVERREAD (PAD * sizeof(real)) /* kernels may read one vector past an array */

/* Hands out consecutive parts of a zeroed block. With no block, it only adds up their sizes. */
typedef struct {
    unsigned char *block;
    size_t used;
} Arena;

static void *take_bytes(Arena *arena, size_t bytes) {
    unsigned char *part = arena->block ? arena->block + arena->used : NULL;
    arena->used += ALIGNED(bytes + OVERREAD) + RED_ZONE;
    if (part) POISON(arena->block + arena->used - RED_ZONE);
    return part;
}

#define TAKE(arena, type, n) ((type *)take_bytes(arena, (size_t)(n) * sizeof(type)))

static real *take_reals(Arena *arena, count_t n) { return TAKE(arena, real, PADDED(n)); }
static inline count_t largest(count_t a, count_t b) { return a > b ? a : b; }
static inline count_t adjoint_size(const Model *m) { return m->states + 2 + m->event_times; }

static void lay_out_state(Workspace *w, Arena *arena) {
    const Model *m = &w->model;
    const size_t y = ALIGNED(sizeof(IntegratorState));
    const size_t y_bytes = ALIGNED((size_t)w->stride * sizeof(real));
    const size_t times = y + (w->method.matrix.kept ? 3 : 2) * y_bytes;
    const size_t conditions = times + (size_t)m->event_times * sizeof(double);
    const size_t pending = conditions + (size_t)m->conditions * sizeof(ConditionState);
    w->state_bytes = ALIGNED(pending + (size_t)m->events * sizeof(bool));
    unsigned char *block = TAKE(arena, unsigned char, w->state_bytes);
    if (!block) return;
    w->state = (IntegratorState *)block, w->y = (real *)(block + y);
    w->perturbation = (real *)(block + y + y_bytes), w->kept_y = (real *)(block + y + 2 * y_bytes);
    w->event_times = (double *)(block + times), w->conditions = (ConditionState *)(block + conditions);
    w->pending = (bool *)(block + pending);
}

static void lay_out_linear_solvers(Workspace *w, Arena *arena) {
    const Method *m = &w->method;
    const count_t n = w->model.states, count = m->tableau.implicit ? m->tableau.stages : m->stiff_tableau.stages;
    const count_t size = matrix_size(&m->matrix.shape, n), rank = m->matrix.shape.rank;
    w->linear = TAKE(arena, LinearSolver, count);
    EACH(i, count) {
        real *matrix = take_reals(arena, size), *factors = m->matrix.kept ? take_reals(arena, size) : matrix;
        LinearSolver solver = {matrix, factors, TAKE(arena, count_t, m->matrix.shape.sparse ? rank : n), {0, 0, 0, 0}};
        real **const vectors[] = {&solver.term.u, &solver.term.v, &solver.term.z};
        if (rank) EACH(k, 3) *vectors[k] = take_reals(arena, rank * n);
        if (rank) solver.term.capacitance = take_reals(arena, rank * rank);
        if (w->linear) w->linear[i] = solver;
    }
    if (!m->matrix.kept) return;
    w->right = take_reals(arena, n), w->residual = take_reals(arena, n), w->newton_weights = take_reals(arena, n);
    w->linear_scratch.work = take_reals(arena, sparse_work_size(n));
    w->linear_scratch.lists = TAKE(arena, int, 4 * n);
}

/* The model, the method and the two saved sizes must be set. */
static void lay_out_workspace(Workspace *w, Arena *arena) {
    const Model *m = &w->model;
    const count_t n = m->states, stages = largest(w->method.tableau.stages, w->method.stiff_tableau.stages);
    const count_t widest = largest(largest(n + m->event_times, m->outputs), m->conditions);
    real **const states[] = {&w->stage, &w->y_next, &w->base, &w->grad_start, &w->grad_stage};
    w->stride = PADDED(n), w->most_stages = stages;
    w->entry_bytes = ALIGNED(sizeof(TapeEntry)) + ALIGNED((size_t)w->stride * sizeof(real));
    w->head_bytes = ALIGNED(sizeof(TapeEntry)) + (size_t)((1 + stages) * w->stride) * sizeof(real);
    w->step_bytes = ALIGNED(w->head_bytes + (size_t)(stages * w->saved_size) * sizeof(real));
    if (PRIVATE_DRAFTS) w->draft = (TapeEntry *)take_bytes(arena, w->head_bytes);
    lay_out_state(w, arena), lay_out_linear_solvers(w, arena);
    EACH(i, 5) *states[i] = take_reals(arena, n);
    w->newton_scale = take_reals(arena, n), w->fsal = take_reals(arena, n);
    w->values = take_reals(arena, widest), w->cotangent = take_reals(arena, widest);
    w->grad_args = take_reals(arena, m->args), w->discarded = take_reals(arena, m->args);
    w->grad_slopes = take_reals(arena, stages * w->stride), w->adjoint = take_reals(arena, adjoint_size(m));
    w->node_values = TAKE(arena, double, CROSSING_NODES * m->conditions);
    w->roots = TAKE(arena, double, m->conditions), w->amplitudes = TAKE(arena, double, m->conditions);
    if (!m->first_jvp) return;
    w->direction = take_reals(arena, w->stride + 2 + m->weights + m->parameters);
    w->tangent_saved = take_reals(arena, stages * w->tangent_saved_size);
}

static inline const Tableau *tableau_of(const Workspace *w, const TapeEntry *e) {
    return e->stiff ? &w->method.stiff_tableau : &w->method.tableau;
}

static inline real *state_of(const TapeEntry *e) {
    return (real *)((unsigned char *)e + ALIGNED(sizeof(TapeEntry)));
}

static inline real *slope_of(const Workspace *w, const TapeEntry *e, count_t stage) {
    return state_of(e) + (1 + stage) * w->stride;
}

static inline TapeEntry *end_of(const Tape *tape) { return (TapeEntry *)(tape->data + tape->used); }

/* They are the team's, so even those of a private draft are on the tape. */
static inline real *saved_of(const Workspace *w, const TapeEntry *e, count_t stage) {
    if (PRIVATE_DRAFTS && e == w->draft) e = end_of(w->tape);
    return slope_of(w, e, w->most_stages) + stage * w->saved_size;
}

static inline double time_at(const TapeEntry *e, double theta) {
    return theta == 1 ? e->t_next : e->t + theta * (e->t_next - e->t);
}

/* Newton's tolerance for each state at y, which is also its unit in the linear solver. */
static void set_newton_scale(Workspace *w, const real *y) {
    const Method *m = &w->method;
    EACH(j, m->control.controlled)
        w->newton_scale[j] = (real)(m->newton_tolerance * tolerance_at(&m->control, j, fabs(y[j])));
    for (count_t j = m->control.controlled; j < w->model.states; j++) w->newton_scale[j] = (real)INFINITY;
}

static inline count_t states_with_tolerance(const Workspace *w) { return w->method.control.controlled; }

static bool reserve(Workspace *w, Tape *tape, size_t bytes) {
    const size_t needed = tape->used + bytes + OVERREAD;
    if (needed <= tape->capacity || grow(tape, needed)) return true;
    w->outcome = OUT_OF_MEMORY;
    return false;
}

/* Sums run on to the end of a vector, where whatever the tape held before could be subnormal, and so slow. */
static inline void clear_padding(const Workspace *w, const TapeEntry *e) {
    const count_t whole = w->model.states / LANES * LANES, arrays = e->kind == STEP ? 1 + w->most_stages : 1;
    if (whole < w->model.states) EACH(i, arrays) store(state_of(e) + i * w->stride + whole, splat(0));
}

/* The next entry, or NULL if there is no room. The one after overwrites it unless it is committed. */
static TapeEntry *draft_entry(Workspace *w, count_t kind) {
    const size_t size = kind == STEP ? w->step_bytes : w->entry_bytes;
    if (!reserve(w, w->tape, size)) return NULL;
    TapeEntry *e = PRIVATE_DRAFTS ? w->draft : end_of(w->tape);
    const IntegratorState *s = w->state;
    e->kind = kind, e->size = size, e->previous_size = w->tape->last_size;
    e->row = s->row, e->t_moves = s->time_source != CONSTANT_TIME;
    e->first_point = s->cursor, e->point_count = e->stiff = 0;
    e->event = e->event_time = e->root = NONE;
    e->t = e->t_next = e->t_end = s->t, e->last_dt = s->last_dt, e->theta = 0;
    clear_padding(w, e), copy_state(state_of(e), w->y, w->model.states);
    return e;
}

static void commit_entry(Workspace *w, const TapeEntry *e) {
    if (!w->recording) return;
    if (PRIVATE_DRAFTS) team_copy(end_of(w->tape), e, e->kind == STEP ? w->head_bytes : w->entry_bytes);
    w->tape->used += e->size, w->tape->last_size = e->size;
}

static void use_tape(Workspace *w, Tape *tape, bool recording) {
    w->tape = tape, w->recording = recording, w->fsal_valid = false;
    tape->used = tape->last_size = 0, tape->spacing = 0;
}

/* Calls a model function. The inputs' polynomials are evaluated at input_time. */
static inline void evaluate_at(Workspace *w, count_t function, double t, double input_time, double dt,
                               count_t row, const real *y, real *out, real *saved) {
    const Trajectory *path = &w->trajectory;
    const real clock[] = {(real)(t + path->origin), (real)(input_time - path->knots[row]), (real)dt};
    const real *cells = path->table + row * w->model.row_width;
    const real *const in[] = {clock, clock + 1, clock + 2, y, path->args, cells};
    function_forward(w, function, in, out, saved);
}

static inline void evaluate(Workspace *w, count_t function, double t, count_t row, const real *y, real *out,
                            real *saved) {
    evaluate_at(w, function, t, t, 0, row, y, out, saved);
}

typedef struct {
    real t, dt;
} ClockGradient;

/* Adds a function's VJP to grad_y and, if with_parameters, to grad_weights and grad_args. */
static inline ClockGradient evaluate_vjp(Workspace *w, count_t function, const real *saved,
                                         const real *cotangent, real *grad_y, bool with_parameters) {
    real clock[3] = {0, 0, 0}, *grad_args = with_parameters ? w->grad_args : w->discarded;
    real *const grad_in[] = {clock, clock + 1, clock + 2, grad_y, grad_args, NULL};
    function_vjp(w, function, saved, cotangent, grad_in, with_parameters ? w->grad_weights : NULL);
    const ClockGradient gradient = {clock[0] + clock[1], clock[2]};
    return gradient;
}

static inline real *tangent_saved_of(const Workspace *w, count_t stage) {
    return w->tangent_saved + stage * w->tangent_saved_size;
}

/* A function's Jacobian-vector product with w->direction. `saved` is from its twin at first_jvp. */
static inline void evaluate_jvp(Workspace *w, count_t function, const real *saved, real *out, count_t outputs) {
    real *const results[] = {NULL, NULL, NULL, NULL, NULL, NULL, out};
    clear_padded(out, outputs), function_vjp(w, w->model.first_jvp + function, saved, w->direction, results, NULL);
}

#endif
