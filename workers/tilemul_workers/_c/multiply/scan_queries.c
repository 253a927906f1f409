/* Brings the queries into the forms that the scan multiplies, each with the weights of its bound. */
#include "scan.h"

#define SAMPLED_QUERIES 8
#define DEPTH_PER_OUTLIER 16
#define OUTLYING_ENERGY 20 /* times that of the others, on average */

static double centred_at(const tm_job *job, int64_t row, int64_t at) {
    const char *query = job->narrow + row * job->narrow_stride;
    double value = job->narrow_type == TM_FLOAT32 ? ((const float *)query)[at] : ((const double *)query)[at];
    return job->scan->centre ? value - job->scan->centre[at] : value;
}

/* A language model's hidden states have a few huge coordinates. They would take all of the copy's levels, and
   multiply the whole error of every line. So if a few hold most of the energy, those are multiplied as floats, and
   each meets only one coordinate's error, which is at most half a level. */
void tm_choose_outliers(const tm_job *job, tm_queries *queries) {
    int64_t most = tm_min(TM_MAX_OUTLIERS, job->depth / DEPTH_PER_OUTLIER), step = tm_ceil_div(job->result_lines, SAMPLED_QUERIES);
    double energies[TM_MAX_OUTLIERS + 1] = {0}, all = 0; /* falling */
    int32_t places[TM_MAX_OUTLIERS + 1] = {0};
    for (int64_t at = 0; at < job->depth; at++) {
        double energy = 0;
        for (int64_t row = 0; row < job->result_lines; row += step) energy += centred_at(job, row, at) * centred_at(job, row, at);
        all += energy;
        int64_t slot = most;
        for (; slot > 0 && energy > energies[slot - 1]; slot--) energies[slot] = energies[slot - 1], places[slot] = places[slot - 1];
        energies[slot] = energy, places[slot] = at;
    }
    double rest = all, left = all;
    for (int64_t count = 0; count < most; count++) {
        rest -= energies[count];
        if (energies[count] > OUTLYING_ENERGY * rest / job->depth && energies[count] > all * 0x1p-20) queries->outlier_count = count + 1, left = rest;
    }
    if (!(left < all / 2)) queries->outlier_count = 0;
    memcpy(queries->outlier_at, places, sizeof queries->outlier_at);
}

tm_queries tm_lay_out_queries(const tm_job *job, tm_queries queries, uintptr_t *next) {
    int64_t rows = job->result_lines, with_prefixes = queries.prefix_depth ? rows : 0;
    queries.copies[TM_BY_PREFIX] = tm_take(next, rows * queries.prefix_depth);
    queries.copies[TM_BY_BYTES] = tm_take(next, rows * job->depth);
    queries.for_pass[TM_BY_PREFIX] = tm_take(next, with_prefixes * sizeof(tm_query));
    queries.for_pass[TM_BY_BYTES] = tm_take(next, rows * sizeof(tm_query));
    queries.words = tm_take(next, with_prefixes * job->depth * sizeof(int16_t));
    queries.for_words = tm_take(next, with_prefixes * sizeof(tm_weights));
    queries.outliers = tm_take(next, queries.outlier_count ? rows * sizeof(tm_outliers) : 0);
    return queries;
}

void tm_lay_out_projector(const tm_job *job, tm_projector *projector, uintptr_t *next) {
    projector->line = tm_take(next, job->depth * sizeof(double));
    if (!job->scan->prefix_depth) return;
    projector->centred = tm_take(next, TM_MAX_ROWS * job->depth * sizeof(float));
    projector->job = (tm_job){
        .kernel = job->scan->axes_kernel, .features = job->features, .depth = job->depth, .best = job->best,
        .narrow = (char *)projector->centred, .narrow_stride = job->depth * sizeof(float), .narrow_type = TM_FLOAT32,
    };
    projector->thread = tm_lay_out(&projector->job, TM_MAX_ROWS, job->scan->prefix_depth, next);
}

/* A float32 sum of n terms is off by under n * 2**-24 |q| |x|, where |x| is at most a line's length and its tail. The
   spare half, and 16 more terms, cover the arithmetic of the bound and of the outliers.

   The sum of n squared differences is off by under (n + 3) * 2**-24 of itself, and is at most twice |q|^2 + |x|^2.
   The spare half covers the lines that form it from those, and take its root. */
static tm_query weights_of(const tm_job *job, tm_size whole, tm_copy copy) {
    float sign = tm_direction(job);
    float rounding = (job->depth + 16) * 0x1p-23f * whole.length;
    if (isinf(whole.length)) copy = (tm_copy){0, INFINITY, INFINITY};
    tm_weights estimate = {.scale = copy.scale, .per_extra = sign * TM_LIKELY_TAIL_COSINE * copy.tail, .square = whole.square, .per_square = 1};
    tm_weights bound = estimate;
    bound.per_error = sign * copy.length, bound.per_length = sign * (copy.error + rounding);
    bound.per_extra = isinf(rounding) ? 0 : sign * (copy.tail + rounding);
    bound.per_square = 1 - sign * (job->depth + 16) * 0x1p-22f;
    return (tm_query){bound, estimate};
}

/* One side is moved by 128 to make it unsigned, which adds 128 times the other side's sum. */
static void set_query(const tm_job *job, const tm_queries *queries, int pass, int64_t row, tm_query query, int8_t *copy, int64_t depth) {
    const tm_scan *scan = job->scan;
    int32_t sum = 0;
    for (int64_t at = 0; at < depth; at++) sum += copy[at], copy[at] ^= scan->windowed ? 0 : -128;
    query.bound.rest = query.estimate.rest = scan->windowed ? 128 * sum : 0;
    query.bound.zero = query.estimate.zero = scan->row_zero;
    query.screen = tm_screen_row_of(job, row, &query.bound);
    queries->for_pass[pass][row] = query;
}

static void take_outliers(const tm_job *job, const tm_queries *queries, int64_t row, double *line, tm_size whole) {
    tm_outliers *outliers = &queries->outliers[row];
    double sum = 0;
    for (int64_t index = 0; index < queries->outlier_count; index++) {
        double *value = &line[queries->outlier_at[index]];
        sum += fabsf(outliers->values[index] = isinf(whole.length) ? 0 : *value);
        *value = 0;
    }
    outliers->slack = tm_direction(job) * (0.5 + 0x1p-10) * sum;
}

static void prepare_bytes(const tm_job *job, const tm_queries *queries, int64_t row, double *line, tm_size whole) {
    if (queries->outlier_count) take_outliers(job, queries, row, line, whole);
    int8_t *copy = queries->copies[TM_BY_BYTES] + row * job->depth;
    tm_copy own = tm_copy_to_bytes(line, job->depth, job->scan->windowed, copy);
    /* A query of outliers alone has a copy of zeros. Any scale fits that, and the screen wants one near the query's size. */
    if (own.length < own.scale / 2) own.scale = fmaxf(own.scale, whole.length);
    tm_query query = weights_of(job, whole, own);
    query.bound.per_extra = query.estimate.per_extra = 1; /* the outliers' share of the sum */
    set_query(job, queries, TM_BY_BYTES, row, query, copy, job->depth);
}

void tm_prepare_queries(const tm_job *job, const tm_queries *queries, tm_projector *projector, int64_t first, int64_t rows) {
    int64_t depth = job->depth, prefix_depth = queries->prefix_depth;
    tm_size sizes[TM_MAX_ROWS];
    double *line = projector->line;
    for (int64_t index = 0, row = first; index < rows; index++, row++) {
        for (int64_t at = 0; at < depth; at++) line[at] = centred_at(job, row, at);
        tm_size size = sizes[index] = tm_size_of(line, depth);
        if (prefix_depth) {
            for (int64_t at = 0; at < depth; at++) projector->centred[index * depth + at] = isinf(size.length) ? 0 : line[at];
            queries->for_words[row] = weights_of(job, size, tm_copy_to_words(line, depth, size, queries->words + row * depth)).bound;
        }
        prepare_bytes(job, queries, row, line, size);
    }
    if (!prefix_depth) return;
    tm_shard axes = {.panels = job->scan->axes, .padded_lines = prefix_depth};
    projector->job.shards = &axes;
    tm_clear_zeros(&projector->thread);
    tm_dense_sums(&projector->thread, &(tm_block){.rows = rows, .columns = prefix_depth});
    for (int64_t index = 0, row = first; index < rows; index++, row++) {
        const float *prefix = (float *)(projector->thread.sums + index * projector->thread.sums_stride);
        int8_t *copy = queries->copies[TM_BY_PREFIX] + row * prefix_depth;
        tm_query query = weights_of(job, sizes[index], tm_copy_prefix(sizes[index], depth, prefix, prefix_depth, job->scan->windowed, copy));
        set_query(job, queries, TM_BY_PREFIX, row, query, copy, prefix_depth);
    }
}
