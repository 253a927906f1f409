/* What the parts of the scan share.

       scan.c -> scan_queries.c -> a survey -> scan_seeds.c -> for each chunk: 8-bit sums -> screen.h -> scan_candidates.c -> best.c */
#pragma once
#include "screen.h"

#define TM_MAX_PREFIX 1024
#define TM_MAX_OUTLIERS 16
#define TM_CHECK_BATCH 16
#define TM_LIKELY_TAIL_COSINE 0.25f /* a good match tends to agree in its tail too */

/* A line's largest absolute value, sum of squares, and norm rounded up. One that is too long has only the last. */
typedef struct {
    double peak, square;
    float length;
} tm_size;

/* For a line x and its copy x' = scale * integers: error >= |x - x'|, and length >= |x| and |x'|. For a prefix, x is
   the exact projection, and `tail` bounds what that leaves out. */
typedef struct {
    float scale, error, length, tail;
} tm_copy;

tm_size tm_size_of(const double *line, int64_t depth);
tm_copy tm_copy_to_bytes(const double *line, int64_t depth, int32_t windowed, int8_t *copy);
tm_copy tm_copy_to_words(const double *line, int64_t depth, tm_size size, int16_t *copy);
tm_copy tm_copy_prefix(tm_size line, int64_t depth, const float *prefix, int64_t prefix_depth, int32_t windowed, int8_t *copy);

/* One query's weights for a kind of sums: those that give a bound, the likely score, and the screen's value. */
typedef struct {
    tm_weights bound, estimate;
    tm_screen_row screen;
} tm_query;

/* The values that a query's copy lacks. `slack`, times a line's scale, covers their products with its errors. */
typedef struct {
    float values[TM_MAX_OUTLIERS], slack;
} tm_outliers;

/* The queries, as each pass reads them. */
typedef struct {
    int8_t *copies[TM_IN_FULL];
    tm_query *for_pass[TM_IN_FULL];
    int16_t *words; /* finer copies, for one line at a time */
    tm_weights *for_words;
    int64_t prefix_depth; /* 0 where prefixes are not used */
    int32_t outlier_count, outlier_at[TM_MAX_OUTLIERS];
    tm_outliers *outliers;
} tm_queries;

void tm_choose_outliers(const tm_job *job, tm_queries *queries);
tm_queries tm_lay_out_queries(const tm_job *job, tm_queries chosen, uintptr_t *next);

/* What a thread needs to prepare TM_MAX_ROWS queries. */
typedef struct {
    double *line;
    float *centred;
    tm_job job;
    tm_thread thread;
} tm_projector;

void tm_lay_out_projector(const tm_job *job, tm_projector *projector, uintptr_t *next);
void tm_prepare_queries(const tm_job *job, const tm_queries *queries, tm_projector *projector, int64_t row, int64_t rows);

/* A score that no bound has ruled out yet, with its value in the screen of its pass. */
typedef struct {
    float value;
    int32_t row, column, shard, line;
} tm_pending;

typedef struct {
    tm_pending *pending;
    int64_t count;
} tm_candidate_list;

typedef struct {
    int64_t key; /* of a row's cutoff, when it was last seen */
    float least;
} tm_limit;

/* One thread's candidates for a run of rows, by the pass that let them through. */
typedef struct {
    const tm_job *job;
    const tm_queries *queries;
    int64_t first_row, rows;
    tm_limit *limits[TM_IN_FULL];
    tm_candidate_list waiting[TM_IN_FULL];
    tm_pending batches[TM_IN_FULL][TM_CHECK_BATCH];
    int batch_counts[TM_IN_FULL];
} tm_candidates;

/* One query's pass over some lines, the first of which `first` names. */
typedef struct {
    tm_pending first;
    const tm_screen *screen;
    const int32_t *sums;
} tm_row;

tm_candidates tm_lay_out_candidates(const tm_job *job, const tm_queries *queries, int64_t rows, uintptr_t *next);
/* Finishes the candidates of the rows before. */
void tm_begin_rows(tm_candidates *, int64_t first, int64_t rows);
/* Takes some positions in a row of sums, which passed the screen. Gives how many it followed up at once. */
int64_t tm_consider(tm_candidates *, int pass, const tm_row *row, const int32_t *hits, int64_t count);
void tm_finish_batches(tm_candidates *);
void tm_finish_waiting(tm_candidates *);
void tm_score_exactly(tm_candidates *, const tm_pending *candidate); /* with the next batch */

/* Gives some rows, whose buffers hold a survey's estimates, their first cutoffs. */
void tm_seed_cutoffs(tm_candidates *, int64_t first, int64_t rows);

/* Whether `tm_take_allowed` would do the first columns of this block. */
int tm_is_listed(const tm_job *job, int pass, tm_block block, double pass_cost);
/* Does the first columns of a block in place of its first pass, if so few are allowed that this costs less. Gives
   their number, or 0. `pass_cost` is for one column. */
int64_t tm_take_allowed(tm_candidates *, int pass, tm_block block, double pass_cost);

/* What a value in the screen must reach, for a row's cutoff as it is now. */
static inline float tm_least_of(tm_candidates *own, int pass, int64_t row) {
    tm_limit *limit = &own->limits[pass][row - own->first_row];
    int64_t key = __atomic_load_n(&own->job->best[row].cutoff.key, __ATOMIC_RELAXED);
    if (key != limit->key) *limit = (tm_limit){key, tm_least_for(own->job, &own->queries->for_pass[pass][row].screen, key)};
    return limit->least;
}

/* A shard's copies from this line on. */
static inline tm_copies tm_copies_of(const tm_job *job, const tm_shard *shard, int pass, int64_t line) {
    const float *bounds = (pass == TM_BY_PREFIX ? shard->prefix_bounds : shard->bounds) + line;
    return (tm_copies){
        .sums = (pass == TM_BY_PREFIX ? shard->prefix_sums : shard->sums) + line,
        .scales = bounds, .errors = bounds + shard->lines, .lengths = bounds + 2 * shard->lines,
        .extras = pass == TM_BY_PREFIX ? bounds + 3 * shard->lines : NULL,
        .squares = job->scan->centre ? shard->bounds + 3 * shard->lines + line : NULL,
    };
}
