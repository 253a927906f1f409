/* Takes a block's sums through the epilogue, a row at a time, to the result or to each line's best. */
#include "engine.h"

/* Copies a block that is rows by columns into lines that run along rows. */
static void transpose(const tm_job *job, const tm_block *block, char *from, int64_t from_stride, char *to, int64_t to_stride) {
    int64_t element_bytes = tm_type_bytes(job->epilogue.out_type);
    tm_copy_rows(job, to, to_stride, from, block->columns, element_bytes, block->rows, from_stride, element_bytes);
}

/* A block may be as thin as one column. A call to the epilogue for each row would then cost more than its sum. */
static void copy_sums(const tm_thread *thread, const tm_block *block, int64_t bytes) {
    const tm_job *job = thread->job;
    char *to = job->out + block->row * job->out_stride + block->column * bytes;
    int64_t row_bytes = block->columns * bytes, is_one_run = row_bytes == job->out_stride && row_bytes == thread->sums_stride;
    if (is_one_run) memcpy(to, thread->sums, block->rows * row_bytes);
    for (int64_t row = 0; row < block->rows && !is_one_run; row++)
        memcpy(to + row * job->out_stride, thread->sums + row * thread->sums_stride, row_bytes);
}

int32_t tm_deliver(const tm_thread *thread, const tm_block *block) {
    const tm_job *job = thread->job;
    const int32_t *line_sums = thread->line_sums;
    if (!job->unpacked.values && job->epilogue.row_zero) line_sums = job->shards[block->shard].sums + block->line;
    int64_t bytes = tm_type_bytes(job->epilogue.out_type);
    int is_plain = tm_changes_nothing(&job->epilogue, job->kernel->sums_type) && !job->epilogue.takes_root;
    int transposes_sums = job->transposed && is_plain;
    if (is_plain && !job->transposed && !job->best) return copy_sums(thread, block, bytes), TM_DONE;
    char *staged = transposes_sums ? thread->sums : thread->staged;
    int64_t staged_stride = transposes_sums ? thread->sums_stride : tm_round_up(block->columns * bytes, TM_LINE) | TM_LINE;
    for (int64_t row = 0; row < block->rows && !transposes_sums; row++) {
        tm_span span = {block->row + row, block->column, block->columns, line_sums};
        char *to = job->transposed ? staged + row * staged_stride
                   : job->best    ? staged
                                   : job->out + span.row * job->out_stride + span.column * bytes;
        char *sums = thread->sums + row * thread->sums_stride;
        int32_t doubts = job->epilogue.takes_root ? job->kernel->loops->take_roots(job->kernel->sums_type, sums, span.count) : 0;
        if (doubts) tm_mend_distances(job, &(tm_block){span.row, 1, span.column, span.count, block->shard, block->line}, sums, doubts);
        if (job->kernel->loops->finish(&job->epilogue, job->kernel->sums_type, &span, sums, thread->spare, to))
            return TM_OVERFLOW;
        if (job->best && !job->transposed) tm_offer_line(job, span.row, to, span.column, span.count, thread->hits);
    }
    if (job->transposed && job->best) {
        transpose(job, block, staged, staged_stride, thread->transposed, block->rows * bytes);
        for (int64_t column = 0; column < block->columns; column++)
            tm_offer_line(job, block->column + column, thread->transposed + column * block->rows * bytes, block->row,
                          block->rows, thread->hits);
    } else if (job->transposed) {
        char *corner = job->out + block->column * job->out_stride + block->row * bytes;
        transpose(job, block, staged, staged_stride, corner, job->out_stride);
    }
    return TM_DONE;
}
