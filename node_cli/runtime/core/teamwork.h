/* A trajectory is solved by a team of threads: one on a CPU, and up to a warp on a GPU.

   Each thread has its own copy of the workspace and computes the same control and state, so a team never
   diverges. Tapes, saved values and sums by the weights are the team's. They are written only by the model's
   functions and the calls below, which share the work and wait for the whole team. */
#ifndef CORE_TEAMWORK_H
#define CORE_TEAMWORK_H

#include "problem.h"

#ifndef TEAM
static inline void barrier(void) {}
static inline void team_copy(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }
static inline void team_clear(real *x, count_t n) { memset(x, 0, (size_t)n * sizeof(real)); }
#define PRIVATE_DRAFTS 0 /* whether a tape entry is filled in away from the tape, and copied there when done */
#define ALIGNMENT 64
#endif

static inline void team_copy_reals(real *to, const real *from, count_t n) {
    team_copy(to, from, (size_t)n * sizeof(real));
}

#endif
