/* Follows up the scores that a pass could not rule out. What passed by its prefix is checked against the line's whole
   int8 copy. What passes that is scored in the fixed float order, and only those exact scores are kept.

   Most candidates only look good against a low, early cutoff. So one is followed up at once only if its
   estimate would beat it too. The others wait, and most lose to the final cutoff without being read. Those that are
   read go in batches, which hides the latency of memory and of a multiply-add. */
#include "scan.h"

static const int64_t most_waiting[] = {[TM_BY_PREFIX] = 1 << 16, [TM_BY_BYTES] = 1 << 15};
static const int batch_sizes[] = {[TM_BY_PREFIX] = TM_CHECK_BATCH, [TM_BY_BYTES] = TM_RESCORE_BATCH};

tm_candidates tm_lay_out_candidates(const tm_job *job, const tm_queries *queries, uintptr_t *next) {
    tm_candidates own = {job, queries};
    for (int pass = queries->prefix_depth ? TM_BY_PREFIX : TM_BY_BYTES; pass < TM_IN_FULL; pass++)
        own.waiting[pass].pending = tm_take(next, most_waiting[pass] * sizeof(tm_pending));
    return own;
}

/* As `tm_candidate_at`, with the usual case at hand, since prefixes leave many candidates. */
static inline int64_t key_at(const tm_job *job, const char *values, int64_t at) {
    if (job->epilogue.out_type != TM_FLOAT32) return tm_candidate_at(job, values, at, 0).key;
    int32_t bits = ((const int32_t *)values)[at], magnitude = bits & INT32_MAX;
    int64_t key = bits < 0 ? -magnitude : magnitude;
    return magnitude > 0x7f800000 ? INT64_MIN : job->largest ? key : ~key;
}

/* Takes one float sum through the epilogue. */
static inline const char *finished(const tm_job *job, const tm_pending *candidate, void *sum, double *spare) {
    if (tm_changes_nothing(&job->epilogue, job->narrow_type)) return sum;
    job->kernel->loops->finish(&job->epilogue, job->narrow_type, &(tm_span){candidate->row, candidate->column, 1}, sum, NULL, spare);
    return (char *)spare;
}

static inline int64_t key_of(const tm_job *job, const tm_pending *candidate, float sum) {
    double wider = sum, spare;
    return key_at(job, finished(job, candidate, job->narrow_type == TM_FLOAT32 ? (void *)&sum : &wider, &spare), 0);
}

static inline int may_take(const tm_job *job, const tm_pending *candidate, int64_t key) {
    int64_t cutoff = __atomic_load_n(&job->best[candidate->row].cutoff.key, __ATOMIC_RELAXED);
    return key == cutoff ? tm_may_take(job, candidate->row, (tm_candidate){key, candidate->column}) : key > cutoff;
}

static inline int may_enter(const tm_job *job, const tm_pending *candidate) { return may_take(job, candidate, candidate->key); }

static int take_up(tm_candidates *own, int pass, const tm_pending *candidate, float estimate);

/* The line that a candidate of this pass is held against next. */
static const char *next_read(const tm_job *job, int pass, const tm_pending *candidate) {
    const tm_shard *shard = &job->shards[candidate->shard];
    int64_t first = candidate->line * job->depth;
    return pass == TM_BY_PREFIX ? shard->copies + first : shard->rows + first * job->kernel->element_bytes;
}

static void check(tm_candidates *own, const tm_pending *batch, int count) {
    const tm_job *job = own->job;
    for (const tm_pending *each = batch; each < batch + count; each++) {
        tm_pending candidate = *each;
        const tm_query *query = &own->queries->for_words[candidate.row];
        tm_copies line = tm_copies_of(job, &job->shards[candidate.shard], TM_BY_BYTES, candidate.line);
        const int16_t *words = own->queries->words + candidate.row * job->depth;
        int32_t sum = job->kernel->loops->dot(words, (const int8_t *)next_read(job, TM_BY_PREFIX, &candidate), job->depth);
        candidate.key = key_of(job, &candidate, tm_bound_at(&query->bound, &line, sum, 0));
        if (may_enter(job, &candidate)) take_up(own, TM_BY_BYTES, &candidate, tm_bound_at(&query->estimate, &line, sum, 0));
    }
}

void tm_score_batch(const tm_job *job, const tm_pending *batch, int count, tm_candidate *scored) {
    tm_pair pairs[TM_RESCORE_BATCH];
    double sums[TM_RESCORE_BATCH];
    for (int index = 0; index < TM_RESCORE_BATCH; index++) {
        const tm_pending *candidate = &batch[index < count ? index : 0];
        pairs[index] = (tm_pair){candidate->row, next_read(job, TM_BY_BYTES, candidate)};
    }
    job->kernel->loops->rescore(job, pairs, sums);
    int32_t doubts = job->epilogue.takes_root ? job->kernel->loops->take_roots(job->narrow_type, sums, count) : 0;
    for (const tm_pending *candidate = batch; candidate < batch + count; candidate++) {
        double spare;
        char *sum = (char *)sums + (candidate - batch) * tm_type_bytes(job->narrow_type);
        if (doubts) tm_mend_distances(job, &(tm_block){candidate->row, 1, candidate->column, 1, candidate->shard, candidate->line}, sum, doubts);
        const char *value = finished(job, candidate, sum, &spare);
        *scored++ = tm_candidate_at(job, value, 0, candidate->column);
    }
}

static void score(tm_candidates *own, const tm_pending *batch, int count) {
    tm_candidate scored[TM_RESCORE_BATCH];
    tm_score_batch(own->job, batch, count, scored);
    for (int index = 0; index < count; index++) tm_offer(own->job, batch[index].row, scored[index]);
}

static void finish_batch(tm_candidates *own, int pass) {
    if (own->batch_counts[pass]) (pass == TM_BY_PREFIX ? check : score)(own, own->batches[pass], own->batch_counts[pass]);
    own->batch_counts[pass] = 0;
}

static void follow_up(tm_candidates *own, int pass, const tm_pending *candidate) {
    const tm_job *job = own->job;
    const char *line = next_read(job, pass, candidate);
    int64_t bytes = job->depth * (pass == TM_BY_PREFIX ? 1 : job->kernel->element_bytes);
    for (int64_t byte = 0; byte < tm_min(bytes, 2048); byte += TM_LINE) __builtin_prefetch(line + byte);
    if (pass == TM_BY_PREFIX) {
        tm_copies copies = tm_copies_of(job, &job->shards[candidate->shard], TM_BY_BYTES, candidate->line);
        __builtin_prefetch(copies.scales), __builtin_prefetch(copies.errors), __builtin_prefetch(copies.lengths);
    }
    own->batches[pass][own->batch_counts[pass]++] = *candidate;
    if (own->batch_counts[pass] == batch_sizes[pass]) finish_batch(own, pass);
}

static void drop_beaten(const tm_job *job, tm_candidate_list *waiting) {
    int64_t kept = 0;
    for (int64_t index = 0; index < waiting->count; index++) {
        waiting->pending[kept] = waiting->pending[index];
        kept += may_enter(job, &waiting->pending[kept]);
    }
    waiting->count = kept;
}

static void finish_waiting(tm_candidates *own, int pass) {
    tm_candidate_list *waiting = &own->waiting[pass];
    drop_beaten(own->job, waiting);
    for (int64_t index = 0; index < waiting->count && !tm_is_too_full(own->job); index++)
        if (may_enter(own->job, &waiting->pending[index])) follow_up(own, pass, &waiting->pending[index]);
    waiting->count = 0;
}

/* Gives whether it was followed up at once. A threshold never rises, so there nothing is gained by waiting. */
static inline int take_up(tm_candidates *own, int pass, const tm_pending *candidate, float estimate) {
    const tm_job *job = own->job;
    if (job->found || may_take(job, candidate, key_of(job, candidate, estimate))) return follow_up(own, pass, candidate), 1;
    tm_candidate_list *waiting = &own->waiting[pass];
    waiting->pending[waiting->count++] = *candidate;
    if (waiting->count < most_waiting[pass]) return 0;
    drop_beaten(job, waiting);
    if (waiting->count > most_waiting[pass] * 3 / 4) finish_waiting(own, pass);
    return 0;
}

int64_t tm_consider(tm_candidates *own, int pass, const tm_row *row, const int32_t *hits, int64_t count) {
    int64_t followed = 0;
    for (const int32_t *hit = hits; hit < hits + count; hit++) {
        tm_pending candidate = row->first;
        candidate.key = key_at(own->job, row->bounds, *hit), candidate.column += *hit, candidate.line += *hit;
        if (may_enter(own->job, &candidate))
            followed += take_up(own, pass, &candidate, tm_bound_at(row->estimate, row->lines, row->sums[*hit], *hit));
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
