/* The plain kernel of sparse times sparse. It adds up all of a row's products, term by term, and finds the row's
   candidates in order without sorting them. How depends on how thickly the products cover the shard's lines.

   A generated file defines VALUE, SUM, ADD(sum, a, b) and ACCUMULATE, which is the kernel's name. */
#include "postings.h"

#define FIRST_LEVEL_LINES (16384 / (int64_t)sizeof(SUM))
#define MIN_PRODUCTS_A_VISIT 24 /* each chunk visits each list, and the end of a visit is a mispredicted branch */

/* Adds the postings of lines `base` to `limit`. Gives the first later line that any list holds. */
TARGET static int64_t add_chunk(tm_matcher *matcher, const tm_lists *lists, int64_t count, int64_t base, int64_t limit) {
    const VALUE *values = lists->values;
    const int32_t *lines = lists->lines;
    SUM *sums = matcher->sums;
    uint64_t *touched = matcher->touched;
    int64_t next = INT64_MAX;
    for (tm_term *term = matcher->terms; term < matcher->terms + count; term++) {
        VALUE weight = ((const VALUE *)matcher->job->narrow)[term->entry];
        int64_t at = term->at, stop = term->stop;
        for (; at < stop && lines[at] < limit; at++) {
            uint64_t line = lines[at] - base;
            sums[line] = ADD(sums[line], weight, values[at]);
            touched[line / 64] |= (uint64_t)1 << line % 64;
        }
        term->at = at;
        if (at < stop) next = tm_min(next, lines[at]);
    }
    return next;
}

/* Lists a word's set bits, and clears it. It writes in groups, past their number, so that few branches depend on that. */
TARGET static inline int64_t take_bits(uint64_t *word, int32_t first, int32_t *to) {
    uint64_t bits = *word;
    int64_t count = __builtin_popcountll(bits);
    *word = 0;
    for (; bits; to += 4) {
        for (int at = 0; at < 4; at++, bits &= bits - 1) {
            ((volatile int32_t *)to)[at] = first + __builtin_ctzll(bits | (uint64_t)1 << 63); /* not through a vector */
        }
    }
    return count;
}

/* Many products: each line of a chunk has a sum, and a bitmap says which were touched. */
TARGET static int32_t add_by_line(tm_matcher *matcher, const tm_lists *lists, int64_t count, int64_t products, int64_t base) {
    int64_t chunk = FIRST_LEVEL_LINES;
    while (chunk < TM_MAX_CHUNK_LINES && products < MIN_PRODUCTS_A_VISIT * count * (lists->line_count / chunk)) chunk *= 2;
    SUM taken[TM_CANDIDATE_BATCH], *sums = matcher->sums;
    int32_t lines[TM_CANDIDATE_BATCH];
    for (int64_t next; base < lists->line_count; base = next) {
        int64_t limit = tm_min(base + chunk, lists->line_count), words = tm_ceil_div(limit - base, 64);
        int32_t first_column = lists->first_column + base;
        next = add_chunk(matcher, lists, count, base, limit);
        for (int64_t word = 0; word < words;) {
            int64_t found = 0;
            for (; word < words && found <= TM_CANDIDATE_BATCH - 64; word++)
                found += take_bits(&matcher->touched[word], 64 * word, lines + found);
            for (int64_t at = 0; at < found; at++) {
                int32_t line = lines[at];
                taken[at] = sums[line], sums[line] = 0, lines[at] = first_column + line;
            }
            matcher->scored += found;
            if (tm_keep(matcher, lines, taken, found)) return TM_OVERFLOW;
        }
    }
    return TM_DONE;
}

/* Numbers the set bits of these words in order. Gives how many there are. */
TARGET static inline int64_t number_bits(tm_counted_bits *words, int64_t count) {
    int64_t total = 0;
    for (int64_t at = 0; at < count; at++) words[at].before = total, total += __builtin_popcountll(words[at].bits);
    return total;
}

TARGET static inline int64_t number_of(const tm_counted_bits *word, uint32_t bit) {
    return word->before + __builtin_popcountll(word->bits & (((uint64_t)1 << bit) - 1));
}

/* Few products: sums by line would lie far apart, so only the candidates have one. A candidate's place is its rank
   among the set bits of a bitmap. That keeps only its words that are not empty, which are ranked in the same way. */
TARGET static int32_t add_by_rank(tm_matcher *matcher, const tm_lists *lists, int64_t count) {
    struct { uint32_t line, word; VALUE weight, value; } *products = matcher->products, *stop = products;
    tm_counted_bits *groups = matcher->groups, *words = matcher->words;
    const VALUE *values = lists->values;
    const int32_t *lines = lists->lines;
    for (const tm_term *term = matcher->terms; term < matcher->terms + count; term++) {
        VALUE weight = ((const VALUE *)matcher->job->narrow)[term->entry];
        for (int64_t at = term->at, end = term->stop; at < end; at++, stop++) {
            uint32_t line = stop->line = lines[at];
            stop->weight = weight, stop->value = values[at];
            groups[line / 4096].bits |= (uint64_t)1 << line / 64 % 64;
        }
    }
    int64_t group_count = tm_ceil_div(lists->line_count, 4096), word_count = number_bits(groups, group_count);
    memset(words, 0, word_count * sizeof *words);
    for (__typeof__(stop) each = products; each < stop; each++) {
        uint32_t line = each->line, word = each->word = number_of(&groups[line / 4096], line / 64 % 64);
        words[word].bits |= (uint64_t)1 << line % 64;
    }
    memset(groups, 0, group_count * sizeof *groups);
    int64_t found = number_bits(words, word_count);
    int32_t *columns = matcher->lines, first_column = lists->first_column;
    SUM *sums = memset(matcher->ranked_sums, 0, found * sizeof(SUM));
    for (__typeof__(stop) each = products; each < stop; each++) {
        int64_t place = number_of(&words[each->word], each->line % 64);
        columns[place] = first_column + each->line, sums[place] = ADD(sums[place], each->weight, each->value);
    }
    matcher->scored += found;
    for (int64_t at = 0; at < found; at += TM_CANDIDATE_BATCH)
        if (tm_keep(matcher, columns + at, sums + at, tm_min(found - at, TM_CANDIDATE_BATCH))) return TM_OVERFLOW;
    return TM_DONE;
}

TARGET static int32_t ACCUMULATE(tm_matcher *matcher, const tm_lists *lists) {
    const int64_t *starts = matcher->job->mask.start;
    int64_t products, count = tm_find_lists(matcher, lists, &products);
    int64_t base = starts ? tm_max(starts[matcher->row] - lists->first_column, 0) : 0;
    if (!count) return TM_DONE;
    for (tm_term *term = matcher->terms; base && term < matcher->terms + count; term++)
        term->at = tm_lower_bound(lists->lines, term->at, term->stop, base);
    if (products <= lists->line_count / TM_LINES_A_RANKED_PRODUCT) return add_by_rank(matcher, lists, count);
    return add_by_line(matcher, lists, count, products, base);
}
