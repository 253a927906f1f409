/* Each line's k best candidates, in a heap with the worst on top. It starts full of blanks, which lose to
   every score that passes the threshold.

   Threads share the heaps, so all of them prune with the best cutoff. They read the top without the lock: it only
   improves, so a stale one merely lets a candidate through to the locked comparison. Its index is written before
   its key and read after it, so an index is never older than the key that is seen with it. */
#include <sched.h>

#include "engine.h"

#define PEEK(field) __atomic_load_n(&(field), __ATOMIC_ACQUIRE)
#define POKE(field, value) __atomic_store_n(&(field), value, __ATOMIC_RELEASE)

static const int64_t infinity[] = {0x7c00, 0x7f80, 0x7f800000, 0x7ff0000000000000};

static int is_signed(int32_t integer_type) { return (integer_type - TM_INT8) % 2 == 0; }

/* Keys order as the values rank: higher is better, both zeros are equal, and NaN is lowest. */
tm_candidate tm_candidate_at(const tm_job *job, const char *values, int64_t position, int64_t index) {
    int32_t type = job->epilogue.out_type;
    int64_t bytes = tm_type_bytes(type), key;
    uint64_t bits, sign = (uint64_t)1 << (8 * bytes - 1);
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
    return (tm_candidate){job->largest ? key : ~key, index, bits};
}

void tm_start_heaps(const tm_job *job) {
    tm_candidate blank = job->threshold ? tm_candidate_at(job, job->threshold, 0, INT64_MAX) : (tm_candidate){INT64_MIN, INT64_MAX};
    for (int64_t slot = 0; slot < job->result_lines * job->k; slot++) job->heaps[slot] = blank;
}

int tm_is_allowed(const tm_mask *mask, int64_t line, int64_t index) {
    if (mask->allow && mask->allow[line] && !mask->allow[line][index]) return 0;
    if ((mask->start && index < mask->start[line]) || (mask->skip && index == mask->skip[line])) return 0;
    if (!mask->exclude_indptr) return 1;
    int64_t low = mask->exclude_indptr[line], stop = mask->exclude_indptr[line + 1];
    for (int64_t high = stop; low < high;) {
        int64_t middle = low + (high - low) / 2;
        if (mask->exclude[middle] < index) low = middle + 1;
        else high = middle;
    }
    return low == stop || mask->exclude[low] != index;
}

static int beats(tm_candidate one, tm_candidate other) {
    return one.key > other.key || (one.key == other.key && one.index < other.index);
}

static void lock(const tm_job *job, int64_t line) {
    while (__atomic_exchange_n(&job->locks[line], 1, __ATOMIC_ACQUIRE)) sched_yield();
}

static void unlock(const tm_job *job, int64_t line) { __atomic_store_n(&job->locks[line], 0, __ATOMIC_RELEASE); }

static void place(tm_candidate *slot, tm_candidate candidate) {
    POKE(slot->index, candidate.index);
    POKE(slot->key, candidate.key);
    slot->bits = candidate.bits;
}

static tm_candidate top(const tm_job *job, int64_t line) {
    tm_candidate *worst = &job->heaps[line * job->k];
    int64_t key = PEEK(worst->key);
    return (tm_candidate){key, PEEK(worst->index)};
}

/* Lists the positions that could enter the heap, among values whose indices begin at `first`. */
int64_t tm_reaching_cutoff(const tm_job *job, int64_t line, const char *values, int64_t first, int64_t count, int32_t *hits) {
    tm_candidate worst = top(job, line);
    int32_t type = job->epilogue.out_type, ties_lose = worst.index < first;
    if (worst.key == INT64_MIN && !ties_lose) {
        for (int64_t at = 0; at < count; at++) hits[at] = at;
        return count;
    }
    /* Where ties lose, the cutoff is the next better value, so that a run of equal scores is passed over at speed. */
    uint64_t sign = (uint64_t)1 << (8 * tm_type_bytes(type) - 1), cutoff;
    int64_t most = tm_is_float(type) ? infinity[type] : (int64_t)(sign - 1), least = tm_is_float(type) ? -most : ~most;
    int64_t best = job->largest ? most : ~least, lowest = job->largest ? least : ~most;
    if (ties_lose && worst.key == best) return 0;
    int64_t key = worst.key < lowest ? lowest : worst.key + ties_lose, rank = job->largest ? key : ~key;
    if (tm_is_float(type)) cutoff = rank < 0 ? sign | -rank : (uint64_t)rank;
    else cutoff = is_signed(type) ? (uint64_t)rank : rank + sign;
    return job->kernel->loops->filter(type, job->largest, values, count, cutoff, hits);
}

int64_t tm_keep_allowed(const tm_job *job, int64_t line, int64_t first, int32_t *hits, int64_t count) {
    if (!job->mask.is_set) return count;
    int64_t kept = 0;
    if (job->mask.allow && job->mask.allow[line]) { /* a narrow one rules most hits out, so it goes first, with no branch */
        const uint8_t *allow = job->mask.allow[line] + first;
        for (int64_t at = 0; at < count; at++) hits[kept] = hits[at], kept += allow[hits[at]] != 0;
        count = kept, kept = 0;
    }
    for (int64_t at = 0; at < count; at++)
        if (tm_is_allowed(&job->mask, line, first + hits[at])) hits[kept++] = hits[at];
    return kept;
}

/* Few values reach the cutoff, so the mask is asked only about those. */
int64_t tm_heap_filter(const tm_job *job, int64_t line, const char *values, int64_t first, int64_t count, int32_t *hits) {
    return tm_keep_allowed(job, line, first, hits, tm_reaching_cutoff(job, line, values, first, count, hits));
}

int tm_heap_may_take(const tm_job *job, int64_t line, tm_candidate candidate) { return beats(candidate, top(job, line)); }

void tm_heap_offer(const tm_job *job, int64_t line, tm_candidate candidate) {
    tm_candidate *heap = &job->heaps[line * job->k];
    if (candidate.key < PEEK(heap->key)) return;
    if (job->found) {
        int64_t place = __atomic_fetch_add(job->found_count, 1, __ATOMIC_RELAXED);
        if (place < job->found_room) job->found[place] = (tm_entry){line, candidate.index, candidate.bits};
        return;
    }
    lock(job, line);
    if (beats(candidate, heap[0])) {
        int64_t slot = 0;
        for (int64_t child = 1; child < job->k; slot = child, child = 2 * slot + 1) {
            if (child + 1 < job->k && beats(heap[child], heap[child + 1])) child++;
            if (!beats(candidate, heap[child])) break;
            place(&heap[slot], heap[child]);
        }
        place(&heap[slot], candidate);
    }
    unlock(job, line);
}
