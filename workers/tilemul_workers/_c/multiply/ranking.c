/* Ranks are spread over buckets of equal width, about one for each, and only a crowded bucket is looked at again.
   So neither selecting nor sorting takes a branch that depends on a comparison, until a handful are left. */
#include "ranking.h"

#define FEW 24
#define MOST_BUCKET_BITS 11

typedef struct {
    int word, shift; /* the first word in which the ranks differ */
    uint64_t least;
    int64_t count;
} buckets;

static inline uint64_t bucket_of(buckets cut, const tm_rank *rank) { return (rank->words[cut.word] - cut.least) >> cut.shift; }

static inline int is_before(tm_rank one, tm_rank other) {
    return ((unsigned __int128)one.words[0] << 64 | one.words[1]) < ((unsigned __int128)other.words[0] << 64 | other.words[1]);
}

/* `to` may be `from`. */
static void insert_each(tm_rank *to, const tm_rank *from, int64_t count) {
    for (int64_t next = 0; next < count; next++) {
        tm_rank moved = from[next];
        int64_t slot = next;
        for (; slot && is_before(moved, to[slot - 1]); slot--) to[slot] = to[slot - 1];
        to[slot] = moved;
    }
}

static buckets count_in_buckets(const tm_rank *ranks, int64_t count, uint32_t *sizes) {
    buckets cut = {-1};
    uint64_t most = 0;
    while (most == cut.least) {
        cut.word++, most = 0, cut.least = UINT64_MAX;
        for (int64_t at = 0; at < count; at++) {
            uint64_t word = ranks[at].words[cut.word];
            most = word > most ? word : most, cut.least = word < cut.least ? word : cut.least;
        }
    }
    int bits = tm_min(MOST_BUCKET_BITS, 65 - __builtin_clzll(count));
    cut.shift = tm_max(0, 64 - __builtin_clzll(most - cut.least) - bits), cut.count = ((most - cut.least) >> cut.shift) + 1;
    memset(sizes, 0, cut.count * sizeof *sizes);
    for (int64_t at = 0; at < count; at++) sizes[bucket_of(cut, &ranks[at])]++;
    return cut;
}

void tm_select_ranks(tm_rank *ranks, int64_t count, int64_t k) {
    while (count > FEW) {
        uint32_t sizes[1 << MOST_BUCKET_BITS];
        buckets cut = count_in_buckets(ranks, count, sizes);
        uint64_t last = 0;
        int64_t better = 0, kept = 0;
        while (better + sizes[last] < k) better += sizes[last++];
        for (int64_t at = 0; at < count; at++) {
            tm_rank rank = ranks[at];
            int is_kept = bucket_of(cut, &ranks[at]) <= last;
            ranks[kept] = rank, kept += is_kept;
        }
        /* The bucket that holds the k-th goes to the end, and is all that is left to decide. */
        for (int64_t at = kept - 1, end = kept; end > better; at--)
            if (bucket_of(cut, &ranks[at]) == last) {
                tm_rank moved = ranks[at];
                ranks[at] = ranks[--end], ranks[end] = moved;
            }
        ranks += better, count = kept - better, k -= better;
    }
    insert_each(ranks, ranks, count);
}

/* It is apart so that its table is off the stack before a bucket is sorted. */
static __attribute__((noinline)) buckets spread(const tm_rank *ranks, int64_t count, tm_rank *to, uint32_t *largest) {
    uint32_t places[1 << MOST_BUCKET_BITS], next = 0, most = 0;
    buckets cut = count_in_buckets(ranks, count, places);
    for (int64_t number = 0; number < cut.count; number++) {
        uint32_t size = places[number];
        places[number] = next, next += size, most = size > most ? size : most;
    }
    for (int64_t at = 0; at < count; at++) to[places[bucket_of(cut, &ranks[at])]++] = ranks[at];
    return *largest = most, cut;
}

void tm_sort_ranks(tm_rank *ranks, int64_t count, tm_rank *spare) {
    if (count <= FEW) return insert_each(ranks, ranks, count);
    uint32_t largest;
    buckets cut = spread(ranks, count, spare, &largest);
    for (int64_t first = 0; largest > FEW && first + FEW < count;) {
        uint64_t own = bucket_of(cut, &spare[first]);
        int64_t stop = first + 1;
        if (bucket_of(cut, &spare[first + FEW]) == own) {
            while (stop < count && bucket_of(cut, &spare[stop]) == own) stop++;
            tm_sort_ranks(spare + first, stop - first, ranks);
        }
        first = stop;
    }
    insert_each(ranks, spare, count);
}
