/* Follows up the scores that a pass could not rule out. What passed by its prefix is checked against the line's whole
   int8 copy. What passes that is scored in the fixed float order, and only those exact scores are kept.

   Most candidates only look good against a low, early cutoff. So one is followed up at once only if its
   estimate would beat it too. The others wait, and most lose to the final cutoff without being read. Those that are
   read go in batches, which hides the latency of memory and of a multiply-add. */
#include "scan.h"

static const int64_t most_waiting[] = {[TM_BY_PREFIX] = 1 << 16, [TM_BY_BYTES] = 1 << 15};
static const int batch_sizes[] = {[TM_BY_PREFIX] = TM_CHECK_BATCH, [TM_BY_BYTES] = TM_RESCORE_BATCH};

tm_candidates tm_lay_out_candidates(const tm_job *job, const tm_queries *queries, int64_t rows, uintptr_t *next) {
    tm_candidates own = {job, queries, .first_row = -1};
    for (int pass = queries->prefix_depth ? TM_BY_PREFIX : TM_BY_BYTES; pass < TM_IN_FULL; pass++) {
        own.waiting[pass].pending = tm_take(next, most_waiting[pass] * sizeof(tm_pending));
        own.limits[pass] = tm_take(next, rows * sizeof(tm_limit));
    }
    return own;
}

void tm_begin_rows(tm_candidates *own, int64_t first, int64_t rows) {
    tm_finish_waiting(own);
    own->first_row = first, own->rows = rows;
    for (int pass = 0; pass < TM_IN_FULL; pass++)
        for (int64_t index = 0; index < rows && own->limits[pass]; index++) own->limits[pass][index] = (tm_limit){INT64_MIN, -INFINITY};
}

/* Takes one float sum through the epilogue. */
static inline tm_candidate finished(const tm_job *job, const tm_pending *candidate, void *sum) {
    double spare;
    if (tm_changes_nothing(&job->epilogue, job->narrow_type)) return tm_candidate_at(job, sum, 0, candidate->column);
    job->kernel->loops->finish(&job->epilogue, job->narrow_type, &(tm_span){candidate->row, candidate->column, 1}, sum, NULL, &spare);
    return tm_candidate_at(job, (char *)&spare, 0, candidate->column);
}

/* The line that a candidate of this pass is held against next. */
static const char *next_read(const tm_job *job, int pass, const tm_pending *candidate) {
    const tm_shard *shard = &job->shards[candidate->shard];
    int64_t first = candidate->line * job->depth;
    return pass == TM_BY_PREFIX ? shard->copies + first : shard->rows + first * job->kernel->element_bytes;
}

static void check(tm_candidates *own, const tm_pending *batch, int count) {
    const tm_job *job = own->job;
    for (const tm_pending *candidate = batch; candidate < batch + count; candidate++) {
        tm_copies line = tm_copies_of(job, &job->shards[candidate->shard], TM_BY_BYTES, candidate->line);
        const int16_t *words = own->queries->words + candidate->row * job->depth;
        int32_t sum = job->kernel->loops->dot(words, (const int8_t *)next_read(job, TM_BY_PREFIX, candidate), job->depth);
        float bound = tm_bound_at(&own->queries->for_words[candidate->row], &line, sum, 0);
        double wider = bound;
        if (tm_may_take(job, candidate->row, finished(job, candidate, job->narrow_type == TM_FLOAT32 ? (void *)&bound : &wider)))
            tm_score_exactly(own, candidate);
    }
}

static void score(tm_candidates *own, const tm_pending *batch, int count) {
    const tm_job *job = own->job;
    tm_pair pairs[TM_RESCORE_BATCH];
    double sums[TM_RESCORE_BATCH];
    for (int index = 0; index < TM_RESCORE_BATCH; index++) {
        const tm_pending *candidate = &batch[index < count ? index : 0];
        pairs[index] = (tm_pair){candidate->row, next_read(job, TM_BY_BYTES, candidate)};
    }
    job->kernel->loops->rescore(job, pairs, sums);
    int32_t doubts = job->epilogue.takes_root ? job->kernel->loops->take_roots(job->narrow_type, sums, count) : 0;
    for (const tm_pending *candidate = batch; candidate < batch + count; candidate++) {
        char *sum = (char *)sums + (candidate - batch) * tm_type_bytes(job->narrow_type);
        if (doubts) tm_mend_distances(job, &(tm_block){candidate->row, 1, candidate->column, 1, candidate->shard, candidate->line}, sum, doubts);
        tm_offer(job, candidate->row, finished(job, candidate, sum));
    }
}

static void finish_batch(tm_candidates *own, int pass) {
    if (own->batch_counts[pass]) (pass == TM_BY_PREFIX ? check : score)(own, own->batches[pass], own->batch_counts[pass]);
    own->batch_counts[pass] = 0;
}

static void follow_up(tm_candidates *own, int pass, const tm_pending *candidate) {
    const tm_job *job = own->job;
    const char *line = next_read(job, pass, candidate);
    int64_t bytes = job->depth * (pass == TM_BY_PREFIX ? 1 : job->kernel->element_bytes);
    /* Only into the second-level cache, which can await more lines. */
    for (int64_t byte = 0; byte < tm_min(bytes, 2048); byte += TM_LINE) __builtin_prefetch(line + byte, 0, 2);
    if (pass == TM_BY_PREFIX) {
        tm_copies copies = tm_copies_of(job, &job->shards[candidate->shard], TM_BY_BYTES, candidate->line);
        __builtin_prefetch(copies.scales), __builtin_prefetch(copies.errors), __builtin_prefetch(copies.lengths);
    }
    own->batches[pass][own->batch_counts[pass]++] = *candidate;
    if (own->batch_counts[pass] == batch_sizes[pass]) finish_batch(own, pass);
}

static void drop_beaten(tm_candidates *own, int pass) {
    tm_candidate_list *waiting = &own->waiting[pass];
    for (int64_t index = 0; index < own->rows && waiting->count; index++) tm_least_of(own, pass, own->first_row + index);
    int64_t kept = 0;
    for (int64_t index = 0; index < waiting->count; index++) {
        tm_pending candidate = waiting->pending[index];
        waiting->pending[kept] = candidate;
        kept += candidate.value >= own->limits[pass][candidate.row - own->first_row].least;
    }
    waiting->count = kept;
}

static void finish_waiting(tm_candidates *own, int pass) {
    tm_candidate_list *waiting = &own->waiting[pass];
    drop_beaten(own, pass);
    for (const tm_pending *candidate = waiting->pending; candidate < waiting->pending + waiting->count; candidate++)
        if (candidate->value >= tm_least_of(own, pass, candidate->row)) follow_up(own, pass, candidate);
    waiting->count = 0;
}

int64_t tm_consider(tm_candidates *own, int pass, const tm_row *row, const int32_t *hits, int64_t count) {
    const tm_screen *lines = row->screen;
    tm_candidate_list *waiting = &own->waiting[pass];
    tm_screen_row weights = own->queries->for_pass[pass][row->first.row].screen;
    float least = tm_least_of(own, pass, row->first.row), unlikely = pass == TM_BY_PREFIX ? 1 - TM_LIKELY_TAIL_COSINE : 0;
    int64_t followed = 0;
    for (const int32_t *hit = hits; hit < hits + count; hit++) {
        int32_t at = *hit;
        float extra = lines->has_extras ? weights.per_extra * lines->extras[at] : 0;
        float slack = weights.per_error * lines->errors[at] + weights.per_length * lines->lengths[at];
        float known = (float)(row->sums[at] - (lines->has_offsets ? lines->offsets[at] : weights.rest)) * lines->scales[at] + extra;
        if (lines->has_addends) known += weights.per_addend * lines->addends[at];
        tm_pending candidate = {known + slack, row->first.row, row->first.column + at, row->first.shard, row->first.line + at};
        /* A threshold never rises, so there nothing is gained by waiting. */
        if (own->job->found || known - unlikely * extra >= least) follow_up(own, pass, &candidate), followed++;
        else waiting->pending[waiting->count++] = candidate;
        if (waiting->count < most_waiting[pass]) continue;
        drop_beaten(own, pass);
        if (waiting->count > most_waiting[pass] * 3 / 4) finish_waiting(own, pass);
    }
    return followed;
}

void tm_finish_batches(tm_candidates *own) {
    for (int pass = 0; pass < TM_IN_FULL; pass++) finish_batch(own, pass);
}

void tm_finish_waiting(tm_candidates *own) {
    for (int pass = 0; pass < TM_IN_FULL; pass++) finish_waiting(own, pass), tm_finish_batches(own);
}

void tm_score_exactly(tm_candidates *own, const tm_pending *candidate) { follow_up(own, TM_BY_BYTES, candidate); }
