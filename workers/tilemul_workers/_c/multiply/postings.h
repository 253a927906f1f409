/* Sparse times sparse: what its driver, postings.c, shares with its two kernels, accumulate.inc and prune.inc. */
#pragma once
#include <stdlib.h>

#include "engine.h"

#define TM_MAX_CHUNK_LINES (1 << 18)
#define TM_CANDIDATE_BATCH 512
#define TM_LINES_A_RANKED_PRODUCT 32 /* with fewer lines than this for each product, every line gets a sum */

/* A word of a bitmap, and how many bits are set in the words before it. */
typedef struct {
    uint64_t bits;
    int64_t before;
} tm_counted_bits;

/* One entry of a row, and what is left to read of its posting list. */
typedef struct {
    int64_t at, stop, entry;
    int32_t key; /* numbers the shard's lists, in the order of their terms */
} tm_term;

/* A row's term as pruning sees it. The last two members are sums over this term and all later ones. */
typedef struct {
    int64_t at, stop;
    int32_t bit;
    float value, size, square, peak, squares, peaks;
} tm_ranked_term;

/* One thread's view of a running job. The first group of arrays is all zeros between rows. */
struct tm_matcher {
    const tm_job *job;
    int64_t row, shard_lines;

    void *sums, *weights;    /* for each line of a chunk; the row's value for each key */
    uint64_t *touched;       /* a bit for each line */
    tm_counted_bits *groups; /* a bit for each 64 lines */

    tm_term *terms;
    int32_t *lines; /* those that the row has met */

    void *products, *ranked_sums; /* for a row of few products */
    tm_counted_bits *words;

    tm_ranked_term *ranked; /* for pruning */
    uint64_t *order;
    float *bounds; /* for each line; zeros between rows, from its first use on */
    int32_t *bounded, has_used_bounds;

    int32_t *row_indices; /* the row so far, where rows are written whole */
    char *row_values;
    int64_t row_count, scored;
};

/* Fills `terms` with the row's entries that have a list in this shard. Gives their number. */
int64_t tm_find_lists(tm_matcher *matcher, const tm_lists *lists, int64_t *products);

/* Takes up to a batch of candidates through the epilogue and the mask, to the row's best or to its output. Overwrites `sums`. */
int32_t tm_keep(tm_matcher *matcher, const int32_t *columns, void *sums, int64_t count);

void tm_sort_keys(uint64_t *keys, int64_t count);

/* The first position from `low` whose value is at least `wanted`, among rising values. */
static inline int64_t tm_lower_bound(const int32_t *values, int64_t low, int64_t high, int64_t wanted) {
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (values[middle] < wanted) low = middle + 1;
        else high = middle;
    }
    return low;
}

/* A key's bit in a signature. */
static inline int32_t tm_signature_bit(int32_t key) { return (uint32_t)key * 0x9e3779b1u >> 26; }

/* A value's size in a bound. The floor keeps squares from vanishing. */
static inline float tm_bound_size(double value) { return fabs(value) < 0x1p-40 ? 0x1p-40 : fabs(value); }
