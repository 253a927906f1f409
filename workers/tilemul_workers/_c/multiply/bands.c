/* One block of a sparse wide side: a band, against all the narrow rows. Those lie interleaved, `depth_stride` to a step. */
#include "engine.h"

int32_t tm_multiply_band(tm_thread *thread, const tm_block *block) {
    const tm_job *job = thread->job;
    const char *shard = job->shards[block->shard].panels;
    const char *band = shard + ((const int64_t *)shard)[block->line / job->panel_lines];
    int64_t bytes = job->kernel->element_bytes, step = job->depth_stride, lanes = step / bytes;
    int is_plain = !job->best && tm_changes_nothing(&job->epilogue, job->kernel->sums_type);
    if (is_plain && block->rows == lanes && (job->transposed ? job->out_stride == step : lanes == 1))
        return job->kernel->band(lanes, band, job->narrow, job->out + block->column * step), TM_DONE;
    char *sums = lanes == 1 ? thread->sums : thread->widened;
    job->kernel->band(lanes, band, job->narrow, sums);
    if (is_plain && job->transposed) {
        char *to = job->out + block->column * job->out_stride;
        return tm_copy_rows(job, to, job->out_stride, sums, block->columns, step, block->rows, bytes, bytes), TM_DONE;
    }
    if (lanes > 1) tm_copy_rows(job, thread->sums, thread->sums_stride, sums, block->rows, bytes, block->columns, step, bytes);
    return tm_deliver(thread, block);
}
