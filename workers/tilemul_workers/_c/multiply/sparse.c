/* One sparse block's sums: some rows against one panel. A chain may pause in memory between runs of depth,
   which changes no bit, so that the rows share the part of the panel that is in cache. */
#include "engine.h"

void tm_sparse_sums(const tm_thread *thread, const tm_block *block) {
    const tm_job *job = thread->job;
    tm_sparse_rows rows = {
        .values = job->narrow,
        .indices = job->indices,
        .cursors = thread->cursors,
        .stops = job->indptr + block->row + 1,
        .rows = block->rows,
        .prefetch_stop = job->sparse_run_depth ? 0 : job->entries - TM_SPARSE_AHEAD,
        .panel = job->shards[block->shard].panels + block->line * job->depth * job->kernel->element_bytes,
        .first = 1,
        .sums = thread->sums,
        .sums_stride = thread->sums_stride,
    };
    if (job->panel_lines == 1) return job->kernel->sparse[0](&rows);
    /* In runs, each row's entries are a short stream of their own, which the hardware finds too late. */
    if (job->sparse_run_depth && job->sparse_run_depth < job->depth) {
        int64_t per_row = (rows.stops[block->rows - 1] - job->indptr[block->row]) / block->rows;
        rows.run_entries = tm_min(per_row * job->sparse_run_depth / job->depth + 16, 128);
    }
    memcpy(rows.cursors, job->indptr + block->row, block->rows * sizeof(int64_t));
    tm_sparse_function *add = job->kernel->sparse[__builtin_ctzll(job->panel_lines) - 2];
    do {
        rows.limit += job->sparse_run_depth ? job->sparse_run_depth : job->depth;
        add(&rows);
        rows.first = 0;
    } while (rows.limit < job->depth);
}
