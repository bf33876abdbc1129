/* When solver=auto goes over to its stiff method, and when it comes back. It sees step sizes, but no model and
   no tableau. See "Changing methods" in docs/numerics.md. */
#ifndef CORE_STIFFNESS_H
#define CORE_STIFFNESS_H

#include "controller.h"

typedef struct {
    bool stiff;
    count_t evidence;  /* steps that speak for the other method */
    count_t setbacks;  /* how often in a row the stiff method was tried and did not pay */
    double explicit_h; /* the step that stability held the explicit method to */
} Stiffness;

/* `cost` is that of a stiff step, in explicit ones. `room` is the longest step that anything else allows. */
static bool stiffness_test_is_due(const Stiffness *s, count_t tried, double cost, double h, double room,
                                  double to_end) {
    return (s->evidence || tried % STIFF_TEST_GAP == 0) && room > cost * h && to_end > STIFF_LEAST_GAIN * cost * h;
}

/* After an explicit step. rho estimates the size of the Jacobian's largest eigenvalue. */
static void note_explicit_step(Stiffness *s, double h, double h_rho) {
    s->evidence += h_rho > STIFF_H_RHO ? 1 : -(s->evidence > 0);
    if (s->evidence >> s->setbacks < STIFF_PATIENCE) return;
    s->stiff = true, s->evidence = 0, s->setbacks++, s->explicit_h = h;
}

/* After a stiff step that advanced the time by `gained`. It pays if that beats explicit steps of its cost. */
static void note_stiff_step(Stiffness *s, Controller *c, double cost, double gained) {
    if (gained >= cost * s->explicit_h) s->evidence = s->setbacks = 0;
    else s->evidence++;
    if (s->evidence < STIFF_PATIENCE && c->h >= MIN_FACTOR * s->explicit_h) return;
    s->stiff = false, s->evidence = 0, c->h = smaller(c->h, s->explicit_h);
}

#endif
