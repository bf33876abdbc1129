/* What a driver calls for one trajectory: solve it, record it, take a VJP from its tape, or its Jacobian. */
#ifndef CORE_SENSITIVITY_H
#define CORE_SENSITIVITY_H

#include "adjoint.h"

static void solve_trajectory(Workspace *w) {
    use_tape(w, &w->scratch_tape, false), begin_trajectory(w), integrate(w, TO_THE_END);
}

static unsigned char *checkpoint_at(const Workspace *w, const Tape *tape, count_t i) {
    return tape->data + (size_t)i * w->state_bytes;
}

static count_t checkpoint_count(const Workspace *w, const Tape *tape) {
    return (count_t)(tape->used / w->state_bytes);
}

/* Every second checkpoint is dropped when there are 4 x spacing, so both grow as the root of the steps. */
static void add_checkpoint(Workspace *w, Tape *tape) {
    if (checkpoint_count(w, tape) == 4 * tape->spacing) {
        tape->used /= 2, tape->spacing *= 2;
        for (count_t i = 1; i < checkpoint_count(w, tape); i++)
            memcpy(checkpoint_at(w, tape, i), checkpoint_at(w, tape, 2 * i), w->state_bytes);
    }
    if (!reserve(w, tape, w->state_bytes)) return;
    memcpy(tape->data + tape->used, w->state, w->state_bytes);
    tape->used += w->state_bytes;
}

static void record_trajectory(Workspace *w, Tape *tape, bool checkpoints) {
    use_tape(w, checkpoints ? &w->scratch_tape : tape, !checkpoints), begin_trajectory(w);
    if (checkpoints) tape->used = 0, tape->spacing = 16;
    do {
        if (checkpoints) add_checkpoint(w, tape);
    } while (integrate(w, checkpoints ? tape->spacing : TO_THE_END));
}

static void reverse_sweep(Workspace *w, const Tape *tape) {
    for (size_t end = tape->used, size = tape->last_size; end && may_continue(w);) {
        const TapeEntry *e = (const TapeEntry *)(tape->data + (end -= size));
        w->factorised_entry = NULL;
        entry_vjp(w, e, true);
        size = e->previous_size;
    }
}

static void gather_parameters(const Workspace *w, real *grad_parameters) {
    EACH(i, w->model.parameters) grad_parameters[i] = w->grad_args[w->model.parameter_columns[i]];
}

static void clear_adjoint(Workspace *w) {
    clear_padded(w->adjoint, adjoint_size(&w->model)), clear_padded(w->grad_args, w->model.args);
}

/* Adds to w->grad_weights. The tape is only read, so it serves any number of VJPs, in any workspace. */
static void trajectory_vjp(Workspace *w, const Tape *tape, real *grad_parameters) {
    clear_adjoint(w);
    w->trajectory.outputs = NULL;
    if (!tape->spacing) reverse_sweep(w, tape);
    for (count_t i = tape->spacing ? checkpoint_count(w, tape) : 0; i--;) {
        memcpy(w->state, checkpoint_at(w, tape, i), w->state_bytes);
        use_tape(w, &w->scratch_tape, true); /* the FSAL slope is computed again, to the same bits */
        integrate(w, tape->spacing), reverse_sweep(w, w->tape);
    }
    start_vjp(w), gather_parameters(w, grad_parameters);
}

/* Forward sensitivities keep a tangent for each element of the adjoint: its derivative by the weights and
   then the parameters. A row of an entry's own Jacobian is the VJP of a unit vector. */
static inline count_t tangent_size(const Model *m) { return PADDED(m->weights + m->parameters); }

static void begin_row(Workspace *w, real *row) {
    memset(row, 0, (size_t)tangent_size(&w->model) * sizeof(real));
    clear_adjoint(w), w->grad_weights = row;
}

/* The chain rule: row += adjoint . tangents. There are none yet at the start. */
static void finish_row(Workspace *w, const real *tangents) {
    const count_t size = tangent_size(&w->model);
    real *row = w->grad_weights;
    flush_gradient(w), gather_parameters(w, row + w->model.weights);
    if (tangents)
        EACH(j, adjoint_size(&w->model)) {
            const real factor = w->adjoint[j], *tangent = tangents + j * size;
            if (factor != 0) EACH_VECTOR(i, size) store(row + i, load(row + i) + factor * load(tangent + i));
        }
}

static void sample_rows(Workspace *w, const TapeEntry *e, const SchedulePoint *point, const real *tangents,
                        real *row) {
    const count_t width = w->model.weights + w->model.parameters;
    EACH(output, w->model.outputs) {
        begin_row(w, row), clear_padded(w->cotangent, w->model.outputs);
        w->cotangent[output] = 1;
        StepVjp v = begin_step_vjp(w, e);
        sample_vjp(w, e, e->kind == STEP ? &v : NULL, point);
        if (e->kind == STEP) finish_step_vjp(w, &v);
        finish_row(w, tangents);
        copy(w->trajectory.jacobian + (point->sample * w->model.outputs + output) * width, row, width);
    }
}

/* Writes the Jacobian of the entry's samples. Says whether it has new tangents, which go in `after`. */
static bool entry_tangents(Workspace *w, const TapeEntry *e, const real *before, real *after) {
    w->factorised_entry = NULL;
    EACH_SAMPLE(point, w, e) sample_rows(w, e, point, before, after);
    if (e->kind == SAMPLES) return false;
    EACH(i, w->model.states + 2 * w->model.moving_times) {
        begin_row(w, after + i * tangent_size(&w->model)), w->adjoint[i] = 1;
        entry_vjp(w, e, false), finish_row(w, before);
    }
    return true;
}

/* `tangents` has room for 2 x adjoint_size x tangent_size numbers. The tape holds one pass at a time. */
static void trajectory_jacobian(Workspace *w, real *tangents) {
    const count_t n = w->model.states, size = tangent_size(&w->model), rows = adjoint_size(&w->model);
    real *before = tangents, *after = tangents + rows * size;
    Tape *tape = &w->scratch_tape;
    use_tape(w, tape, true), begin_trajectory(w);
    EACH(i, rows) {
        begin_row(w, before + i * size), w->adjoint[i] = 1;
        if (i != n && i != n + 1) start_vjp(w), finish_row(w, NULL); /* the clock starts as a constant */
    }
    copy(after, before, rows * size); /* the event times' rows never change */
    for (bool running = true; running; tape->used = tape->last_size = 0) {
        running = integrate(w, 1);
        for (size_t at = 0; at < tape->used; at += ((const TapeEntry *)(tape->data + at))->size) {
            real *const older = before;
            if (entry_tangents(w, (const TapeEntry *)(tape->data + at), before, after))
                before = after, after = older;
        }
    }
}

#endif
