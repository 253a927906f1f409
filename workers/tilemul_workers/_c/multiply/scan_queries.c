/* Brings the queries into the forms that the scan multiplies, each with the weights of its bound. */
#include "scan.h"

#define SAMPLED_QUERIES 8
#define DEPTH_PER_OUTLIER 48 /* each costs a cache line of every original */
#define LIKELY_TAIL_COSINE 0.25f /* a good match tends to agree in its tail too */

static double centred_at(const tm_job *job, int64_t row, int64_t at) {
    return tm_float_at(job->narrow + row * job->narrow_stride, job->narrow_type, at) - (job->scan->centre ? job->scan->centre[at] : 0);
}

/* A language model's hidden states have a few huge coordinates. They would take all of the copy's levels, and
   multiply the error of every line. So if a few hold most of the energy, those are multiplied as floats. */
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
    /* The last one taken must itself shrink what is left by a tenth. */
    double rest = all, left = all;
    for (int64_t count = 0; count < most; count++) {
        rest -= energies[count];
        if (energies[count] > rest / 10 && energies[count] > all * 0x1p-20) queries->outlier_count = count + 1, left = rest;
    }
    if (!(left < all / 8)) queries->outlier_count = 0;
    memcpy(queries->outlier_at, places, sizeof queries->outlier_at);
}

tm_queries tm_lay_out_queries(const tm_job *job, uintptr_t *next) {
    int64_t rows = job->result_lines;
    tm_queries queries = {.head_depth = job->scan->head_depth};
    queries.copies[TM_BY_HEAD] = tm_take(next, rows * queries.head_depth);
    queries.copies[TM_BY_BYTES] = tm_take(next, rows * job->depth);
    for (int pass = 0; pass < TM_IN_FULL; pass++) queries.for_pass[pass] = tm_take(next, rows * sizeof(tm_query));
    queries.words = tm_take(next, queries.head_depth ? rows * job->depth * sizeof(int16_t) : 0);
    queries.for_words = tm_take(next, rows * sizeof(tm_query));
    queries.outliers = tm_take(next, rows * TM_MAX_OUTLIERS * sizeof(float));
    return queries;
}

void tm_lay_out_projector(const tm_job *job, tm_projector *projector, uintptr_t *next) {
    projector->line = tm_take(next, job->depth * sizeof(double));
    if (!job->scan->head_depth) return;
    projector->centred = tm_take(next, TM_MAX_ROWS * job->depth * sizeof(float));
    projector->job = (tm_job){
        .kernel = job->scan->axes_kernel, .features = job->features, .depth = job->depth, .heaps = job->heaps,
        .narrow = (char *)projector->centred, .narrow_stride = job->depth * sizeof(float), .narrow_type = TM_FLOAT32,
    };
    projector->thread = tm_lay_out(&projector->job, TM_MAX_ROWS, job->scan->head_depth, next);
}

/* A float32 sum of n terms is off by under n * 2**-24 |q| |x|, where |x| is at most a line's length and its tail. The
   spare half, and 16 more terms, cover the arithmetic of the bound and of the outliers.

   The sum of n squared differences is off by under (n + 3) * 2**-24 of itself, and is at most twice |q|^2 + |x|^2.
   The spare half covers the line that forms it from those. */
static tm_query weights_of(const tm_job *job, tm_size whole, tm_copy copy) {
    float sign = job->largest == !job->scan->centre ? 1 : -1; /* the nearest lines have the largest products */
    float rounding = (job->depth + 16) * 0x1p-23f * whole.length;
    if (isinf(whole.length)) copy = (tm_copy){0, INFINITY, INFINITY};
    tm_weights estimate = {.scale = copy.scale, .per_extra = sign * LIKELY_TAIL_COSINE * copy.tail, .square = whole.square, .per_square = 1};
    tm_weights bound = estimate;
    bound.per_error = sign * copy.length, bound.per_length = sign * (copy.error + rounding);
    bound.per_extra = isinf(rounding) ? 0 : sign * (copy.tail + rounding);
    bound.per_square = 1 - sign * (job->depth + 16) * 0x1p-22f;
    return (tm_query){bound, estimate};
}

/* One side is moved by 128 to make it unsigned, which adds 128 times the other side's sum. */
static tm_query as_kernel_reads(const tm_scan *scan, tm_query query, int8_t *copy, int64_t depth) {
    int32_t sum = 0;
    for (int64_t at = 0; at < depth; at++) sum += copy[at], copy[at] ^= scan->windowed ? 0 : -128;
    query.bound.rest = query.estimate.rest = scan->windowed ? 128 * sum : 0;
    query.bound.zero = query.estimate.zero = scan->row_zero;
    return query;
}

static void prepare_bytes(const tm_job *job, const tm_queries *queries, int64_t row, double *line, tm_size whole) {
    for (int64_t index = 0; index < queries->outlier_count; index++) {
        double *value = &line[queries->outlier_at[index]];
        queries->outliers[row * TM_MAX_OUTLIERS + index] = isinf(whole.length) ? 0 : *value;
        *value = 0;
    }
    int8_t *copy = queries->copies[TM_BY_BYTES] + row * job->depth;
    tm_query query = weights_of(job, whole, tm_copy_to_bytes(line, job->depth, job->scan->windowed, copy));
    query.bound.per_extra = query.estimate.per_extra = 1; /* the outliers' share of the sum */
    queries->for_pass[TM_BY_BYTES][row] = as_kernel_reads(job->scan, query, copy, job->depth);
}

void tm_prepare_queries(const tm_job *job, const tm_queries *queries, tm_projector *projector, int64_t first, int64_t rows) {
    int64_t depth = job->depth, head_depth = queries->head_depth;
    tm_size sizes[TM_MAX_ROWS];
    double *line = projector->line;
    for (int64_t index = 0, row = first; index < rows; index++, row++) {
        for (int64_t at = 0; at < depth; at++) line[at] = centred_at(job, row, at);
        tm_size size = sizes[index] = tm_size_of(line, depth);
        if (head_depth) {
            for (int64_t at = 0; at < depth; at++) projector->centred[index * depth + at] = isinf(size.length) ? 0 : line[at];
            queries->for_words[row] = weights_of(job, size, tm_copy_to_words(line, depth, size, queries->words + row * depth));
        }
        prepare_bytes(job, queries, row, line, size);
    }
    if (!head_depth) return;
    tm_shard axes = {.panels = job->scan->axes, .padded_lines = head_depth};
    projector->job.shards = &axes;
    tm_clear_zeros(&projector->thread);
    tm_dense_sums(&projector->thread, &(tm_block){.rows = rows, .columns = head_depth});
    for (int64_t index = 0, row = first; index < rows; index++, row++) {
        const float *head = (float *)(projector->thread.sums + index * projector->thread.sums_stride);
        int8_t *copy = queries->copies[TM_BY_HEAD] + row * head_depth;
        tm_query query = weights_of(job, sizes[index], tm_copy_head(sizes[index], depth, head, head_depth, job->scan->windowed, copy));
        queries->for_pass[TM_BY_HEAD][row] = as_kernel_reads(job->scan, query, copy, head_depth);
    }
}
