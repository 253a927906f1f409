/* Exact top-k and thresholds from 8-bit sums. With q' and x' the quantized copies of a query and a line,

       |q.x - q'.x'|  <=  |q| |x - x'|  +  |q - q'| |x'|

   so each sum gives a bound that the float score cannot beat. The bound goes through the epilogue, which
   never reorders. Only a column whose bound could still enter the heap is scored again, in the fixed float
   order, and only those exact scores enter it: the answer is the plain scan's, bit for bit.

   Most such columns only look good against the low bar of an early heap. So one is scored at once only if its
   8-bit estimate would enter too. The others wait, and most lose to the final bar without being read. */
#include "engine.h"

static int64_t line_bytes(const tm_job *job) { return job->depth * tm_type_bytes(job->corpus_type); }

/* Takes one float sum through the epilogue. */
static tm_candidate finished(const tm_job *job, const tm_pair *pair, void *sum) {
    double value;
    job->kernel->loops->finish(&job->epilogue, job->query_type, (tm_span){pair->row, pair->column, 1}, sum, NULL, &value);
    return tm_candidate_at(job, (char *)&value, 0, pair->column);
}

/* Pairs are scored several at a time, which hides the latency of memory and of a multiply-add. */
typedef struct {
    tm_pair pairs[TM_RESCORE_BATCH];
    int count;
} batch;

static void score(const tm_thread *thread, batch *batch) {
    const tm_job *job = thread->job;
    double sums[TM_RESCORE_BATCH];
    if (!batch->count) return;
    for (int index = batch->count; index < TM_RESCORE_BATCH; index++) batch->pairs[index] = batch->pairs[0];
    job->kernel->loops->rescore(job, batch->pairs, sums);
    for (int index = 0; index < batch->count; index++) {
        const tm_pair *pair = &batch->pairs[index];
        tm_heap_offer(job, pair->row, finished(job, pair, (char *)sums + index * tm_type_bytes(job->query_type)));
    }
    __atomic_add_fetch(thread->rescored, batch->count, __ATOMIC_RELAXED);
    batch->count = 0;
}

static void add(const tm_thread *thread, batch *batch, tm_pair pair) {
    for (int64_t byte = 0; byte < tm_min(line_bytes(thread->job), 2048); byte += TM_LINE) __builtin_prefetch(pair.line + byte);
    batch->pairs[batch->count++] = pair;
    if (batch->count == TM_RESCORE_BATCH) score(thread, batch);
}

static int may_enter(const tm_job *job, const tm_pair *pair) {
    return tm_heap_may_take(job, pair->row, (tm_candidate){pair->best_key, pair->column});
}

static int32_t verdict(const tm_thread *thread) {
    return __atomic_load_n(thread->rescored, __ATOMIC_RELAXED) > thread->job->rescore_limit ? TM_SCAN_GAVE_UP : TM_DONE;
}

int32_t tm_scan_finish(tm_thread *thread) {
    batch batch = {.count = 0};
    for (int64_t index = 0; index < thread->waiting_count && verdict(thread) == TM_DONE; index++)
        if (may_enter(thread->job, &thread->waiting[index])) add(thread, &batch, thread->waiting[index]);
    score(thread, &batch);
    thread->waiting_count = 0;
    return verdict(thread);
}

static int32_t put_off(tm_thread *thread, tm_pair pair) {
    thread->waiting[thread->waiting_count++] = pair;
    if (thread->waiting_count < TM_SCAN_WAITING) return TM_DONE;
    thread->waiting_count = 0;
    for (int64_t index = 0; index < TM_SCAN_WAITING; index++)
        if (may_enter(thread->job, &thread->waiting[index])) thread->waiting[thread->waiting_count++] = thread->waiting[index];
    return thread->waiting_count > TM_SCAN_WAITING * 3 / 4 ? tm_scan_finish(thread) : TM_DONE;
}

int32_t tm_scan(tm_thread *thread, const tm_block *block) {
    const tm_job *job = thread->job;
    const tm_loops *loops = job->kernel->loops;
    const tm_shard *shard = &job->shards[block->shard];
    char *bounds = tm_changes_nothing(&job->epilogue, job->query_type) ? thread->spare : thread->staged;
    batch batch = {.count = 0};
    for (int64_t row = block->row; row < block->row + block->rows; row++) {
        const int32_t *sums = (const int32_t *)(thread->sums + (row - block->row) * thread->sums_stride);
        loops->bound(job, shard, block->line, block->columns, row, job->largest ? 1 : -1, sums, thread->spare);
        tm_span span = {row, block->column, block->columns, NULL};
        if (bounds != thread->spare) loops->finish(&job->epilogue, job->query_type, span, thread->spare, NULL, bounds);
        int64_t hits = tm_heap_filter(job, row, bounds, block->column, block->columns, thread->hits);
        for (const int32_t *hit = thread->hits; hit < thread->hits + hits; hit++) {
            int64_t line = block->line + *hit, key = tm_candidate_at(job, bounds, *hit, 0).key;
            tm_pair pair = {row, block->column + *hit, shard->rows + line * line_bytes(job), key};
            if (!may_enter(job, &pair)) continue;
            double estimate;
            loops->bound(job, shard, line, 1, row, 0, sums + *hit, &estimate);
            if (tm_heap_may_take(job, row, finished(job, &pair, &estimate))) add(thread, &batch, pair);
            else if (put_off(thread, pair)) return TM_SCAN_GAVE_UP;
        }
    }
    score(thread, &batch);
    return verdict(thread);
}
