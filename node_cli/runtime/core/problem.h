/* What the solver core is given. engines/native/abi.py mirrors these structures, field for field.

   The core is valid C99 and C++, and uses no heap, threads, C library or function pointers. A header from
   platform/ comes first: it defines `real`, `vec`, the mathematical functions and the hooks in workspace.h.
   So do the constants of ode/rules.py, as runtime.rules_header() writes them.
   Times are doubles in every precision, and count from the trajectory's origin. */
#ifndef CORE_PROBLEM_H
#define CORE_PROBLEM_H

typedef long long count_t;

#define NONE (-1)
#define MAX_STAGES 16
#ifndef EACH
#define EACH(i, n) for (count_t i = 0; i < (n); i++)
#endif

/* A count that a platform may fix when it compiles, so that loops unroll and unused parts drop out. */
#ifndef KNOWN
#define KNOWN(name) count_t name
#endif

enum { FIELD, START, READOUT, CONDITIONS, FIRST_ACTION }; /* the model's functions */

typedef struct {
    count_t trigger, stop, direction;
    count_t condition, action; /* its column of CONDITIONS and its function, or NONE */
} Event;

typedef struct {
    count_t parameters, row_width;
    KNOWN(states); KNOWN(weights); KNOWN(args); KNOWN(outputs);
    KNOWN(functions); KNOWN(events); KNOWN(conditions); KNOWN(event_times);
    KNOWN(moving_times); /* whether any event's time depends on what is differentiated */
    KNOWN(first_jvp);    /* 0, or from here on the same functions again, with a JVP in place of the VJP */
    const Event *event;
    const count_t *event_of_time, *time_moves, *event_of_condition;
    const count_t *parameter_columns; /* the args that are differentiated */
} Model;

/* A Butcher tableau. Dense output weighs stage i by sum_j dense[j][i] theta^j, and its time derivative likewise
   by dense_rate. Their rows have MAX_STAGES numbers. */
typedef struct {
    KNOWN(implicit);
    count_t stages, dense_terms, error_order;
    count_t fsal; /* the stage that is also the next step's first, or NONE */
    const real *a, *b, *error, *coarse_error; /* the last may be NULL */
    const double *c, *dense, *dense_rate;
} Tableau;

typedef struct {
    KNOWN(adaptive);
    count_t max_steps;
    count_t as_differentiated; /* whether a plain solve takes the steps of a differentiated one */
    count_t perturbs;          /* whether those are controlled for the derivative too */
    count_t controlled; /* how many of the leading states have an atol, and count in the error */
    double rtol;
    double max_step;   /* with fixed steps, the longest step of the grid */
    double time_scale; /* the unit of time in the rule for the first step */
    const double *atol;
} StepControl;

/* The order in which a sparse LU eliminates the unknowns, and the entries that this fills in. */
typedef struct {
    KNOWN(sparse);     /* if not, the matrix is stored by rows, and the rest is unused */
    count_t rank;      /* of a term beside the sparse matrix */
    count_t supernodes;
    const int *firsts; /* each supernode's first pivot, and then the number of pivots */
    const int *order;  /* the unknown of each pivot */
    const int *starts; /* of each pivot's part of `later` */
    const int *later;  /* the unknowns that a pivot is joined to, in the order of their own pivots */
} Elimination;

/* The calls of the field that give its Jacobian: a VJP for each colour, and then forward differences. */
typedef struct {
    count_t colours, differences;   /* with no colours, there is a VJP for each row */
    const int *seed_starts, *seeds; /* each probe's rows, or its one column */
    const int *entry_starts, *elements, *positions; /* elements of its result, and their places in the matrix */
} Probes;

/* How I - h gamma J is built and factorised. runtime/stage_matrix.py plans it. */
typedef struct {
    KNOWN(kept); /* whether its factors serve several steps; if not, it is dense and has no colours */
    count_t sparse_field; /* the function whose VJP is probed: FIELD, or the field less its low-rank term */
    Elimination shape;
    Probes probes;
    double jacobian_cost, factor_cost; /* in Newton iterations */
    const real *predictor; /* like a tableau's a: weights for a guess of each stage's state, if it is kept */
} StageMatrix;

typedef struct {
    Tableau tableau;
    Tableau stiff_tableau; /* the one that a solve may go over to; it has no stages if there is none */
    StepControl control;
    StageMatrix matrix;
    double stiff_cost; /* of one of its steps, in explicit ones */
    double newton_tolerance, perturbation_rtol, epsilon, same_time, zeno_ratio; /* see ode/rules.py */
    const real *slope_gap, *state_gap; /* weights for the differences between the last two explicit stages */
} Method;

/* Something that happens at a known time: a SAMPLE, new INPUT values, or from 0 up a `rows` event. */
typedef struct {
    double time;
    double tstop;                /* the first time from here on at which a step must end */
    double grid_start, grid_end; /* fixed steps up to this point divide this interval evenly */
    count_t kind, row;
    count_t sample; /* how many samples precede it */
} SchedulePoint;

typedef struct {
    double origin, start;
    count_t first_row, point_count;
    count_t resumed; /* a later shooting segment: the events at its very start have already happened */
    const SchedulePoint *points;
    const double *knots; /* for each row of the table, the time from which its inputs' polynomials count */
    const real *table, *args;
    const real *cotangent; /* of the outputs; NULL stands for ones */
    real *outputs, *jacobian;
    double *event_log; /* NULL, or room for the event and the time of each firing */
} Trajectory;

#endif
