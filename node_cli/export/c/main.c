/* An example: prints what node-predict prints for this run, with the same --until and --step. */
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "example.h"

#define MOST_SAMPLES 2e7

/* With the fewest digits that read back exactly. A missing value is an empty cell. */
static void print_cell(double x) {
    char text[40] = "";
    for (int digits = 15; digits <= 17 && !isnan(x); digits++)
        if (sprintf(text, "%.*g", digits, x) > 0 && strtod(text, NULL) == x) break;
    printf(",%s%s", text, isfinite(x) && !strpbrk(text, ".e") ? ".0" : "");
}

static void print_sample(const Example *example, const NodeSample *sample) {
    static const char *const splits[] = {"train", "validation", "test"};
    const int forecast = sample->t > example->data.t[example->data.rows - 1];
    printf("%s,%s", example->id, forecast ? "forecast" : splits[example->split[sample->row]]);
    print_cell(sample->t);
    for (const int *column = example_columns; *column >= 0; column++)
        print_cell(*column < NODE_STATES ? sample->state[*column] : sample->observed[*column - NODE_STATES]);
    putchar('\n');
}

/* 3 * 0.1 should read 0.3. */
static double tidy(double t) {
    char text[40];
    sprintf(text, "%.15g", t);
    return fabs(strtod(text, NULL) - t) <= 2 * DBL_EPSILON * fabs(t) ? strtod(text, NULL) : t;
}

/* Without a step: the rows up to the end, and then their spacing. NULL if the times make no sense. */
static double *plan(const NodeTrajectory *data, double until, double step, NodeRequest *request) {
    const double end = isnan(until) ? data->t[data->rows - 1] : until;
    const int at_rows = isnan(step);
    while (at_rows && request->rows < data->rows && data->t[request->rows] <= end) request->rows++;
    const double first = request->rows ? data->t[request->rows - 1] : data->start;
    const double gap = !at_rows ? step : request->rows == data->rows ? data->spacing : 0;
    const double steps = gap > 0 ? floor((end - first) / gap + 1e-6) : 0;
    const int sensible = end >= data->start && steps < MOST_SAMPLES;
    double *times = sensible ? malloc(((size_t)steps + 2) * sizeof end) : NULL;
    if (!times) return NULL;
    for (double k = at_rows; k <= steps; k++) times[request->count++] = k ? tidy(first + k * gap) : first;
    const int short_of_end = end - (first + steps * gap) > 1e-6 * gap || request->rows + request->count == 0;
    if (short_of_end && (!isnan(until) || !examples_have_observations)) times[request->count++] = end;
    request->times = times;
    return times;
}

/* Returns an exit status. */
static int simulate(NodeModel *model, const Example *example, double until, double step) {
    NodeRequest request = {0, NULL, 0, NULL};
    double *times = plan(&example->data, until, step, &request);
    NodeSample *samples = times ? malloc((size_t)(request.rows + request.count) * sizeof *samples) : NULL;
    NodeResult result = {times ? NODE_OUT_OF_MEMORY : NODE_BAD_REQUEST, example->data.start, 0};
    if (samples) result = node_simulate(model, &example->data, &request, samples);
    for (long i = 0; i < result.samples; i++) print_sample(example, samples + i);
    free(times), free(samples);
    if (result.status >= 0) return 0;
    fprintf(stderr, "Trajectory %s ended with %s at t = %.9g.\n", example->id,
            node_status_name(result.status), result.end);
    return result.status == NODE_BAD_REQUEST ? 2 : 1;
}

static int read_options(int count, char **words, double *until, double *step) {
    for (int i = 1; i < count; i += 2) {
        double *option = !strcmp(words[i], "--until") ? until : !strcmp(words[i], "--step") ? step : NULL;
        char *rest;
        if (!option || i + 1 == count) return 0;
        *option = strtod(words[i + 1], &rest);
        if (*rest || rest == words[i + 1] || !isfinite(*option)) return 0;
    }
    return !(*step <= 0) && (NODE_STATES > 0 || count == 1);
}

int main(int count, char **words) {
    double until = NAN, step = NAN;
    int status = 0;
    if (!read_options(count, words, &until, &step)) {
        fprintf(stderr, "usage: %s%s\n", words[0], NODE_STATES > 0 ? " [--until T] [--step DT]" : "");
        return 2;
    }
    NodeModel *model = node_open();
    if (!model) {
        fputs("There is not enough memory.\n", stderr);
        return 1;
    }
    puts(example_header);
    for (long i = 0; i < example_count; i++) {
        const int outcome = simulate(model, examples + i, until, step);
        if (outcome > status) status = outcome;
    }
    node_close(model);
    return status;
}
