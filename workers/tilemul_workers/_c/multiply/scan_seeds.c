/* Without a cutoff, every column is a candidate. So the first chunk is cut into k parts, and the likeliest column of
   each is scored exactly. The worst of those k scores is a cutoff. They are not kept: the scan finds them again. */
#include "ranking.h"
#include "scan.h"

typedef struct {
    tm_pending batch[TM_RESCORE_BATCH];
    int count;
    int64_t scored, worst_key; /* of the row that the batch begins with */
} seeds;

static void score_seeds(const tm_job *job, seeds *own) {
    tm_candidate scored[TM_RESCORE_BATCH];
    if (own->count) tm_score_batch(job, own->batch, own->count, scored);
    for (int index = 0; index < own->count; index++) {
        own->worst_key = own->scored++ ? tm_min(own->worst_key, scored[index].key) : scored[index].key;
        if (own->scored == job->k) tm_assure_cutoff(job, own->batch[index].row, own->worst_key), own->scored = 0;
    }
    own->count = 0;
}

/* Any allowed position would be right, so NaN needs no care. It gives -1 if there is none. */
static int64_t likeliest(const tm_job *job, const tm_block *chunk, int64_t row, const char *estimates, int64_t start, int64_t stop) {
    double best = -INFINITY, sign = job->largest ? 1 : -1;
    int64_t found = -1;
    for (int64_t at = start; at < stop; at++) {
        double estimate = sign * (job->epilogue.out_type == TM_FLOAT32 ? ((const float *)estimates)[at] : ((const double *)estimates)[at]);
        if (estimate > best && tm_is_allowed(&job->mask, row, chunk->column + at)) best = estimate, found = at;
    }
    return found;
}

void tm_seed_cutoffs(const tm_job *job, const tm_queries *queries, const tm_thread *thread, const tm_block *chunk) {
    tm_copies lines = tm_copies_of(job, &job->shards[chunk->shard], TM_BY_BYTES, chunk->line);
    int64_t each = chunk->columns / job->k;
    seeds own = {0};
    for (int64_t row = chunk->row; row < chunk->row + chunk->rows && each >= TM_COLUMNS_A_SEED; row++) {
        const int32_t *sums = (const int32_t *)(thread->sums + (row - chunk->row) * thread->sums_stride);
        job->kernel->loops->bound(job->narrow_type, &queries->for_pass[TM_BY_BYTES][row].estimate, &lines, chunk->columns, sums, thread->spare);
        job->kernel->loops->finish(&job->epilogue, job->narrow_type, &(tm_span){row, chunk->column, chunk->columns}, thread->spare, NULL, thread->staged);
        int64_t parts = 0;
        while (parts < job->k && (thread->hits[parts] = likeliest(job, chunk, row, thread->staged, parts * each, (parts + 1) * each)) >= 0) parts++;
        for (const int32_t *at = thread->hits; parts == job->k && at < thread->hits + parts; at++) {
            own.batch[own.count++] = (tm_pending){0, row, chunk->column + *at, chunk->shard, chunk->line + *at};
            if (own.count == TM_RESCORE_BATCH) score_seeds(job, &own);
        }
    }
    score_seeds(job, &own);
}
