/* Keyword search: queries' words against posting lists of counts. `_engine/word_lists.py` describes the lists. */

typedef struct {
    int64_t line_count;
    int32_t shift, common_lines;
    const uint32_t *directory;
    const uint64_t *words;
    const int64_t *starts;
    const int32_t *lines;
    const float *counts, *lengths, *most_counts, *least_ratios;
    const int32_t *bitmap_numbers;
    const void *bitmaps;
    const uint8_t *live;   /* for each line; NULL if all are */
    uint32_t *live_counts; /* for each word: 0, or once a search has counted its live lines, 1 more than those */
} tm_word_lists;

typedef struct {
    const tm_word_lists *lists;
    int64_t first_column;
    const int64_t *columns; /* each line's, counted from the first. With NULL, they follow each other */
} tm_word_shard;

/* A word that a line holds f times adds  idf * (f / (f + (floor + slope * length)))  to the line's score. */
typedef struct {
    const tm_word_shard *shards;
    int64_t shard_count, texts;
    float floor, slope;
} tm_corpus;

typedef struct {
    int64_t count;
    const int64_t *indptr;
    const uint64_t *words; /* in each query's own order, with their repeats */
    int64_t k;
    float threshold;
    tm_mask mask;
    float *scores;    /* k for each query, best first */
    int64_t *columns; /* and -1 after the last */
    int64_t scored;   /* set to how many lines were summed to the end */
} tm_word_queries;

int32_t tm_search_words(tm_pool *pool, const tm_corpus *corpus, tm_word_queries *queries);
