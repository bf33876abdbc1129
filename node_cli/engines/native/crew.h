/* Threads that help one worker through the loops of a large model, when there are more cores than trajectories.

   A loop lasts microseconds, so helpers spin between loops rather than sleep. The worker never waits for a helper
   that has not begun: it takes that helper's parts itself, so a busy machine costs little. */
#ifndef CREW_H
#define CREW_H

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "kernel.h"

#define MOST_PARTS 16 /* as in compiler/plan.py */
#define ROUND 256     /* a round's word is its number times this, plus its count of parts */
#define DISMISSED (-1)
#define SPINS 4000 /* about 100 microseconds */

typedef struct Threads Threads;

typedef struct {
    Threads *threads;
    int rank;
    pthread_t thread;
} Helper;

struct Threads {
    Crew crew;
    int size, started; /* both count the worker, whose rank is 0 */
    Helper helpers[MOST_PARTS];
    _Alignas(64) atomic_llong round;
    Part *work;
    const Frame *frame;
    _Alignas(64) atomic_int done;
    struct {
        _Alignas(64) atomic_llong round; /* the last in which it was taken */
    } claims[MOST_PARTS];
};

static inline void relax(long spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    if (spins > 2 * SPINS) nanosleep(&(struct timespec){0, 50000}, NULL);
    else if (spins > SPINS) sched_yield();
}

/* A part that is won keeps its round open, so only then are `work` and `frame` safe to read. */
static bool run_part(Threads *t, long long round, int part, int rank) {
    long long last = atomic_load(&t->claims[part].round);
    if (last >= round || !atomic_compare_exchange_strong(&t->claims[part].round, &last, round)) return false;
    t->work(t->frame, part, rank);
    return true;
}

/* Each thread has the same parts every time, whose numbers are then in its own cache. */
static void run_own_parts(Threads *t, long long round, int rank) {
    const int parts = (int)(round % ROUND), size = t->size < parts ? t->size : parts;
    int done = 0;
    for (int part = rank * parts / size; rank < size && part < (rank + 1) * parts / size; part++)
        done += run_part(t, round, part, rank);
    if (done) atomic_fetch_add(&t->done, done);
}

static void share_among(Crew *crew, Part *work, const Frame *frame, int parts) {
    Threads *t = (Threads *)crew;
    const long long round = (atomic_load(&t->round) / ROUND + 1) * ROUND + parts;
    t->work = work, t->frame = frame;
    atomic_store_explicit(&t->done, 0, memory_order_relaxed);
    atomic_store_explicit(&t->round, round, memory_order_release);
    run_own_parts(t, round, 0);
    for (int part = parts - 1; part > 0 && atomic_load(&t->done) < parts; part--)
        if (run_part(t, round, part, 0)) atomic_fetch_add(&t->done, 1);
    for (long spins = 0; atomic_load(&t->done) < parts; spins++) relax(spins);
}

static void *help(void *argument) {
    const Helper *helper = argument;
    long long seen = 0, round;
    for (long spins = 0; (round = atomic_load(&helper->threads->round)) != DISMISSED; spins++)
        if (round == seen) relax(spins);
        else run_own_parts(helper->threads, seen = round, helper->rank), spins = 0;
    return NULL;
}

/* If a thread cannot be made, the worker takes its parts. */
static Crew *gather_crew(Threads *t, int size) {
    *t = (Threads){.crew = {share_among}, .size = size};
    for (t->started = 1; t->started < size; t->started++) {
        Helper *helper = t->helpers + t->started;
        helper->threads = t, helper->rank = t->started;
        if (pthread_create(&helper->thread, NULL, help, helper)) break;
    }
    return &t->crew;
}

static void dismiss_crew(Threads *t) {
    atomic_store(&t->round, DISMISSED);
    for (int rank = 1; rank < t->started; rank++) pthread_join(t->helpers[rank].thread, NULL);
}

#endif
