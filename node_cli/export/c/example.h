/* The run's own trajectories, for main.c. A program of your own needs neither. */
#ifndef NODE_EXAMPLE_H
#define NODE_EXAMPLE_H

#include "model.h"

typedef struct {
    const char *id;             /* as a CSV cell */
    const unsigned char *split; /* for each row: train, validation or test */
    NodeTrajectory data;
} Example;

extern const Example examples[];
extern const long example_count;
extern const int examples_have_observations;

extern const char example_header[];
extern const int example_columns[]; /* positions among the states and then the observables; -1 ends them */

#endif
