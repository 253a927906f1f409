/* Each line's best candidates. Whatever beats the line's cutoff is appended to its buffer. A full buffer is cut down
   to its k best, and the worst of those is the new cutoff. The buffers are sorted once, at the end.

   Threads share the lines, so all of them prune with the best cutoff. They read it without the lock: it only
   improves, so a stale one merely lets a candidate through to the locked comparison. Its index is written before
   its key and read after it, so an index is never older than the key that is seen with it. */
#include <sched.h>
#include <stdatomic.h>

#include "halves.h"
#include "ranking.h"

#define PEEK(field) __atomic_load_n(&(field), __ATOMIC_ACQUIRE)
#define POKE(field, value) __atomic_store_n(&(field), value, __ATOMIC_RELEASE)
#define MOST_SAMPLES 1024
#define RANKS_A_TURN 4096 /* that a thread sorts. Fewer in all are not worth waking another */

static const int64_t infinity[] = {0x7c00, 0x7f80, 0x7f800000, 0x7ff0000000000000};

static inline int is_signed(int32_t integer_type) { return (integer_type - TM_INT8) % 2 == 0; }

static inline uint64_t sign_of(int32_t type) { return (uint64_t)1 << (8 * tm_type_bytes(type) - 1); }

/* Keys order as the values rank: higher is better, both zeros are equal, and NaN is lowest. */
static inline __attribute__((always_inline)) tm_candidate candidate_of(int32_t type, int32_t largest, const char *values,
                                                                       int64_t position, int64_t index) {
    int64_t bytes = tm_type_bytes(type), key;
    uint64_t bits, sign = sign_of(type);
    values += position * bytes;
    bits = bytes == 4 ? *(const uint32_t *)values : bytes == 8 ? *(const uint64_t *)values
         : bytes == 2 ? *(const uint16_t *)values : *(const uint8_t *)values;
    if (tm_is_float(type)) {
        int64_t magnitude = bits & ~sign;
        if (magnitude > infinity[type]) return (tm_candidate){INT64_MIN, index, bits};
        key = bits & sign ? -magnitude : magnitude;
    } else {
        key = (is_signed(type) ? bits ^ sign : bits) - sign;
    }
    return (tm_candidate){largest ? key : ~key, index, bits};
}

tm_candidate tm_candidate_at(const tm_job *job, const char *values, int64_t position, int64_t index) {
    return candidate_of(job->epilogue.out_type, job->largest, values, position, index);
}

/* The bits of the value that has this key. Of the zeros, it gives the positive one. */
static inline uint64_t bits_of(int32_t type, int32_t largest, int64_t key) {
    uint64_t sign = sign_of(type);
    int64_t size = largest ? key : ~key;
    if (!tm_is_float(type)) return is_signed(type) ? (uint64_t)size : size + sign;
    return key == INT64_MIN ? (uint64_t)(infinity[type] | infinity[type] >> 1) : size < 0 ? sign | -size : (uint64_t)size;
}

/* A rank's last bit remembers a negative zero. It decides nothing, since no two candidates share an index. */
static inline tm_rank rank_of(int32_t type, tm_candidate candidate) {
    int is_minus_zero = tm_is_float(type) && candidate.bits == sign_of(type);
    return (tm_rank){{INT64_MAX - (uint64_t)candidate.key, (uint64_t)candidate.index << 1 | is_minus_zero}};
}

static inline tm_candidate ranked(int32_t type, int32_t largest, tm_rank rank) {
    int64_t key = INT64_MAX - rank.words[0];
    return (tm_candidate){key, tm_index_of(rank), rank.words[1] & 1 ? sign_of(type) : bits_of(type, largest, key)};
}

void tm_restart_line(const tm_job *job, int64_t line) {
    tm_candidate blank = job->threshold ? tm_candidate_at(job, job->threshold, 0, INT64_MAX) : (tm_candidate){INT64_MIN, INT64_MAX};
    job->best[line] = (tm_best){blank, job->ranks + line * job->room};
}

void tm_start_best(const tm_job *job) {
    for (int64_t line = 0; line < job->result_lines; line++) tm_restart_line(job, line);
}

static inline int beats(tm_candidate one, tm_candidate other) {
    return (one.key > other.key) | ((one.key == other.key) & (one.index < other.index));
}

static tm_candidate cutoff_of(const tm_job *job, int64_t line) {
    int64_t key = PEEK(job->best[line].cutoff.key);
    return (tm_candidate){key, PEEK(job->best[line].cutoff.index)};
}

double tm_value_of_key(const tm_job *job, int64_t key) {
    int32_t type = job->epilogue.out_type;
    uint64_t bits = bits_of(type, job->largest, key);
    if (type == TM_FLOAT64) return (union { uint64_t bits; double value; }){bits}.value;
    return type == TM_FLOAT32 ? tm_float(bits) : type == TM_FLOAT16 ? tm_from_float16(bits) : tm_from_bfloat16(bits);
}

int tm_may_take(const tm_job *job, int64_t line, tm_candidate candidate) { return beats(candidate, cutoff_of(job, line)); }

/* Lists the positions that could beat a cutoff, among values whose indices begin at `first`. */
static int64_t reaching(const tm_job *job, tm_candidate cutoff, const char *values, int64_t first, int64_t count, int32_t *hits) {
    int32_t type = job->epilogue.out_type, ties_lose = cutoff.index < first;
    if (cutoff.key == INT64_MIN && !ties_lose) {
        for (int64_t at = 0; at < count; at++) hits[at] = at;
        return count;
    }
    /* Where ties lose, the cutoff is the next better value, so that a run of equal scores is passed over at speed. */
    int64_t most = tm_is_float(type) ? infinity[type] : (int64_t)(sign_of(type) - 1), least = tm_is_float(type) ? -most : ~most;
    int64_t best = job->largest ? most : ~least, lowest = job->largest ? least : ~most;
    if (ties_lose && cutoff.key == best) return 0;
    uint64_t bits = bits_of(type, job->largest, cutoff.key < lowest ? lowest : cutoff.key + ties_lose);
    return job->kernel->loops->filter(type, job->largest, values, count, bits, hits);
}

int64_t tm_reaching_cutoff(const tm_job *job, int64_t line, const char *values, int64_t first, int64_t count, int32_t *hits) {
    return reaching(job, cutoff_of(job, line), values, first, count, hits);
}

static void lock(tm_best *best) {
    while (__atomic_exchange_n(&best->lock, 1, __ATOMIC_ACQUIRE)) sched_yield();
}

static void unlock(tm_best *best) { POKE(best->lock, 0); }

static void set_if_higher(tm_best *best, tm_candidate cutoff) {
    if (!beats(cutoff, best->cutoff)) return;
    best->cutoff.bits = cutoff.bits;
    POKE(best->cutoff.index, cutoff.index);
    POKE(best->cutoff.key, cutoff.key);
}

static void raise_cutoff(const tm_job *job, tm_best *best) {
    tm_select_ranks(best->ranks, best->count, job->k);
    best->count = job->k;
    set_if_higher(best, ranked(job->epilogue.out_type, job->largest, best->ranks[job->k - 1]));
}

void tm_keep_only_cutoff(const tm_job *job, int64_t line) {
    tm_best *best = &job->best[line];
    if (best->count > job->k) raise_cutoff(job, best);
    best->count = 0, best->cutoff.index = INT64_MAX;
}

/* The first cutoff does not wait for a full buffer. */
static inline int is_due(const tm_job *job, const tm_best *best) {
    return best->count == job->room || (best->count >= job->k && best->cutoff.index == INT64_MAX);
}

void tm_offer(const tm_job *job, int64_t line, tm_candidate candidate) {
    tm_best *best = &job->best[line];
    if (candidate.key < PEEK(best->cutoff.key)) return;
    if (job->found) {
        int64_t place = __atomic_fetch_add(job->found_count, 1, __ATOMIC_RELAXED);
        if (place < job->found_room) job->found[place] = (tm_entry){line, candidate.index, candidate.bits};
        return;
    }
    lock(best);
    if (beats(candidate, best->cutoff)) best->ranks[best->count++] = rank_of(job->epilogue.out_type, candidate);
    if (is_due(job, best)) raise_cutoff(job, best);
    unlock(best);
}

static inline __attribute__((always_inline)) void append(const tm_job *job, int32_t type, tm_best *best, const char *values,
                                                         int64_t first, const int32_t *hit, const int32_t *stop) {
    while (hit < stop) {
        tm_candidate cutoff = best->cutoff;
        tm_rank *next = best->ranks + best->count, *full = best->ranks + job->room;
        for (int32_t largest = job->largest; hit < stop && next < full; hit++) {
            tm_candidate candidate = candidate_of(type, largest, values, *hit, first + *hit);
            *next = rank_of(type, candidate), next += beats(candidate, cutoff);
        }
        best->count = next - best->ranks;
        if (is_due(job, best)) raise_cutoff(job, best);
    }
}

/* From a sample of many hits, a cutoff that a few more than k of them should reach. It is blank if none would help. */
static tm_candidate guess_cutoff(const tm_job *job, int64_t line, const char *values, int64_t first, const int32_t *hits, int64_t count) {
    int32_t positions[MOST_SAMPLES];
    tm_rank sample[MOST_SAMPLES];
    int64_t step = tm_ceil_div(count, fmin(MOST_SAMPLES, sqrt(count * (1 + sqrt(job->k)) / 2))) | 1, size = 0;
    for (int64_t at = step / 2; at < count; at += step) positions[size++] = hits[at];
    size = tm_keep_allowed(&job->mask, line, first, positions, size);
    double expected = (double)job->k / step;
    int64_t place = expected + 3 * sqrt(expected) + 1;
    if (2 * place > size) return (tm_candidate){INT64_MIN};
    for (int64_t at = 0; at < size; at++) sample[at] = rank_of(job->epilogue.out_type, tm_candidate_at(job, values, positions[at], at));
    tm_select_ranks(sample, size, place);
    return (tm_candidate){ranked(job->epilogue.out_type, job->largest, sample[place - 1]).key, INT64_MAX};
}

/* The allowed positions that could be among the line's best. Few reach a cutoff, so the mask is asked only about those. */
static int64_t worth_offering(const tm_job *job, int64_t line, const char *values, int64_t first, int64_t count, int32_t *hits) {
    int64_t found = tm_reaching_cutoff(job, line, values, first, count, hits);
    tm_candidate guess = found > 2 * job->k + 32 && !job->found ? guess_cutoff(job, line, values, first, hits, found) : (tm_candidate){INT64_MIN};
    if (guess.key != INT64_MIN) {
        found = tm_keep_allowed(&job->mask, line, first, hits, reaching(job, guess, values, first, count, hits));
        if (found >= job->k) return found;
        found = tm_reaching_cutoff(job, line, values, first, count, hits); /* the guess was too high */
    }
    return tm_keep_allowed(&job->mask, line, first, hits, found);
}

void tm_offer_line(const tm_job *job, int64_t line, const char *values, int64_t first, int64_t count, int32_t *hits) {
    const int32_t *stop = hits + worth_offering(job, line, values, first, count, hits);
    for (; job->found && hits < stop; hits++) tm_offer(job, line, tm_candidate_at(job, values, *hits, first + *hits));
    if (hits == stop) return;
    tm_best *best = &job->best[line];
    lock(best);
    if (job->epilogue.out_type == TM_FLOAT32) append(job, TM_FLOAT32, best, values, first, hits, stop);
    else append(job, job->epilogue.out_type, best, values, first, hits, stop);
    unlock(best);
}

typedef struct {
    const tm_job *job;
    int64_t lines_a_turn;
    tm_rank *spare;
    atomic_llong next_line;
} sorting;

static inline __attribute__((always_inline)) void write_line(const tm_job *job, int32_t type, int64_t line) {
    const tm_best *best = &job->best[line];
    int64_t k = job->k, bytes = tm_type_bytes(type), count = tm_min(best->count, k), *indices = job->best_indices + line * k;
    char *values = job->out + line * k * bytes;
    for (int64_t at = 0, largest = job->largest; at < count; at++) {
        tm_candidate candidate = ranked(type, largest, best->ranks[at]);
        memcpy(values + at * bytes, &candidate.bits, bytes), indices[at] = candidate.index;
    }
    for (int64_t at = count; at < k; at++) {
        int64_t worst = tm_is_float(type) ? INT64_MIN : (int64_t)-sign_of(type);
        uint64_t bits = bits_of(type, job->largest, worst);
        memcpy(values + at * bytes, &bits, bytes), indices[at] = INT64_MAX;
    }
}

static void sort_lines(void *context, int32_t thread) {
    sorting *all = context;
    const tm_job *job = all->job;
    for (int64_t first; (first = atomic_fetch_add(&all->next_line, all->lines_a_turn)) < job->result_lines;)
        for (int64_t line = first; line < tm_min(first + all->lines_a_turn, job->result_lines); line++) {
            tm_sort_ranks(job->best[line].ranks, job->best[line].count, all->spare + thread * job->room);
            if (job->epilogue.out_type == TM_FLOAT32) write_line(job, TM_FLOAT32, line);
            else write_line(job, job->epilogue.out_type, line);
        }
}

int32_t tm_write_best(tm_pool *pool, const tm_job *job) {
    sorting all = {job, tm_ceil_div(RANKS_A_TURN, job->k)};
    int32_t threads = tm_min(tm_pool_threads(pool), tm_ceil_div(job->result_lines, all.lines_a_turn));
    if (!(all.spare = (tm_rank *)tm_pool_scratch(pool, threads * job->room * sizeof(tm_rank)))) return TM_NO_MEMORY;
    tm_pool_run(pool, threads, sort_lines, &all);
    return TM_DONE;
}
