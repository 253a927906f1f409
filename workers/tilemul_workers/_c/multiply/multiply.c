/* The entry point: threads take a job's blocks in order, sum each into their own scratch, and deliver it. */
#include <stdatomic.h>

#include "engine.h"

typedef struct {
    const tm_job *job;
    int64_t rows, columns; /* of the largest block, padded */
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
        thread.panels = tm_take(next, job->turned_lines * tm_round_up(job->depth, kernel->step_depth) * kernel->element_bytes);
    }
    thread.sums = tm_take(next, rows * thread.sums_stride);
    thread.spare = tm_take(next, 2 * columns * sizeof(int64_t));
    thread.staged = tm_take(next, job->transposed ? out_bytes : columns * (int64_t)sizeof(int64_t));
    thread.turned = tm_take(next, job->transposed && job->heaps ? out_bytes : 0);
    thread.hits = tm_take(next, tm_max(rows, columns) * sizeof(int32_t));
    return thread;
}

void tm_clear_zeros(const tm_thread *thread) {
    if (thread->zeros) memset(thread->zeros, 0, thread->sums_stride);
}

/* Whether every line of the result begins after this block, as below the diagonal. */
int tm_is_ruled_out(const tm_job *job, const tm_block *block) {
    if (!job->mask.start || !job->heaps) return 0;
    int64_t first = job->transposed ? block->column : block->row, lines = job->transposed ? block->columns : block->rows;
    int64_t stop = job->transposed ? block->row + block->rows : block->column + block->columns;
    for (int64_t line = first; line < first + lines; line++)
        if (job->mask.start[line] < stop) return 0;
    return 1;
}

static int32_t multiply_block(tm_thread *thread, const tm_block *block) {
    const tm_job *job = thread->job;
    (job->indptr ? tm_sparse_sums : job->turned_lines ? tm_turned_sums : tm_dense_sums)(thread, block);
    return tm_deliver(thread, block);
}

static void work(void *context, int32_t index) {
    shared *all = context;
    const tm_job *job = all->job;
    uintptr_t scratch = (uintptr_t)(all->scratch + index * all->thread_bytes);
    tm_thread thread = tm_lay_out(job, all->rows, all->columns, &scratch);
    tm_clear_zeros(&thread);
    for (int64_t next; all->status == TM_DONE && !tm_is_too_full(job) && (next = all->next_block++) < job->block_count;) {
        const tm_block *block = &job->blocks[next];
        if (tm_is_ruled_out(job, block)) continue;
        int32_t status = (job->kernel->band ? tm_multiply_band : multiply_block)(&thread, block);
        if (status != TM_DONE) all->status = status;
    }
}

int32_t tm_multiply(tm_pool *pool, const tm_job *job) {
    if (job->heaps) tm_start_heaps(job);
    if (job->lists) return tm_match_rows(pool, job);
    if (!job->block_count) return TM_DONE;
    if (job->scan) return tm_run_scan(pool, job);
    shared all = {.job = job};
    for (const tm_block *block = job->blocks; block < job->blocks + job->block_count; block++) {
        if (block->rows > all.rows) all.rows = block->rows;
        if (block->columns > all.columns) all.columns = block->columns;
    }
    all.columns = tm_round_up(all.columns, job->panel_lines);
    int32_t threads = tm_min(tm_pool_threads(pool), job->block_count);
    tm_lay_out(job, all.rows, all.columns, &all.thread_bytes);
    all.scratch = tm_pool_scratch(pool, threads * all.thread_bytes);
    if (!all.scratch) return TM_NO_MEMORY;
    tm_pool_run(pool, threads, work, &all);
    return all.status;
}
