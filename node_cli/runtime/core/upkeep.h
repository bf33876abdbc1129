/* When factors that are kept from one use to the next should be made afresh. It sees counts of iterations, but
   no model and no matrix. See "Keeping factors" in docs/numerics.md. */
#ifndef CORE_UPKEEP_H
#define CORE_UPKEEP_H

#include "arrays.h"

/* Costs are counted in iterations. */
typedef struct {
    double h_gamma;       /* that the factors were made for */
    double spent, latest; /* on the factors and all their uses, and on the latest use alone */
    count_t uses;         /* 0 if there are no factors */
} Upkeep;

/* A use that costs more than the average, with the factors' own cost spread over all, would raise that average. */
static inline bool is_worn(const Upkeep *u) {
    return !u->uses || u->uses >= MOST_FACTOR_USES || u->latest * (double)u->uses > u->spent;
}

/* The stiffest modes converge at the rate by which h gamma is off. */
static inline bool suits(const Upkeep *u, double h_gamma) {
    return fabs(h_gamma - u->h_gamma) <= MOST_STEP_MISMATCH * u->h_gamma;
}

static inline void note_factors(Upkeep *u, double h_gamma, double cost) {
    u->h_gamma = h_gamma, u->spent = cost, u->latest = 0, u->uses = 0;
}

static inline void note_use(Upkeep *u, count_t iterations) {
    u->latest = (double)iterations, u->spent += u->latest, u->uses++;
}

#endif
