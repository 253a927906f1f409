/* Exact top-k and thresholds that skip most float sums. With q' and x' the int8 copies of a query and a line,

       |q.x - q'.x'|  <=  |q| |x - x'|  +  |q - q'| |x'|

   so each 8-bit sum gives a bound that the float score cannot beat. The bound goes through the epilogue, which
   never reorders. Only a column whose bound could still beat the cutoff is scored: the answer is the plain
   product's, bit for bit.

   A line's prefix, Hx, is shorter still. H holds its matrix's principal axes, and lengthens no vector. So
   I - H'H is positive semidefinite, and by Cauchy-Schwarz, whether or not the axes are orthogonal,

       |q.x - Hq.Hx|  <=  sqrt(|q|^2 - |Hq|^2) sqrt(|x|^2 - |Hx|^2)

   Threads go through the columns in chunks, and take each by the cheapest pass that pays: prefixes, whole copies, or
   the float product. A pass stops as soon as its candidates cost more than it saves, and leaves the chunk to the
   next. It then rests for a while, and starts again with a small chunk. So a low cutoff at the start, or queries that
   the bounds do not suit, cost little more than the pass that serves them. */
#include <stdatomic.h>

#include "scan.h"

/* Rough costs, in float32 multiply-adds of a full register tile. */
enum {
    READING_A_BYTE = 6,
    CHECKING_AN_ELEMENT = 12,
    SCORING_AN_ELEMENT = 40,
    A_HIT = 100,       /* which the mask may still rule out */
    A_CANDIDATE = 600 /* that waits */
};

#define LEAST_CHUNK 64

typedef struct {
    const tm_job *job;
    tm_queries queries;
    int64_t rows; /* of the tallest block */
    int32_t threads;
    char *scratch;
    uintptr_t thread_bytes;
    atomic_llong next_query, next_block;
} shared;

typedef struct {
    int64_t columns; /* of its next chunk */
    int64_t resume;  /* it rests until the thread has done so many */
    double credit;   /* what its last chunks saved, which carries it over a bad one */
} pace;

/* One thread's state. */
typedef struct {
    const tm_job *job;
    const tm_queries *queries;
    tm_projector projector;
    tm_job byte_job;
    tm_thread floats, bytes;
    float *outliers, *outlier_sums;
    tm_candidates candidates;
    pace paces[TM_PASSES];
    int64_t done, share; /* the columns that it has done for these rows, and about how many it will */
    int64_t scores[TM_PASSES];
} scanner;

static void lay_out(const shared *all, scanner *own, uintptr_t *next) {
    const tm_job *job = all->job;
    int64_t columns = job->scan->chunk_columns;
    *own = (scanner){job, &all->queries, .byte_job = *job, .share = tm_ceil_div(job->scan->columns, all->threads)};
    own->byte_job.kernel = job->scan->kernel, own->byte_job.narrow_type = TM_UINT8;
    own->byte_job.row_major_lines *= job->scan->prefix_depth ? job->kernel->element_bytes : 0;
    own->bytes = tm_lay_out(&own->byte_job, all->rows, columns, next);
    own->outliers = tm_take(next, all->queries.outlier_count * columns * sizeof(float));
    own->outlier_sums = tm_take(next, columns * sizeof(float));
    tm_lay_out_projector(job, &own->projector, next);
    own->floats = tm_lay_out(job, all->rows, columns, next);
    own->candidates = tm_lay_out_candidates(job, &all->queries, next);
}

static void sum_bytes(scanner *own, int pass, tm_block chunk) {
    const tm_shard *shard = &own->job->shards[chunk.shard];
    tm_shard lines = {pass == TM_BY_PREFIX ? shard->prefix_panels : shard->panels, .rows = shard->copies, .padded_lines = shard->padded_lines};
    tm_job *job = &own->byte_job;
    job->depth = job->narrow_stride = pass == TM_BY_PREFIX ? own->queries->prefix_depth : own->job->depth;
    job->narrow = (char *)own->queries->copies[pass], job->shards = &lines, chunk.shard = 0;
    (lines.panels ? tm_dense_sums : tm_row_major_sums)(&own->bytes, &chunk);
}

/* The chunk's int8 values at the outlying coordinates, as floats. */
static void gather_outliers(scanner *own, const tm_block *chunk) {
    const tm_job *job = own->job;
    const tm_kernel *kernel = job->scan->kernel;
    const tm_shard *shard = &job->shards[chunk->shard];
    for (int64_t index = 0; index < own->queries->outlier_count; index++) {
        int64_t at = own->queries->outlier_at[index], slab = at - at % kernel->slab_depth;
        int64_t slab_depth = tm_round_up(tm_min(kernel->slab_depth, job->depth - slab), 4);
        float *to = own->outliers + index * job->scan->chunk_columns;
        if (!shard->panels) {
            const int8_t *first = (const int8_t *)shard->copies + chunk->line * job->depth + at;
            for (int64_t column = 0; column < chunk->columns; column++) to[column] = first[column * job->depth];
            continue;
        }
        const char *step = shard->panels + slab * shard->padded_lines + chunk->line * slab_depth + (at - slab) / 4 * TM_LINE;
        for (int64_t column = 0; column < chunk->columns; column += 16, step += 16 * slab_depth) {
            __builtin_prefetch(step + 16 * 16 * slab_depth);
            for (int line = 0; line < 16; line++) to[column + line] = ((const int8_t *)step)[4 * line + at % 4];
        }
    }
}

/* Bounds on the outlying coordinates' share of one query's sums. */
static const float *sum_outliers(scanner *own, int64_t row, int64_t columns, const float *scales) {
    const tm_outliers *outliers = &own->queries->outliers[row];
    float *restrict sums = own->outlier_sums;
    for (int64_t column = 0; column < columns; column++) sums[column] = outliers->slack;
    for (int64_t index = 0; index < own->queries->outlier_count; index++)
        own->job->kernel->loops->add_scaled(sums, own->outliers + index * own->job->scan->chunk_columns, outliers->values[index], columns);
    for (int64_t column = 0; column < columns; column++) sums[column] *= scales[column];
    return sums;
}

/* What one column costs in this pass, for so many rows. */
static double pass_cost(const scanner *own, int pass, int64_t rows) {
    const tm_job *job = own->job;
    if (pass == TM_IN_FULL)
        return job->depth * tm_max(rows * tm_type_bytes(job->narrow_type) / 4, READING_A_BYTE * job->kernel->element_bytes);
    double depth = pass == TM_BY_PREFIX ? own->queries->prefix_depth : job->depth;
    return depth * fmax(rows / (job->scan->windowed ? 2.0 : 4.0), READING_A_BYTE); /* so many bytes take as long as a float */
}

/* Passes the chunk's candidates on, a row at a time. Gives how many rows it did before they cost too much. */
static int64_t sift(scanner *own, int pass, const tm_block *chunk) {
    const tm_job *job = own->job;
    const tm_loops *loops = job->kernel->loops;
    const tm_thread *thread = &own->bytes;
    int has_outliers = pass == TM_BY_BYTES && own->queries->outlier_count;
    if (has_outliers) gather_outliers(own, chunk);
    tm_copies lines = tm_copies_of(job, &job->shards[chunk->shard], pass, chunk->line);
    char *bounds = tm_changes_nothing(&job->epilogue, job->narrow_type) ? thread->spare : thread->staged;
    double saved = chunk->columns * (pass_cost(own, pass + 1, chunk->rows) - pass_cost(own, pass, chunk->rows));
    double spent = -own->paces[pass].credit;
    own->paces[pass].credit = 0;
    double reading = job->depth * (pass == TM_BY_PREFIX ? CHECKING_AN_ELEMENT : SCORING_AN_ELEMENT);
    /* The earlier a candidate comes, the likelier it is to lose to the final cutoff unread. */
    double least_read = job->found ? 1 : pow(fmin(1, (double)(own->done + chunk->columns) / own->share), 0.75);
    for (int64_t index = 0, row = chunk->row; index < chunk->rows; index++, row++) {
        const int32_t *sums = (const int32_t *)(thread->sums + index * thread->sums_stride);
        const tm_query *query = &own->queries->for_pass[pass][row];
        if (has_outliers) lines.extras = sum_outliers(own, row, chunk->columns, lines.scales);
        loops->bound(job->narrow_type, &query->bound, &lines, chunk->columns, sums, thread->spare);
        if (bounds != thread->spare)
            loops->finish(&job->epilogue, job->narrow_type, &(tm_span){row, chunk->column, chunk->columns}, thread->spare, NULL, bounds);
        int64_t hits = tm_reaching_cutoff(job, row, bounds, chunk->column, chunk->columns, thread->hits);
        if (!hits) continue;
        int64_t count = tm_keep_allowed(&job->mask, row, chunk->column, thread->hits, hits);
        double read_share = fmax(least_read, (double)count / chunk->columns); /* but not if nearly all are candidates */
        spent += hits * A_HIT + count * (A_CANDIDATE + reading * read_share);
        if (spent > saved * fmin(1, 0.5 + (index + 1.0) / chunk->rows)) return index;
        tm_row found = {{0, row, chunk->column, chunk->shard, chunk->line}, &query->estimate, &lines, sums, bounds};
        spent += tm_consider(&own->candidates, pass, &found, thread->hits, count) * reading * (1 - read_share);
    }
    own->paces[pass].credit = fmin(saved - spent, 4 * saved);
    return chunk->rows;
}

static int is_ready(const scanner *own, int pass, const tm_block *block) {
    return own->done >= own->paces[pass].resume && (pass != TM_BY_PREFIX || own->job->shards[block->shard].prefix_panels);
}

/* The width of a first chunk that seeds the cutoffs, or 0. Sums without their outliers would pick poor seeds. */
static int64_t seeding_columns(const scanner *own) {
    const tm_job *job = own->job;
    int64_t columns = tm_min(tm_round_up(tm_max(4 * LEAST_CHUNK, 2 * TM_COLUMNS_A_SEED * job->k), LEAST_CHUNK), job->scan->chunk_columns);
    int is_real = job->epilogue.out_type == TM_FLOAT32 || job->epilogue.out_type == TM_FLOAT64;
    return is_real && !job->found && !own->queries->outlier_count && job->k * TM_COLUMNS_A_SEED <= columns ? columns : 0;
}

/* Does the first columns of a block, and gives their number. */
static int64_t scan_chunk(scanner *own, tm_block chunk) {
    int pass = own->job->shards[chunk.shard].prefix_panels ? TM_BY_PREFIX : TM_BY_BYTES;
    int64_t listed = tm_take_allowed(&own->candidates, pass, chunk, pass_cost(own, pass, chunk.rows));
    if (listed) return listed;
    while (!is_ready(own, pass, &chunk)) pass++;
    chunk.columns = tm_min(chunk.columns, own->paces[pass].columns);
    for (; chunk.rows; pass++) {
        if (!is_ready(own, pass, &chunk)) continue;
        int64_t rows = chunk.rows;
        if (pass == TM_IN_FULL) tm_row_major_sums(&own->floats, &chunk), tm_deliver(&own->floats, &chunk);
        else {
            sum_bytes(own, pass, chunk);
            if (!own->done && seeding_columns(own)) tm_seed_cutoffs(own->job, own->queries, &own->bytes, &chunk);
            rows = sift(own, pass, &chunk), tm_finish_batches(&own->candidates);
        }
        own->scores[pass] += rows * chunk.columns;
        pace *pace = &own->paces[pass];
        int64_t most = own->job->scan->chunk_columns;
        if (rows == chunk.rows) pace->columns = tm_min(2 * pace->columns, most);
        else pace->columns = tm_min(LEAST_CHUNK, most), pace->resume = own->done + chunk.columns + tm_min(own->done / 4, 4 * most);
        chunk.row += rows, chunk.rows -= rows;
    }
    own->done += chunk.columns;
    return chunk.columns;
}

static void prepare(void *context, int32_t index) {
    shared *all = context;
    uintptr_t next = (uintptr_t)(all->scratch + index * all->thread_bytes);
    scanner own;
    lay_out(all, &own, &next);
    for (int64_t row, rows = all->job->result_lines; (row = atomic_fetch_add(&all->next_query, TM_MAX_ROWS)) < rows;)
        tm_prepare_queries(all->job, &all->queries, &own.projector, row, tm_min(TM_MAX_ROWS, rows - row));
}

/* Blocks come a run of rows at a time. */
static void work(void *context, int32_t index) {
    shared *all = context;
    const tm_job *job = all->job;
    uintptr_t next = (uintptr_t)(all->scratch + index * all->thread_bytes);
    scanner own;
    lay_out(all, &own, &next);
    tm_clear_zeros(&own.bytes), tm_clear_zeros(&own.floats);
    for (int64_t number, row = -1; !tm_is_too_full(job) && (number = all->next_block++) < job->block_count;) {
        tm_block block = tm_block_at(job, number);
        if (tm_is_ruled_out(job, &block)) continue;
        if (block.row != row) {
            tm_finish_waiting(&own.candidates);
            row = block.row, own.done = 0;
            for (int pass = 0; pass < TM_PASSES; pass++) own.paces[pass] = (pace){tm_min(LEAST_CHUNK, job->scan->chunk_columns)};
            if (seeding_columns(&own)) own.paces[TM_BY_PREFIX].resume = 1, own.paces[TM_BY_BYTES].columns = seeding_columns(&own);
        }
        for (int64_t done; block.columns && !tm_is_too_full(job); block.column += done, block.line += done, block.columns -= done)
            done = scan_chunk(&own, block);
    }
    tm_finish_waiting(&own.candidates);
    for (int pass = 0; pass < TM_PASSES; pass++) __atomic_add_fetch(&job->scan->scores[pass], own.scores[pass], __ATOMIC_RELAXED);
}

int32_t tm_run_scan(tm_pool *pool, const tm_job *job) {
    shared all = {job, {.prefix_depth = job->scan->prefix_depth}};
    for (int64_t number = 0; number < job->block_count; number++) all.rows = tm_max(all.rows, tm_block_at(job, number).rows);
    int32_t threads = all.threads = tm_min(tm_pool_threads(pool), job->block_count);
    uintptr_t query_bytes = 0;
    tm_choose_outliers(job, &all.queries);
    tm_lay_out_queries(job, all.queries, &query_bytes);
    lay_out(&all, &(scanner){0}, &all.thread_bytes);
    all.scratch = tm_pool_scratch(pool, threads * all.thread_bytes + query_bytes);
    if (!all.scratch) return TM_NO_MEMORY;
    all.queries = tm_lay_out_queries(job, all.queries, &(uintptr_t){(uintptr_t)all.scratch + threads * all.thread_bytes});
    memset(job->scan->scores, 0, sizeof job->scan->scores);
    tm_pool_run(pool, tm_min(threads, tm_ceil_div(job->result_lines, TM_MAX_ROWS)), prepare, &all);
    tm_pool_run(pool, threads, work, &all);
    return TM_DONE;
}
