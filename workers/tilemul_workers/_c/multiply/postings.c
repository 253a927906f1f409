/* Drives sparse times sparse. Threads take whole rows, and a kernel matches each against one shard after another. */
#include "postings.h"

#include <stdatomic.h>

#define MAX_ROWS_A_TURN 64
#define PREFETCHED_TERMS 32

typedef struct {
    const tm_job *job;
    int64_t longest_row, shard_lines, keys, candidates; /* the most of each that a thread must hold */
    int64_t rows_a_turn;
    char *scratch;
    size_t thread_bytes;
    atomic_llong next_row;
    atomic_int status;
} shared;

static int compare_keys(const void *one, const void *other) {
    return (*(const uint64_t *)one > *(const uint64_t *)other) - (*(const uint64_t *)one < *(const uint64_t *)other);
}

void tm_sort_keys(uint64_t *keys, int64_t count) {
    uint64_t given[32];
    if (count > 32) return qsort(keys, count, sizeof *keys, compare_keys);
    /* A few distinct keys are fastest placed by counting the smaller ones, which takes no branch. */
    memcpy(given, keys, count * sizeof *keys);
    for (int64_t at = 0; at < count; at++) {
        int64_t smaller = 0;
        for (int64_t other = 0; other < count; other++) smaller += given[other] < given[at];
        keys[smaller] = given[at];
    }
}

void tm_describe_postings(int64_t lines, const int64_t *indptr, const int32_t *keys, const double *values,
                          const int64_t *lengths, uint64_t *order, float *rests, uint64_t *signatures) {
    for (int64_t line = 0; line < lines; line++) {
        int64_t first = indptr[line], count = indptr[line + 1] - first;
        for (int64_t at = 0; at < count; at++) order[at] = (uint64_t)lengths[keys[first + at]] << 32 | at;
        tm_sort_keys(order, count);
        double squares = 0;
        uint64_t signature = 0;
        while (count--) {
            int64_t entry = first + (uint32_t)order[count];
            double size = tm_bound_size(values[entry]);
            rests[entry] = sqrt(squares), signatures[entry] = signature, squares += size * size;
            signature |= (uint64_t)1 << tm_signature_bit(keys[entry]);
        }
    }
}

/* Short lists lie all over memory. So the next row's are fetched meanwhile, and the starts of the row's after that. */
static inline __attribute__((always_inline)) void prefetch_lists(const tm_job *job, const tm_lists *lists, int64_t row) {
    if (row + 2 >= job->result_lines) return;
    const int64_t *rows = job->indptr + row;
    for (int64_t entry = rows[2]; entry < tm_min(rows[3], rows[2] + PREFETCHED_TERMS); entry++)
        __builtin_prefetch(lists->starts + (job->indices[entry] >> lists->shift));
    for (int64_t entry = rows[1]; entry < tm_min(rows[2], rows[1] + PREFETCHED_TERMS); entry++) {
        int64_t at = lists->starts[job->indices[entry] >> lists->shift];
        if (lists->shift) __builtin_prefetch(lists->terms + at);
        if (!lists->values) continue;
        const char *lines = (const char *)(lists->lines + at), *values = (const char *)lists->values + at * job->kernel->element_bytes;
        __builtin_prefetch(lines), __builtin_prefetch(lines + TM_LINE), __builtin_prefetch(values), __builtin_prefetch(values + TM_LINE);
    }
}

int64_t tm_find_lists(tm_matcher *matcher, const tm_lists *lists, int64_t *products) {
    const tm_job *job = matcher->job;
    int64_t count = 0, total = 0;
    for (int64_t entry = job->indptr[matcher->row]; entry < job->indptr[matcher->row + 1]; entry++) {
        int32_t term = job->indices[entry];
        int64_t at = lists->starts[term >> lists->shift], stop = lists->starts[(term >> lists->shift) + 1];
        if (lists->shift) {
            at = tm_lower_bound(lists->terms, at, stop, term);
            stop = tm_lower_bound(lists->terms, at, stop, term + (int64_t)1);
        }
        matcher->terms[count] = (tm_term){at, stop, entry, lists->shift ? at : term};
        count += at < stop, total += stop - at;
    }
    prefetch_lists(job, lists, matcher->row);
    *products = total;
    return count;
}

static inline void gather(void *to, const void *from, const int32_t *positions, int64_t count, int64_t bytes) {
#define GATHER(type) for (int64_t at = 0; at < count; at++) ((type *)to)[at] = ((const type *)from)[positions[at]]
    if (bytes == 4) GATHER(uint32_t);
    else if (bytes == 8) GATHER(uint64_t);
    else if (bytes == 2) GATHER(uint16_t);
    else GATHER(uint8_t);
}

/* The epilogue wants neighbouring columns, so it gets a copy of its values for just these. */
static int32_t finish(const tm_matcher *matcher, const int32_t *columns, void *sums, int64_t count, void *to) {
    const tm_kernel *kernel = matcher->job->kernel;
    tm_epilogue own = matcher->job->epilogue;
    tm_channel *channels[] = {&own.column_norm, &own.column_self, &own.bias, &own.scale, &own.multiplier, &own.exponent};
    int64_t gathered[6][TM_CANDIDATE_BATCH], spare[2 * TM_CANDIDATE_BATCH];
    for (int index = 0; index < 6; index++) {
        if (!channels[index]->by_column) continue;
        int64_t bytes = index >= 4 ? 4 : own.integer_sums ? 8 : tm_type_bytes(kernel->sums_type);
        gather(gathered[index], channels[index]->values, columns, count, bytes);
        channels[index]->values = gathered[index];
    }
    return kernel->loops->finish(&own, kernel->sums_type, &(tm_span){matcher->row, 0, count}, sums, spare, to);
}

int32_t tm_keep(tm_matcher *matcher, const int32_t *columns, void *sums, int64_t count) {
    const tm_job *job = matcher->job;
    int32_t type = job->epilogue.out_type, hits[TM_CANDIDATE_BATCH + 1];
    int64_t row = matcher->row, bytes = tm_type_bytes(type), finished[TM_CANDIDATE_BATCH], kept = count;
    const char *values = sums;
    if (!tm_changes_nothing(&job->epilogue, job->kernel->sums_type)) {
        if (finish(matcher, columns, sums, count, finished)) return TM_OVERFLOW;
        values = (const char *)finished;
    }
    const tm_candidate *worst = job->best ? &job->best[row].cutoff : NULL;
    if (worst ? worst->key != INT64_MIN : job->threshold != NULL) {
        uint64_t cutoff = worst ? worst->bits : tm_candidate_at(job, job->threshold, 0, 0).bits;
        kept = job->kernel->loops->filter(type, job->largest, values, count, cutoff, hits);
    } else if (job->mask.is_set || worst) {
        for (int64_t at = 0; at < count; at++) hits[at] = at;
    }
    if (job->mask.is_set) {
        int64_t reaching = kept;
        kept = 0;
        for (int64_t at = 0; at < reaching; at++)
            if (tm_is_allowed(&job->mask, row, columns[hits[at]])) hits[kept++] = hits[at];
    }
    if (worst) {
        for (int64_t at = 0; at < kept; at++)
            tm_offer(job, row, tm_candidate_at(job, values, hits[at], columns[hits[at]]));
        return TM_DONE;
    }
    int32_t *to_indices = matcher->row_indices + matcher->row_count;
    char *to_values = matcher->row_values + matcher->row_count * bytes;
    if (kept == count) memcpy(to_indices, columns, count * sizeof *columns), memcpy(to_values, values, count * bytes);
    else gather(to_indices, columns, hits, kept, sizeof *columns), gather(to_values, values, hits, kept, bytes);
    matcher->row_count += kept;
    return TM_DONE;
}

/* Moves a finished row to the next free place in the output, if there is room. */
static void write_row(tm_matcher *matcher) {
    const tm_job *job = matcher->job;
    int64_t count = matcher->row_count, bytes = tm_type_bytes(job->epilogue.out_type);
    int64_t start = __atomic_fetch_add(job->found_count, count, __ATOMIC_RELAXED);
    job->sparse_rows.starts[matcher->row] = start, job->sparse_rows.counts[matcher->row] = count, matcher->row_count = 0;
    if (start + count > job->found_room) return;
    memcpy(job->sparse_rows.indices + start, matcher->row_indices, count * sizeof(int32_t));
    memcpy(job->sparse_rows.values + start * bytes, matcher->row_values, count * bytes);
}

void tm_order_rows(const tm_job *job, int32_t *indices, char *values) {
    int64_t bytes = tm_type_bytes(job->epilogue.out_type);
    for (int64_t row = 0; row < job->result_lines; row++) {
        int64_t start = job->sparse_rows.starts[row], count = job->sparse_rows.counts[row];
        memcpy(indices, job->sparse_rows.indices + start, count * sizeof *indices);
        memcpy(values, job->sparse_rows.values + start * bytes, count * bytes);
        indices += count, values += count * bytes;
    }
}

/* Lays one thread's buffers out from `start`, and gives their size. Those before `terms` must be cleared. */
static size_t lay_out(const shared *all, uintptr_t start, tm_matcher *matcher) {
    const tm_job *job = all->job;
    int64_t prunes = job->lists->entries != NULL, sum_bytes = tm_type_bytes(job->kernel->sums_type);
    int64_t lines = tm_round_up(prunes ? all->shard_lines : tm_min(all->shard_lines, TM_MAX_CHUNK_LINES), 64);
    int64_t products = prunes ? 0 : all->shard_lines / TM_LINES_A_RANKED_PRODUCT;
    uintptr_t next = start;
    *matcher = (tm_matcher){job, .shard_lines = all->shard_lines};
    matcher->sums = tm_take(&next, !prunes * lines * sum_bytes);
    matcher->weights = tm_take(&next, prunes * all->keys * sum_bytes);
    matcher->touched = tm_take(&next, lines / 8);
    matcher->groups = tm_take(&next, tm_ceil_div(all->shard_lines, 4096) * sizeof(tm_counted_bits));
    matcher->terms = tm_take(&next, all->longest_row * sizeof(tm_term));
    matcher->lines = tm_take(&next, (prunes ? lines + 1 : products) * sizeof(int32_t));
    matcher->products = tm_take(&next, products * 2 * (sizeof(int32_t) + job->kernel->element_bytes));
    matcher->ranked_sums = tm_take(&next, products * sum_bytes);
    matcher->words = tm_take(&next, products * sizeof(tm_counted_bits));
    matcher->ranked = tm_take(&next, prunes * (all->longest_row + 1) * sizeof(tm_ranked_term));
    matcher->order = tm_take(&next, prunes * all->longest_row * sizeof(uint64_t));
    matcher->bounds = tm_take(&next, prunes * lines * sizeof(float));
    matcher->bounded = tm_take(&next, prunes * (lines + 1) * sizeof(int32_t));
    matcher->row_indices = tm_take(&next, all->candidates * sizeof(int32_t));
    matcher->row_values = tm_take(&next, all->candidates * tm_type_bytes(job->epilogue.out_type));
    return next - start;
}

static int is_over(shared *all) { return all->status != TM_DONE || tm_is_too_full(all->job); }

static void work(void *context, int32_t index) {
    shared *all = context;
    const tm_job *job = all->job;
    char *scratch = all->scratch + index * all->thread_bytes;
    tm_matcher matcher;
    lay_out(all, (uintptr_t)scratch, &matcher);
    memset(scratch, 0, (char *)matcher.terms - scratch);
    for (int64_t first; (first = atomic_fetch_add(&all->next_row, all->rows_a_turn)) < job->result_lines && !is_over(all);) {
        for (matcher.row = first; matcher.row < tm_min(first + all->rows_a_turn, job->result_lines); matcher.row++) {
            for (const tm_lists *lists = job->lists; lists < job->lists + job->list_count; lists++)
                if (job->kernel->match(&matcher, lists)) return (void)(all->status = TM_OVERFLOW);
            if (job->sparse_rows.starts) write_row(&matcher);
        }
    }
    __atomic_fetch_add(job->scored, matcher.scored, __ATOMIC_RELAXED);
}

int32_t tm_match_rows(tm_pool *pool, const tm_job *job) {
    shared all = {.job = job};
    for (int64_t row = 0; row < job->result_lines; row++)
        all.longest_row = tm_max(all.longest_row, job->indptr[row + 1] - job->indptr[row]);
    for (const tm_lists *lists = job->lists; lists < job->lists + job->list_count; lists++) {
        all.shard_lines = tm_max(all.shard_lines, lists->line_count), all.keys = tm_max(all.keys, lists->key_count);
        if (job->sparse_rows.starts) all.candidates += tm_min(lists->line_count, lists->posting_count);
    }
    int32_t threads = tm_min(tm_pool_threads(pool), job->most_threads);
    all.rows_a_turn = tm_min(MAX_ROWS_A_TURN, 1 + job->result_lines / (16 * threads));
    all.thread_bytes = lay_out(&all, 0, &(tm_matcher){0});
    all.scratch = tm_pool_scratch(pool, threads * all.thread_bytes);
    if (!all.scratch) return TM_NO_MEMORY;
    tm_pool_run(pool, threads, work, &all);
    return all.status;
}
