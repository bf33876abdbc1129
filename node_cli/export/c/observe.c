/* From channels to observables. diff and diff2 are second-order differences on the sample times. */
#include <stdlib.h>

#include "solver.h"

/* The weight of point i in a derivative, at zero, of the polynomial through order + 2 points. */
static double stencil_weight(const double *x, int order, long i) {
    double powers[4] = {1, 0, 0, 0};
    EACH(j, order + 2) {
        if (j == i) continue;
        for (int p = 3; p >= 0; p--) powers[p] = ((p ? powers[p - 1] : 0) - x[j] * powers[p]) / (x[i] - x[j]);
    }
    return order * powers[order];
}

/* `distinct` lists the first sample of each time, and this is the time at `centre` in it. */
static real difference(const NodeSample *samples, const long *distinct, long times, long centre,
                       long channel) {
    const int order = node_difference_orders[channel];
    const long latest = times - order - 2, first = centre < 1 ? 0 : centre - 1 > latest ? latest : centre - 1;
    double x[4] = {0}, sum = 0;
    EACH(i, order + 2) x[i] = samples[distinct[first + i]].t - samples[distinct[centre]].t;
    EACH(i, order + 2) sum += stencil_weight(x, order, i) * samples[distinct[first + i]].channel[channel];
    return (real)sum;
}

/* False if there are too few times for a difference, or no memory to list them. */
bool node_observe(NodeModel *model, NodeSample *samples, long count) {
    if (!node_functions[COMBINE].kernel) {
        EACH(i, count) EACH(j, NODE_OBSERVABLES) samples[i].observed[j] = samples[i].channel[j];
        return true;
    }
    long *distinct = malloc((size_t)count * sizeof(long)), times = 0, centre = NONE;
    bool possible = distinct != NULL;
    if (possible) EACH(i, count) if (!i || samples[i].t > samples[i - 1].t) distinct[times++] = i;
    EACH(j, NODE_CHANNELS) possible &= times >= node_difference_orders[j] + 2;
    for (long i = 0; possible && i < count; i++) {
        real values[NODE_CHANNELS + 1] = {0};
        centre += !i || samples[i].t > samples[i - 1].t;
        EACH(j, NODE_CHANNELS)
            values[j] = node_difference_orders[j] ? difference(samples, distinct, times, centre, j)
                                                  : samples[i].channel[j];
        node_combine(model, values, samples[i].observed);
    }
    free(distinct);
    return possible;
}
