/* The entry point: threads take a job's blocks in order, sum each into their own scratch, and deliver it. */
#include <stdatomic.h>

#include "engine.h"

#define COLUMN_UNIT 64 /* whole panels of any type */
#define STEPS_PER_THREAD 8

typedef struct {
    const tm_job *job;
    int64_t rows, columns; /* of the largest block, padded */
    int64_t count, step;   /* the blocks of all items, and how many a thread takes at a time */
    char *scratch;
    uintptr_t thread_bytes;
    atomic_llong next_block;
    atomic_int status;
} shared;

const tm_kernel *tm_find_kernel(const char *name) {
    const tm_kernel *const *kernel = tm_kernels;
    while (*kernel && strcmp((*kernel)->name, name)) kernel++;
    return *kernel;
}

tm_thread tm_lay_out(const tm_job *job, int64_t rows, int64_t columns, uintptr_t *next) {
    const tm_kernel *kernel = job->kernel;
    if (kernel->matrix) rows = tm_round_up(rows, TM_MATRIX_ROWS);
    int64_t out_bytes = rows * (columns * tm_type_bytes(job->epilogue.out_type) + 2 * TM_LINE);
    int64_t row_bytes = columns * tm_type_bytes(kernel->sums_type);
    /* An odd number of cache lines keeps neighbouring rows in different sets. */
    tm_thread thread = {job, .sums_stride = job->indptr ? row_bytes : row_bytes | TM_LINE};
    if (job->indptr) {
        thread.cursors = tm_take(next, rows * sizeof(int64_t));
    } else if (job->kernel->band) {
        thread.widened = tm_take(next, columns * job->depth_stride);
    } else {
        thread.narrow = tm_take(next, rows * TM_NARROW_STRIDE(kernel->unit_bytes));
        thread.widened = tm_take(next, TM_MAX_STRIP_PANELS * TM_RUN * TM_LINE);
        thread.zeros = tm_take(next, thread.sums_stride);
        thread.excess = tm_take(next, kernel->unwidened ? rows * TM_EXCESS_PER_ROW * sizeof(tm_excess) : 0);
        int64_t depth = tm_round_up(job->depth, kernel->step_depth);
        int64_t packed = job->unpacked.values && !job->row_major_lines ? columns * tm_min(depth, kernel->slab_depth) : job->row_major_lines * depth;
        thread.panels = tm_take(next, packed * kernel->element_bytes);
        thread.line_sums = tm_take(next, job->unpacked.values ? columns * sizeof(int32_t) : 0);
        if (job->grouping.bits) tm_lay_out_groups(&thread, rows, next);
    }
    thread.sums = tm_take(next, rows * thread.sums_stride);
    thread.spare = tm_take(next, 2 * columns * sizeof(int64_t));
    thread.staged = tm_take(next, job->transposed ? out_bytes : columns * (int64_t)sizeof(int64_t));
    thread.transposed = tm_take(next, job->transposed && job->best ? out_bytes : 0);
    thread.hits = tm_take(next, tm_max(rows, columns) * sizeof(int32_t));
    return thread;
}

/* Where an edge of a cut of `cut` lines falls among `lines`. */
static int64_t stretched(int64_t edge, int64_t cut, int64_t lines, int64_t unit) {
    return edge == cut ? lines : tm_min(lines, (edge * lines / cut + unit / 2) / unit * unit);
}

/* A block of the job's table, stretched to the job's size. It may have become empty. */
tm_block tm_block_at(const tm_job *job, int64_t number) {
    tm_block block = job->blocks[number];
    if (job->rows != job->cut_rows) {
        int64_t unit = job->kernel->tiles ? job->kernel->tiles->rows : 1;
        int64_t stop = stretched(block.row + block.rows, job->cut_rows, job->rows, unit);
        block.row = stretched(block.row, job->cut_rows, job->rows, unit), block.rows = stop - block.row;
    }
    if (job->columns != job->cut_columns) { /* only an unpacked side can differ */
        int64_t stop = stretched(block.column + block.columns, job->cut_columns, job->columns, COLUMN_UNIT);
        block.line = block.column = stretched(block.column, job->cut_columns, job->columns, COLUMN_UNIT);
        block.columns = stop - block.column;
    }
    return block;
}

void tm_clear_zeros(const tm_thread *thread) {
    if (thread->zeros) memset(thread->zeros, 0, thread->sums_stride);
}

/* Whether the block is empty, or every line of the result begins after it, as below the diagonal. */
int tm_is_ruled_out(const tm_job *job, const tm_block *block) {
    if (!block->rows || !block->columns) return 1;
    if (job->is_triangular) return block->column + block->columns + job->diagonal <= block->row;
    if (!job->mask.start || !job->best) return 0;
    int64_t first = job->transposed ? block->column : block->row, lines = job->transposed ? block->columns : block->rows;
    int64_t stop = job->transposed ? block->row + block->rows : block->column + block->columns;
    for (int64_t line = first; line < first + lines; line++)
        if (job->mask.start[line] < stop) return 0;
    return 1;
}

static int32_t multiply_block(tm_thread *thread, const tm_block *block) {
    const tm_job *job = thread->job;
    const tm_unpacked *wide = &job->unpacked;
    int32_t type = job->kernel->sums_type;
    if (block->rows == 1 && wide->line_stride == tm_type_bytes(type) && tm_is_float(type) && job->narrow_type == type &&
        job->kernel->wide_type == type && !job->differences && !job->epilogue.prior)
        job->kernel->loops->sum_across(job, job->narrow + block->row * job->narrow_stride, wide->values + block->line * wide->line_stride,
                                       block->columns, thread->sums, thread->spare);
    else if (job->grouping.bits) tm_group_sums(thread, block);
    else (job->indptr ? tm_sparse_sums : job->row_major_lines ? tm_row_major_sums : tm_dense_sums)(thread, block);
    return tm_deliver(thread, block);
}

static void move_channel(tm_channel *channel, tm_channel first, int64_t item) {
    if (first.values) channel->values = (const char *)first.values + item * first.item_stride;
}

/* Makes a copy of a stack's job into the job of one of its items. */
static void move_to_item(tm_job *own, const tm_job *stack, int64_t item) {
    int64_t row = item * stack->rows;
    own->narrow = stack->narrow + item * stack->narrow_item_stride;
    own->unpacked.values = stack->unpacked.values + item * stack->unpacked.item_stride;
    if (stack->best) own->best = stack->best + row;
    else own->out = stack->out + row * stack->out_stride;
    if (stack->epilogue.row_rest) own->epilogue.row_rest = stack->epilogue.row_rest + row;
    move_channel(&own->epilogue.row_norm, stack->epilogue.row_norm, item);
    move_channel(&own->epilogue.column_norm, stack->epilogue.column_norm, item);
    move_channel(&own->epilogue.row_self, stack->epilogue.row_self, item);
    move_channel(&own->epilogue.column_self, stack->epilogue.column_self, item);
}

static void work(void *context, int32_t index) {
    shared *all = context;
    tm_job job = *all->job;
    uintptr_t scratch = (uintptr_t)(all->scratch + index * all->thread_bytes);
    tm_thread thread = tm_lay_out(&job, all->rows, all->columns, &scratch);
    tm_clear_zeros(&thread);
    for (int64_t first; (first = atomic_fetch_add(&all->next_block, all->step)) < all->count;)
        for (int64_t next = first; next < tm_min(first + all->step, all->count); next++) {
            if (all->status != TM_DONE || tm_is_too_full(&job)) return;
            if (job.items > 1) move_to_item(&job, all->job, next / job.block_count);
            tm_block block = tm_block_at(&job, next % job.block_count);
            if (tm_is_ruled_out(&job, &block)) continue;
            int32_t status = (job.kernel->band ? tm_multiply_band : multiply_block)(&thread, &block);
            if (status != TM_DONE) all->status = status;
        }
}

static int32_t score(tm_pool *pool, const tm_job *job) {
    if (job->lists) return tm_match_rows(pool, job);
    if (!job->block_count) return TM_DONE;
    if (job->scan) return tm_run_scan(pool, job);
    if (job->shares_depth) return tm_share_depth(pool, job);
    shared all = {.job = job, .count = job->items * job->block_count};
    for (int64_t number = 0; number < job->block_count; number++) {
        tm_block block = tm_block_at(job, number);
        all.rows = tm_max(all.rows, block.rows), all.columns = tm_max(all.columns, block.columns);
    }
    all.columns = tm_round_up(all.columns, job->panel_lines);
    int32_t threads = tm_min(tm_min(tm_pool_threads(pool), job->most_threads), all.count);
    all.step = tm_max(1, job->items / (STEPS_PER_THREAD * threads));
    tm_lay_out(job, all.rows, all.columns, &all.thread_bytes);
    all.scratch = tm_pool_scratch(pool, threads * all.thread_bytes);
    if (!all.scratch) return TM_NO_MEMORY;
    tm_pool_run(pool, threads, work, &all);
    return all.status;
}

static int32_t run_job(tm_pool *pool, const tm_job *job) {
    if (job->best) tm_start_best(job);
    int32_t status = score(pool, job);
    return status == TM_DONE && job->best_indices ? tm_write_best(pool, job) : status;
}

int32_t tm_multiply(tm_pool *pool, const tm_job *job) {
    if (tm_pool_enter(pool, !job->may_run_alone)) {
        int32_t status = run_job(pool, job);
        return tm_pool_leave(pool), status;
    }
    tm_pool *alone = tm_pool_new(1);
    if (!alone) return TM_NO_MEMORY;
    int32_t status = run_job(alone, job);
    return tm_pool_free(alone), status;
}
