/* The screen rules out nearly all of a chunk's bounds without forming them. A row's cutoff is taken back through the
   epilogue, and divided by the query's scale. What then remains for each score is one linear test:

       sum * scale + per_error * error + per_length * length + per_extra * extra + per_addend * addend  >=  least

   A line's terms include its column's steps of the epilogue, and are signed so that larger is better. The test errs
   only toward passing. The spare in the weights of scan_queries.c covers its roundings, and a cosine's step to 1.

   A row or a line whose numbers are so extreme that a term could overflow or vanish always passes. So does a distance
   with a scale or a bias by column, which is not linear. The scan then forms that row's bounds. */
#pragma once
#include "engine.h"

#define TM_SCREENED_ROWS 4
#define TM_MOST_FACTOR 0x1p30f /* and the least is its inverse */
#define TM_MOST_TERM 0x1p64f
#define TM_MOST_WEIGHT 0x1p44f
#define TM_ROUNDINGS 0x1p-20f /* a few of float32's */

/* One chunk's terms, and what passes. */
struct tm_screen {
    int32_t *offsets; /* that the sums lose */
    float *scales, *errors, *lengths, *extras;
    float *addends; /* biases, or for distances the lines' squares */
    int32_t has_offsets, has_extras, has_addends;
    uint16_t *marks[TM_SCREENED_ROWS]; /* for each row in hand, a bit for each column that passes */
    int32_t *hits[TM_SCREENED_ROWS];   /* and their positions */
    int64_t hit_counts[TM_SCREENED_ROWS];
};

/* A row's weights. They do not depend on its cutoff, so a score's value can be held against a later one. */
struct tm_screen_row {
    int32_t rest, always_passes;
    float per_error, per_length, per_extra, per_addend;
    double bias, per_score, per_sum, square; /* for `tm_least_for` */
};

/* Which way a bound on a product lies. The nearest lines have the largest. */
static inline float tm_direction(const tm_job *job) { return job->largest == !job->scan->centre ? 1 : -1; }

tm_screen tm_lay_out_screen(int64_t columns, uintptr_t *next);
tm_screen_row tm_screen_row_of(const tm_job *job, int64_t row, const tm_weights *bound);
/* The right side of the test, for the cutoff with this key. */
float tm_least_for(const tm_job *job, const tm_screen_row *row, int64_t key);
