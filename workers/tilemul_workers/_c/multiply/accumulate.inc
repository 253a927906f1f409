/* The plain kernel of sparse times sparse: one row's products are added up term by term, over a chunk of lines at a
   time. A bitmap of the lines touched then gives the candidates in order.

   A generated file defines VALUE, SUM, ADD(sum, a, b) and ACCUMULATE, which is the kernel's name. */
#include "postings.h"

#define FIRST_LEVEL_LINES (16384 / (int64_t)sizeof(SUM))
#define MIN_PRODUCTS_A_VISIT 24 /* each chunk visits each list, and the end of a visit is a mispredicted branch */

/* Adds the postings of lines `base` to `limit`. Gives the first later line that any list holds. */
TARGET static inline __attribute__((always_inline)) int64_t add_chunk(tm_matcher *matcher, const tm_lists *lists, int64_t count,
                                                                      int64_t base, int64_t limit, int marks_words) {
    const VALUE *values = lists->values;
    const int32_t *lines = lists->lines;
    SUM *sums = matcher->sums;
    uint64_t *touched = matcher->touched, *words = matcher->touched_words;
    int64_t next = INT64_MAX;
    for (tm_term *term = matcher->terms; term < matcher->terms + count; term++) {
        VALUE weight = ((const VALUE *)matcher->job->narrow)[term->entry];
        int64_t at = term->at, stop = term->stop;
        for (; at < stop && lines[at] < limit; at++) {
            uint64_t line = lines[at] - base;
            sums[line] = ADD(sums[line], weight, values[at]);
            touched[line / 64] |= (uint64_t)1 << line % 64;
            if (marks_words) words[line / 4096] |= (uint64_t)1 << line / 64 % 64;
        }
        term->at = at;
        if (at < stop) next = tm_min(next, lines[at]);
    }
    return next;
}

/* Lists a word's set bits, and clears it. It writes in groups, past their number, so that few branches depend on that. */
TARGET static inline __attribute__((always_inline)) int64_t take_bits(uint64_t *word, int32_t first, int32_t *to, int group) {
    uint64_t bits = *word;
    int64_t count = __builtin_popcountll(bits);
    *word = 0;
    do {
        for (int at = 0; at < group; at++, bits &= bits - 1) *to++ = first + __builtin_ctzll(bits | (uint64_t)1 << 63);
    } while (bits);
    return count;
}

/* Hands on the sums of these lines of a chunk, and clears them. */
TARGET static int32_t take_sums(tm_matcher *matcher, int32_t *lines, int64_t count, int32_t first_column) {
    SUM taken[TM_CANDIDATE_BATCH], *sums = matcher->sums;
    for (int64_t at = 0; at < count; at++) taken[at] = sums[lines[at]], sums[lines[at]] = 0;
    for (int64_t at = 0; at < count; at++) lines[at] += first_column;
    matcher->scored += count;
    return tm_keep(matcher, lines, taken, count);
}

TARGET static int32_t ACCUMULATE(tm_matcher *matcher, const tm_lists *lists) {
    const int64_t *starts = matcher->job->mask.start;
    int64_t products, count = tm_find_lists(matcher, lists, &products);
    int64_t base = starts ? tm_max(starts[matcher->row] - lists->first_column, 0) : 0;
    for (tm_term *term = matcher->terms; base && term < matcher->terms + count; term++)
        term->at = tm_lower_bound(lists->lines, term->at, term->stop, base);
    /* With few products, chunks are wider, and a second bitmap finds the few words that are not empty. */
    int64_t chunk = FIRST_LEVEL_LINES;
    while (chunk < TM_MAX_CHUNK_LINES && products < MIN_PRODUCTS_A_VISIT * count * (lists->line_count / chunk)) chunk *= 2;
    int is_scattered = products < lists->line_count / 64;
    while (count && base < lists->line_count) {
        int64_t limit = tm_min(base + chunk, lists->line_count), words = tm_ceil_div(limit - base, 64), found = 0;
        int64_t next = is_scattered ? add_chunk(matcher, lists, count, base, limit, 1) : add_chunk(matcher, lists, count, base, limit, 0);
        int32_t lines[TM_CANDIDATE_BATCH], used[TM_MAX_CHUNK_LINES / 64 + 4];
        if (is_scattered) {
            int64_t groups = tm_ceil_div(words, 64);
            words = 0;
            for (int64_t at = 0; at < groups; at++) words += take_bits(&matcher->touched_words[at], 64 * at, used + words, 4);
        }
        for (int64_t at = 0; at < words; at++) {
            found += is_scattered ? take_bits(&matcher->touched[used[at]], 64 * used[at], lines + found, 1)
                                  : take_bits(&matcher->touched[at], 64 * at, lines + found, 8);
            if (found <= TM_CANDIDATE_BATCH - 64 && at + 1 < words) continue;
            if (take_sums(matcher, lines, found, lists->first_column + base)) return TM_OVERFLOW;
            found = 0;
        }
        base = next;
    }
    return TM_DONE;
}
