/* Exact top-k and thresholds that skip most float sums. With q' and x' the int8 copies of a query and a line,

       |q.x - q'.x'|  <=  |q| |x - x'|  +  |q - q'| |x'|

   so each 8-bit sum gives a bound that the float score cannot beat. The epilogue never reorders. Only a column whose
   bound could still beat the cutoff (screen.h) is scored: the answer is the plain product's, bit for bit.

   A line's prefix, Hx, is shorter still. H holds its matrix's principal axes, and lengthens no vector. So
   I - H'H is positive semidefinite, and by Cauchy-Schwarz, whether or not the axes are orthogonal,

       |q.x - Hq.Hx|  <=  sqrt(|q|^2 - |Hq|^2) sqrt(|x|^2 - |Hx|^2)

   A low cutoff lets many candidates through. So a top-k begins with a survey: some of the columns are ranked by their
   estimates alone, which are far nearer to the scores than the bounds are, and the best of them give the first cutoff.

   Threads then go through all the columns in chunks, and take each by the cheapest pass that pays: prefixes, whole
   copies, or the float product. A pass stops as soon as its candidates cost more than it saves, and leaves the chunk to
   the next. It then rests for a while, and starts again with a small chunk. So queries that the bounds do not suit cost
   little more than the pass that serves them. */
#include <stdatomic.h>

#include "scan.h"

/* Rough costs, in float32 multiply-adds of a full register tile. */
enum {
    READING_A_BYTE = 6,
    CHECKING_AN_ELEMENT = 8,
    SCORING_AN_ELEMENT = 30,
    A_HIT = 100,      /* which the mask may still rule out */
    A_CANDIDATE = 300 /* that waits */
};

#define LEAST_CHUNK 64
#define MOST_CREDIT 16            /* times what one chunk can save */
#define LEAST_SCREENED_OUT 8      /* columns for each hit, or the row's bounds are formed */
#define CANDIDATES_A_NEIGHBOUR 25 /* that a prefix's bound leaves under an early cutoff, in real embeddings */

enum { LEAST_SURVEYED_A_NEIGHBOUR = 16, LEAST_PIECE = 256, WANTED_PIECES = 8, MOST_SURVEYED_PART = 4 };

/* Each run of rows has the same blocks. A survey takes a piece from the start of the first few. */
typedef struct {
    int64_t run_blocks, pieces, piece_columns;
} survey;

typedef struct {
    const tm_job *job;
    tm_queries queries;
    int64_t rows; /* of the tallest block */
    survey survey;
    int32_t threads;
    char *scratch;
    uintptr_t thread_bytes;
    atomic_llong next_query, next_piece, next_seeded, next_block;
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
    tm_screen screen;
    tm_candidates candidates;
    pace paces[TM_PASSES];
    int64_t done, share; /* the columns that it has done for these rows, and about how many it will */
    int64_t surveyed;    /* its share of the survey */
    int64_t scores[TM_PASSES];
} scanner;

/* Gives where the thread's scratch ends. */
static uintptr_t lay_out(const shared *all, scanner *own, int32_t index) {
    const tm_job *job = all->job;
    uintptr_t end = (uintptr_t)all->scratch + index * all->thread_bytes, *next = &end;
    int64_t columns = job->scan->chunk_columns;
    *own = (scanner){job, &all->queries, .byte_job = *job, .share = tm_ceil_div(job->scan->columns, all->threads)};
    own->surveyed = all->survey.pieces * all->survey.piece_columns / all->threads;
    own->byte_job.kernel = job->scan->kernel, own->byte_job.narrow_type = TM_UINT8;
    own->byte_job.row_major_lines *= job->scan->prefix_depth ? job->kernel->element_bytes : 0;
    own->bytes = tm_lay_out(&own->byte_job, all->rows, columns, next);
    own->outliers = tm_take(next, all->queries.outlier_count * columns * sizeof(float));
    own->outlier_sums = tm_take(next, columns * sizeof(float));
    own->screen = tm_lay_out_screen(columns, next);
    tm_lay_out_projector(job, &own->projector, next);
    own->floats = tm_lay_out(job, all->rows, columns, next);
    own->candidates = tm_lay_out_candidates(job, &all->queries, all->rows, next);
    return end;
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
static const float *sum_outliers(scanner *own, int64_t row, int64_t columns, const float *scales, float *restrict sums) {
    const tm_outliers *outliers = &own->queries->outliers[row];
    for (int64_t column = 0; column < columns; column++) sums[column] = outliers->slack;
    for (int64_t index = 0; index < own->queries->outlier_count; index++)
        own->job->kernel->loops->add_scaled(sums, own->outliers + index * own->job->scan->chunk_columns, outliers->values[index], columns);
    for (int64_t column = 0; column < columns; column++) sums[column] *= scales[column];
    return sums;
}

/* What one column costs in this pass, for so many rows. */
static double pass_cost(const tm_job *job, int pass, int64_t rows) {
    if (pass == TM_IN_FULL)
        return job->depth * tm_max(rows * tm_type_bytes(job->narrow_type) / 4, READING_A_BYTE * job->kernel->element_bytes);
    double depth = pass == TM_BY_PREFIX ? job->scan->prefix_depth : job->depth;
    return depth * fmax(rows / (job->scan->windowed ? 2.0 : 4.0), READING_A_BYTE); /* so many bytes take as long as a float */
}

static int first_pass(const tm_job *job, const tm_block *block) { return job->shards[block->shard].prefix_panels ? TM_BY_PREFIX : TM_BY_BYTES; }

/* Takes a chunk's 8-bit sums. Gives what is known of its lines. */
static tm_copies begin_chunk(scanner *own, int pass, const tm_block *chunk) {
    sum_bytes(own, pass, *chunk);
    if (pass == TM_BY_BYTES) gather_outliers(own, chunk);
    return tm_copies_of(own->job, &own->job->shards[chunk->shard], pass, chunk->line);
}

static const int32_t *sums_of(const scanner *own, const tm_block *chunk, int64_t row) {
    return (const int32_t *)(own->bytes.sums + (row - chunk->row) * own->bytes.sums_stride);
}

static int has_outliers(const scanner *own, int pass) { return pass == TM_BY_BYTES && own->queries->outlier_count; }

/* One row's bounds or estimates, after the epilogue. */
static const char *weigh(scanner *own, int pass, const tm_block *chunk, int64_t row, const tm_weights *weights, tm_copies lines) {
    const tm_job *job = own->job;
    const tm_thread *thread = &own->bytes;
    if (has_outliers(own, pass)) lines.extras = sum_outliers(own, row, chunk->columns, lines.scales, own->outlier_sums);
    job->kernel->loops->bound(job->narrow_type, weights, &lines, chunk->columns, sums_of(own, chunk, row), thread->spare);
    job->kernel->loops->finish(&job->epilogue, job->narrow_type, &(tm_span){row, chunk->column, chunk->columns}, thread->spare, NULL, thread->staged);
    return thread->staged;
}

static void score_in_full(scanner *own, tm_block chunk) { tm_row_major_sums(&own->floats, &chunk), tm_deliver(&own->floats, &chunk); }

/* Lists the positions whose bounds may reach their cutoffs, in some rows from this one on. Gives how many rows. */
static int screen_rows(scanner *own, int pass, const tm_block *chunk, int64_t row) {
    tm_screen *screen = &own->screen;
    int rows = has_outliers(own, pass) || row + TM_SCREENED_ROWS > chunk->row + chunk->rows ? 1 : TM_SCREENED_ROWS;
    if (has_outliers(own, pass)) sum_outliers(own, row, chunk->columns, screen->scales, screen->extras), screen->has_extras = 1;
    const tm_screen_row *weights[TM_SCREENED_ROWS];
    float least[TM_SCREENED_ROWS];
    for (int index = 0; index < rows; index++)
        weights[index] = &own->queries->for_pass[pass][row + index].screen, least[index] = tm_least_of(&own->candidates, pass, row + index);
    own->job->kernel->loops->screen(screen, weights, least, rows, (const char *)sums_of(own, chunk, row), own->bytes.sums_stride, chunk->columns);
    return rows;
}

/* Passes the chunk's candidates on, a row at a time. Gives how many rows it did before they cost too much. */
static int64_t sift(scanner *own, int pass, const tm_block *chunk) {
    const tm_job *job = own->job;
    tm_copies lines = begin_chunk(own, pass, chunk);
    job->kernel->loops->prepare_screen(job, &lines, chunk->column, chunk->columns, &own->screen);
    double saved = chunk->columns * (pass_cost(job, pass + 1, chunk->rows) - pass_cost(job, pass, chunk->rows));
    double alone = chunk->columns * pass_cost(job, TM_IN_FULL, 1), spent = -own->paces[pass].credit;
    own->paces[pass].credit = 0;
    double reading = job->depth * (pass == TM_BY_PREFIX ? CHECKING_AN_ELEMENT : SCORING_AN_ELEMENT);
    /* The earlier a candidate comes, the likelier it is to lose to the final cutoff unread. */
    double least_read = job->found ? 1 : pow(fmin(1, (double)tm_max(own->done + chunk->columns, own->surveyed) / own->share), 0.75);
    for (int64_t index = 0, row = chunk->row, screened = 0, next = 0; index < chunk->rows; index++, row++) {
        if (next == screened) screened = screen_rows(own, pass, chunk, row), next = 0;
        int32_t *positions = own->screen.hits[next];
        int64_t hits = own->screen.hit_counts[next++];
        if (hits * LEAST_SCREENED_OUT > chunk->columns) { /* the bounds themselves also rule out ties, as at a clamp */
            const char *bounds = weigh(own, pass, chunk, row, &own->queries->for_pass[pass][row].bound, lines);
            hits = tm_reaching_cutoff(job, row, bounds, chunk->column, chunk->columns, positions);
        }
        if (!hits) continue;
        int64_t count = tm_keep_allowed(&job->mask, row, chunk->column, positions, hits);
        double read_share = fmax(least_read, (double)count / chunk->columns); /* but not if nearly all are candidates */
        double cost = hits * A_HIT + count * (A_CANDIDATE + reading * read_share);
        int is_hopeless = cost > alone;
        spent += is_hopeless ? alone : cost;
        if (spent > saved * fmin(1, 0.5 + (index + 1.0) / chunk->rows)) return index;
        if (is_hopeless) { /* such as a query of zeros, which should not slow the others */
            score_in_full(own, (tm_block){row, 1, chunk->column, chunk->columns, chunk->shard, chunk->line});
            continue;
        }
        tm_row found = {{0, row, chunk->column, chunk->shard, chunk->line}, &own->screen, sums_of(own, chunk, row)};
        spent += tm_consider(&own->candidates, pass, &found, positions, count) * reading * (1 - read_share);
    }
    own->paces[pass].credit = fmin(saved - spent, MOST_CREDIT * saved);
    return chunk->rows;
}

static int is_ready(const scanner *own, int pass, const tm_block *block) {
    return own->done >= own->paces[pass].resume && (pass != TM_BY_PREFIX || own->job->shards[block->shard].prefix_panels);
}

/* Does the first columns of a block, and gives their number. */
static int64_t scan_chunk(scanner *own, tm_block chunk) {
    int pass = first_pass(own->job, &chunk);
    int64_t listed = tm_take_allowed(&own->candidates, pass, chunk, pass_cost(own->job, pass, chunk.rows));
    if (listed) return listed;
    while (!is_ready(own, pass, &chunk)) pass++;
    chunk.columns = tm_min(chunk.columns, own->paces[pass].columns);
    for (; chunk.rows; pass++) {
        if (!is_ready(own, pass, &chunk)) continue;
        int64_t rows = chunk.rows;
        if (pass == TM_IN_FULL) score_in_full(own, chunk);
        else rows = sift(own, pass, &chunk), tm_finish_batches(&own->candidates);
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
    scanner own;
    lay_out(all, &own, index);
    for (int64_t row, rows = all->job->result_lines; (row = atomic_fetch_add(&all->next_query, TM_MAX_ROWS)) < rows;)
        tm_prepare_queries(all->job, &all->queries, &own.projector, row, tm_min(TM_MAX_ROWS, rows - row));
}

/* Each time that the columns seen grow by a factor of e, k more of them enter the best, and bring their candidates.
   A survey spares those that come before its end, so it pays until its columns cost as much as one such round. */
static survey plan_survey(const tm_job *job, int64_t rows) {
    int pass = first_pass(job, job->blocks);
    double neighbour = job->depth * SCORING_AN_ELEMENT;
    if (pass == TM_BY_PREFIX) neighbour += job->depth * CHECKING_AN_ELEMENT + CANDIDATES_A_NEIGHBOUR * (A_HIT + A_CANDIDATE);
    int64_t wanted = job->k * fmax(LEAST_SURVEYED_A_NEIGHBOUR, neighbour * rows / pass_cost(job, pass, rows));
    int64_t columns = tm_min(wanted, job->scan->columns / MOST_SURVEYED_PART);
    survey plan = {0};
    if (job->found || columns < 2 * job->k) return plan;
    while (plan.run_blocks < job->block_count && job->blocks[plan.run_blocks].row == job->blocks->row) plan.run_blocks++;
    int64_t widest = tm_min(job->scan->chunk_columns, tm_max(LEAST_PIECE, columns / WANTED_PIECES));
    plan.pieces = tm_min(plan.run_blocks, tm_ceil_div(columns, widest));
    plan.piece_columns = tm_round_up(tm_ceil_div(columns, plan.pieces), LEAST_CHUNK);
    return plan;
}

static int64_t survey_pieces(const shared *all) {
    return all->survey.pieces ? all->job->block_count / all->survey.run_blocks * all->survey.pieces : 0;
}

/* Offers estimates as if they were scores. */
static void take_survey(void *context, int32_t index) {
    shared *all = context;
    const tm_job *job = all->job;
    scanner own;
    lay_out(all, &own, index);
    tm_clear_zeros(&own.bytes);
    for (int64_t number, pieces = all->survey.pieces; (number = all->next_piece++) < survey_pieces(all);) {
        tm_block piece = tm_block_at(job, number / pieces * all->survey.run_blocks + number % pieces);
        piece.columns = tm_min(piece.columns, all->survey.piece_columns);
        int pass = first_pass(job, &piece);
        if (tm_is_ruled_out(job, &piece) || tm_is_listed(job, pass, piece, pass_cost(job, pass, piece.rows))) continue;
        tm_copies lines = begin_chunk(&own, pass, &piece);
        for (int64_t row = piece.row; row < piece.row + piece.rows; row++) {
            const char *estimates = weigh(&own, pass, &piece, row, &all->queries.for_pass[pass][row].estimate, lines);
            tm_offer_line(job, row, estimates, piece.column, piece.columns, own.bytes.hits);
        }
    }
}

static void seed(void *context, int32_t index) {
    shared *all = context;
    scanner own;
    lay_out(all, &own, index);
    for (int64_t row, rows = all->job->result_lines; (row = atomic_fetch_add(&all->next_seeded, TM_MAX_ROWS)) < rows;)
        tm_seed_cutoffs(&own.candidates, row, tm_min(TM_MAX_ROWS, rows - row));
}

static void begin_rows(scanner *own, const tm_block *block) {
    tm_begin_rows(&own->candidates, block->row, block->rows);
    own->done = 0;
    for (int pass = 0; pass < TM_PASSES; pass++) own->paces[pass] = (pace){tm_min(LEAST_CHUNK, own->job->scan->chunk_columns)};
}

/* Blocks come a run of rows at a time. */
static void work(void *context, int32_t index) {
    shared *all = context;
    const tm_job *job = all->job;
    scanner own;
    lay_out(all, &own, index);
    tm_clear_zeros(&own.bytes), tm_clear_zeros(&own.floats);
    for (int64_t number; !tm_is_too_full(job) && (number = all->next_block++) < job->block_count;) {
        tm_block block = tm_block_at(job, number);
        if (tm_is_ruled_out(job, &block)) continue;
        if (block.row != own.candidates.first_row) begin_rows(&own, &block);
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
    all.survey = plan_survey(job, all.rows), all.thread_bytes = lay_out(&all, &(scanner){0}, 0);
    all.scratch = tm_pool_scratch(pool, threads * all.thread_bytes + query_bytes);
    if (!all.scratch) return TM_NO_MEMORY;
    all.queries = tm_lay_out_queries(job, all.queries, &(uintptr_t){(uintptr_t)all.scratch + threads * all.thread_bytes});
    memset(job->scan->scores, 0, sizeof job->scan->scores);
    int32_t by_rows = tm_min(threads, tm_ceil_div(job->result_lines, TM_MAX_ROWS));
    tm_pool_run(pool, by_rows, prepare, &all);
    if (all.survey.pieces) tm_pool_run(pool, tm_min(threads, survey_pieces(&all)), take_survey, &all), tm_pool_run(pool, by_rows, seed, &all);
    tm_pool_run(pool, threads, work, &all);
    return TM_DONE;
}
