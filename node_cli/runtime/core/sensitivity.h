/* What a driver calls for one trajectory: solve it, record it, take a VJP from its tape, or its Jacobian.

   Each has a `begin` and a `continue`. If the latter is interrupted, calling it again goes on from there. */
#ifndef CORE_SENSITIVITY_H
#define CORE_SENSITIVITY_H

#include "adjoint.h"
#include "tangent.h"

static void begin_solve(Workspace *w) { use_tape(w, &w->scratch_tape, false), begin_trajectory(w); }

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
            team_copy(checkpoint_at(w, tape, i), checkpoint_at(w, tape, 2 * i), w->state_bytes);
    }
    if (!reserve(w, tape, w->state_bytes)) return;
    team_copy(tape->data + tape->used, w->state, w->state_bytes);
    tape->used += w->state_bytes, w->progress.passes_left = tape->spacing;
}

static void begin_record(Workspace *w, Tape *tape, bool checkpoints) {
    use_tape(w, checkpoints ? &w->scratch_tape : tape, !checkpoints), begin_trajectory(w);
    if (checkpoints) tape->used = 0, tape->spacing = 16, w->progress.passes_left = 0;
}

static void continue_record(Workspace *w, Tape *tape) {
    for (; w->state->running && may_continue(w); w->progress.passes_left--) {
        if (tape->spacing && !w->progress.passes_left) add_checkpoint(w, tape);
        advance(w);
    }
}

static void gather_parameters(const Workspace *w, real *grad_parameters) {
    EACH(i, w->model.parameters) grad_parameters[i] = w->grad_args[w->model.parameter_columns[i]];
}

static void clear_adjoint(Workspace *w) {
    clear_padded(w->adjoint, adjoint_size(&w->model)), clear_padded(w->grad_args, w->model.args);
}

static void begin_sweep(Workspace *w, const Tape *tape) {
    w->progress.sweep_end = tape->used, w->progress.sweep_size = tape->last_size;
}

static void sweep_entry(Workspace *w, const Tape *tape) {
    const TapeEntry *e = (const TapeEntry *)(tape->data + (w->progress.sweep_end -= w->progress.sweep_size));
    w->factorised_entry = NULL, w->progress.sweep_size = e->previous_size;
    entry_vjp(w, e, true);
}

static void restore_checkpoint(Workspace *w, const Tape *tape) {
    memcpy(w->state, checkpoint_at(w, tape, --w->progress.checkpoints_left), w->state_bytes);
    use_tape(w, &w->scratch_tape, true); /* the FSAL slope is computed again, to the same bits */
    w->progress.passes_left = tape->spacing, w->factors_lost = true;
}

static void repeat_pass(Workspace *w) {
    advance(w);
    if (!--w->progress.passes_left || !w->state->running) w->progress.passes_left = 0, begin_sweep(w, w->tape);
}

/* The tape is only read, so it serves any number of VJPs, in any workspace. */
static void begin_vjp(Workspace *w, const Tape *tape) {
    const Progress progress = {true, 0, tape->spacing ? checkpoint_count(w, tape) : 0, 0, 0, 0, {0, 0, 0, 0}};
    clear_adjoint(w), w->trajectory.outputs = NULL, w->progress = progress;
    if (!tape->spacing) begin_sweep(w, tape);
}

/* Adds to w->grad_weights. */
static void continue_vjp(Workspace *w, const Tape *tape, real *grad_parameters) {
    const Progress *p = &w->progress;
    while (p->passes_left || p->sweep_end || p->checkpoints_left) {
        if (!may_continue(w)) return;
        if (p->passes_left) repeat_pass(w);
        else if (p->sweep_end) sweep_entry(w, tape->spacing ? &w->scratch_tape : tape);
        else restore_checkpoint(w, tape);
    }
    start_vjp(w), gather_parameters(w, grad_parameters);
}

/* Without JVPs, forward sensitivities keep a tangent for each element of the adjoint: its derivative by the
   weights and then the parameters. A row of an entry's own Jacobian is the VJP of a unit vector. */
static inline count_t tangent_size(const Model *m) { return PADDED(m->weights + m->parameters); }

static void begin_row(Workspace *w, real *row) {
    team_clear(row, tangent_size(&w->model));
    clear_adjoint(w), w->grad_weights = row;
}

/* The chain rule: row += adjoint . tangents. There are none yet at the start. */
static void finish_row(Workspace *w, const real *tangents) {
    const count_t size = tangent_size(&w->model);
    real *row = w->grad_weights;
    flush_gradient(w), gather_parameters(w, row + w->model.weights), barrier();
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
        const count_t index = point->sample * w->model.outputs + output;
        team_copy_reals(w->trajectory.jacobian + index * width, row, width);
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

static inline count_t tangents_size(const Model *m) { return adjoint_size(m) * tangent_size(m); }

static inline count_t tangents_room(const Model *m) {
    return m->first_jvp ? column_count(m) * column_size(m) : 2 * tangents_size(m);
}

/* `tangents` is the team's, and has tangents_room numbers. */
static void begin_jacobian(Workspace *w, real *tangents) {
    const count_t n = w->model.states, size = tangents_size(&w->model);
    use_tape(w, &w->scratch_tape, true), begin_trajectory(w);
    if (w->model.first_jvp) {
        start_jvps(w, tangents);
        return;
    }
    EACH(i, adjoint_size(&w->model)) {
        begin_row(w, tangents + i * tangent_size(&w->model)), w->adjoint[i] = 1;
        if (i != n && i != n + 1) start_vjp(w), finish_row(w, NULL); /* the clock starts as a constant */
    }
    team_copy_reals(tangents + size, tangents, size); /* the event times' rows never change */
    w->progress.newest_tangents = 0;
}

/* The tape holds one pass at a time. */
static void continue_jacobian(Workspace *w, real *tangents) {
    const count_t size = tangents_size(&w->model);
    count_t *newest = &w->progress.newest_tangents;
    for (Tape *tape = &w->scratch_tape; w->state->running && may_continue(w); tape->used = tape->last_size = 0) {
        advance(w);
        for (size_t at = 0; at < tape->used; at += ((const TapeEntry *)(tape->data + at))->size) {
            const TapeEntry *e = (const TapeEntry *)(tape->data + at);
            if (w->model.first_jvp) entry_jvps(w, e, tangents);
            else *newest ^= entry_tangents(w, e, tangents + *newest * size, tangents + !*newest * size);
        }
    }
}

#endif
