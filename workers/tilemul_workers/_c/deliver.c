/* Takes a block's sums through the epilogue, a row at a time, to the result or to the top-k heaps. */
#include "engine.h"

static void offer_hits(const tm_job *job, int64_t line, const char *values, int64_t first, const int32_t *hits, int64_t count) {
    for (const int32_t *hit = hits; hit < hits + count; hit++)
        tm_heap_offer(job, line, tm_candidate_at(job, values, *hit, first + *hit));
}

static void offer_line(const tm_thread *thread, int64_t line, const char *values, int64_t first, int64_t count) {
    const tm_job *job = thread->job;
    int64_t hits = tm_heap_filter(job, line, values, first, count, thread->hits);
    if (hits > 2 * job->k + 32) {
        /* Rising scores would each enter the heap in turn. The last few then set a bar that stops the rest. */
        offer_hits(job, line, values, first, thread->hits + hits - job->k, job->k);
        hits = tm_heap_filter(job, line, values, first, thread->hits[hits - job->k], thread->hits);
    }
    offer_hits(job, line, values, first, thread->hits, hits);
}

/* Unpacks the staged block, which is rows by columns, into lines that run along rows. */
static void turn(const tm_thread *thread, const tm_block *block, char *to, int64_t to_stride) {
    int64_t element_bytes = tm_type_bytes(thread->job->epilogue.out_type);
    tm_unpack(&(tm_layout){
        .matrix = to, .rows = block->columns, .columns = block->rows,
        .row_stride = to_stride, .column_stride = element_bytes,
        .tiles = thread->staged, .grid_rows = 1, .grid_columns = 1,
        .tile_rows = block->columns, .tile_columns = block->rows, .transpose_inner = 1,
        .element_bytes = element_bytes, .features = thread->job->features,
    });
}

int32_t tm_deliver(const tm_thread *thread, const tm_block *block) {
    const tm_job *job = thread->job;
    const int32_t *line_sums = job->shards[block->shard].sums;
    int64_t bytes = tm_type_bytes(job->epilogue.out_type);
    for (int64_t row = 0; row < block->rows; row++) {
        tm_span span = {block->row + row, block->column, block->columns, line_sums ? line_sums + block->line : NULL};
        char *to = job->transposed ? thread->staged + row * block->columns * bytes
                   : job->heaps    ? thread->staged
                                   : job->out + span.row * job->out_stride + span.column * bytes;
        char *sums = thread->sums + row * thread->sums_stride;
        if (job->kernel->loops->finish(&job->epilogue, job->kernel->sums_type, span, sums, thread->spare, to))
            return TM_OVERFLOW;
        if (job->heaps && !job->transposed) offer_line(thread, span.row, to, span.column, span.count);
    }
    if (job->transposed && job->heaps) {
        turn(thread, block, thread->turned, block->rows * bytes);
        for (int64_t column = 0; column < block->columns; column++)
            offer_line(thread, block->column + column, thread->turned + column * block->rows * bytes, block->row,
                       block->rows);
    } else if (job->transposed) {
        turn(thread, block, job->out + block->column * job->out_stride + block->row * bytes, job->out_stride);
    }
    return TM_DONE;
}
