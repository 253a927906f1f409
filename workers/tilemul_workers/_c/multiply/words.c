/* BM25 as sparse times sparse, pruned. The lists hold counts, and a weight is made as its posting is read. So a write,
   which moves the number of texts and their mean length, changes no list. `word_search.reference` is the specification.

   A score sums a query's terms rarest first, which is also the order in which they are taken. The lists of a few terms,
   a wave, name the candidates that no earlier wave has met. The later terms are added to those alone, and after each
   one a candidate goes if its sum and the peaks of the remaining lists fall short of the cutoff. Once those peaks fall
   short by themselves, the search is over, and the long lists of common words were never read. */
#include <stdatomic.h>

#include "postings.h"
#include "ranking.h"

#include "api_words.h"

#define POSTINGS_A_BISECTION 8 /* it costs as much as adding so many */
#define SOUGHT_AT_ONCE 128
#define QUERIES_A_TURN 4
#define LINES_ALONE (1 << 24) /* queries times lines, below which a search does not wait for a busy pool */

/* A term's list in one shard. */
typedef struct {
    int64_t at;
    int32_t count;
    float peaks; /* at least what it and all later terms add to any line */
    const tm_counted_bits *bitmap; /* or NULL */
} word_list;

typedef struct {
    float weight;
    int64_t live_lines, lists; /* the latter is where its list for each shard begins */
} word_term;

typedef struct {
    const tm_corpus *corpus;
    tm_word_queries *queries;
    int64_t longest_query, shard_lines, met_words, room;
    char *scratch;
    size_t thread_bytes;
    atomic_llong next_query;
} shared;

/* One thread's search of one query. */
typedef struct {
    const shared *all;
    int64_t query, term_count, best_count, scored;
    float cutoff, slack;
    uint64_t *met; /* a bit for each line of each shard */
    float *sums;   /* for each line of a shard. Only the candidates' mean anything */
    int32_t *candidates;
    word_term *terms, *unsorted;
    word_list *lists;
    tm_rank *order, *best, *spare;
} search;

/* ln(1 + x) for a positive x, in operations that round alike everywhere, which libm's does not. */
static double log_of_one_plus(double x) {
    int exponent = 0;
    double ratio = x / (2 + x), sum = 0;
    if (x > 0.5) {
        double fraction = frexp(1 + x, &exponent);
        if (fraction < 0.75) fraction *= 2, exponent--;
        ratio = (fraction - 1) / (fraction + 1);
    }
    for (int power = 23; power > 0; power -= 2) sum = sum * (ratio * ratio) + 1.0 / power;
    return 2 * ratio * sum + exponent * M_LN2;
}

static inline float weighed(const tm_corpus *corpus, float weight, float count, float length) {
    return weight * (count / (count + (corpus->floor + corpus->slope * length)));
}

static int64_t live_lines_of(const tm_word_lists *lists, int64_t key) {
    if (!lists->live) return lists->starts[key + 1] - lists->starts[key];
    uint32_t count = __atomic_load_n(lists->live_counts + key, __ATOMIC_RELAXED);
    if (count) return count - 1;
    for (int64_t at = lists->starts[key]; at < lists->starts[key + 1]; at++) count += lists->live[lists->lines[at]];
    __atomic_store_n(lists->live_counts + key, count + 1, __ATOMIC_RELAXED);
    return count;
}

/* Fills in a word's list for each shard, with its own peak for a weight of 1. Gives how many live lines hold it. */
static int64_t find_lists(const tm_corpus *corpus, uint64_t word, word_list *found) {
    int64_t live_lines = 0;
    for (int64_t shard = 0; shard < corpus->shard_count; shard++) {
        const tm_word_lists *lists = corpus->shards[shard].lists;
        int64_t key = lists->directory[word >> lists->shift], stop = lists->directory[(word >> lists->shift) + 1];
        while (key < stop && lists->words[key] != word) key++;
        found[shard] = (word_list){0};
        if (key == stop) continue;
        float peak = 1 / (1 + corpus->floor / lists->most_counts[key] + corpus->slope * lists->least_ratios[key]);
        found[shard] = (word_list){lists->starts[key], lists->starts[key + 1] - lists->starts[key], peak};
        if (found[shard].count >= lists->common_lines)
            found[shard].bitmap = (const tm_counted_bits *)lists->bitmaps + lists->bitmap_numbers[key] * tm_ceil_div(lists->line_count, 64);
        live_lines += live_lines_of(lists, key);
    }
    return live_lines;
}

/* Fills `terms` with the query's distinct words that a live line holds: rarest first, and then as the query has them. */
static void rank_terms(search *state) {
    const tm_corpus *corpus = state->all->corpus;
    const tm_word_queries *queries = state->all->queries;
    int64_t first = queries->indptr[state->query], length = queries->indptr[state->query + 1] - first, count = 0;
    tm_rank *order = state->order;
    for (int64_t at = 0; at < length; at++) order[at] = (tm_rank){{queries->words[first + at], at}};
    tm_sort_ranks(order, length, state->spare);
    for (int64_t at = 0, stop = 0; at < length; at = stop) {
        while (stop < length && order[stop].words[0] == order[at].words[0]) stop++;
        int64_t place = order[at].words[1], lists = count * corpus->shard_count;
        int64_t lines = find_lists(corpus, order[at].words[0], state->lists + lists);
        if (!lines) continue;
        double idf = log_of_one_plus((corpus->texts - lines + 0.5) / (lines + 0.5));
        state->unsorted[place] = (word_term){(stop - at) * idf, lines, lists};
        order[count++] = (tm_rank){{lines, place}};
    }
    tm_sort_ranks(order, count, state->spare);
    for (int64_t at = count - 1; at >= 0; at--) {
        const word_term *term = &state->terms[at];
        state->terms[at] = state->unsorted[order[at].words[1]];
        for (int64_t shard = 0; shard < corpus->shard_count; shard++) {
            word_list *list = &state->lists[term->lists + shard];
            list->peaks = list->peaks * term->weight + (at + 1 < count ? state->lists[term[1].lists + shard].peaks : 0);
        }
    }
    state->term_count = count, state->slack = 1 - (count + 16) * 0x1p-21f;
}

static inline const word_list *list_of(const search *state, int64_t term, int64_t shard) {
    return &state->lists[state->terms[term].lists + shard];
}

/* What a line's sum must be before a term, for the line to reach the cutoff. It is lowered for rounding. */
static inline float least_sum(const search *state, int64_t term, int64_t shard) {
    return state->cutoff * state->slack - (term < state->term_count ? list_of(state, term, shard)->peaks : 0);
}

/* Adds a list to the sums, and its lines to the candidates unless they were met before. */
static int64_t add_new_lines(search *state, const tm_word_lists *lists, word_list list, float weight, uint64_t *met, int64_t count) {
    const tm_corpus corpus = *state->all->corpus;
    for (int64_t at = list.at; at < list.at + list.count; at++) {
        uint32_t line = lists->lines[at], was_met = met[line / 64] >> line % 64 & 1;
        union { float sum; uint32_t bits; } before = {state->sums[line]};
        before.bits &= -was_met;
        state->sums[line] = before.sum + weighed(&corpus, weight, lists->counts[at], lists->lengths[line]);
        met[line / 64] |= (uint64_t)1 << line % 64;
        state->candidates[count] = line, count += !was_met;
    }
    return count;
}

/* The next two list the places of those wanted lines that a list holds, with no branch, and give their number. */
static int32_t look_up(const tm_counted_bits *bitmap, const int32_t *wanted, int32_t count, int32_t *held, int32_t *places) {
    int32_t found = 0;
    for (int32_t at = 0; at < count; at++) {
        uint32_t line = held[found] = wanted[at];
        found += bitmap[line / 64].bits >> line % 64 & 1;
    }
    for (int32_t at = 0; at < found; at++) {
        tm_counted_bits word = bitmap[held[at] / 64];
        places[at] = word.before + __builtin_popcountll(word.bits & (((uint64_t)1 << held[at] % 64) - 1));
    }
    return found;
}

static int32_t bisect(const int32_t *lines, int32_t length, const int32_t *wanted, int32_t count, int32_t *held, int32_t *places) {
    int32_t found = 0;
    memset(places, 0, count * sizeof *places);
    for (int32_t half; (half = length / 2); length -= half)
        for (int32_t at = 0; at < count; at++) places[at] += half & -(lines[places[at] + half] <= wanted[at]);
    for (int32_t at = 0; at < count; at++) {
        held[found] = wanted[at], places[found] = places[at];
        found += lines[places[at]] == wanted[at];
    }
    return found;
}

/* Adds a list to the candidates' sums: all of it, or if it is far longer than they are many, only their postings. */
static void add_to_candidates(search *state, const tm_word_lists *lists, word_list list, float weight, int64_t count) {
    const tm_corpus corpus = *state->all->corpus;
    const int32_t *lines = lists->lines + list.at;
    const float *counts = lists->counts + list.at, *lengths = lists->lengths;
    float *sums = state->sums;
    if (list.count <= (list.bitmap ? 1 : POSTINGS_A_BISECTION) * count) {
        for (int64_t at = 0; at < list.count; at++) sums[lines[at]] += weighed(&corpus, weight, counts[at], lengths[lines[at]]);
        return;
    }
    for (int64_t first = 0; first < count; first += SOUGHT_AT_ONCE) {
        const int32_t *wanted = state->candidates + first;
        int32_t held[SOUGHT_AT_ONCE], places[SOUGHT_AT_ONCE], batch = tm_min(SOUGHT_AT_ONCE, count - first);
        int32_t found = list.bitmap ? look_up(list.bitmap, wanted, batch, held, places) : bisect(lines, list.count, wanted, batch, held, places);
        for (int32_t at = 0; at < found; at++) sums[held[at]] += weighed(&corpus, weight, counts[places[at]], lengths[held[at]]);
    }
}

static int64_t keep_reaching(search *state, int64_t count, float least) {
    int64_t kept = 0;
    if (least <= 0) return count;
    for (int64_t at = 0; at < count; at++) {
        int32_t line = state->candidates[at];
        state->candidates[kept] = line, kept += state->sums[line] >= least;
    }
    return kept;
}

static inline int64_t column_of(const tm_word_shard *shard, int32_t line) {
    return shard->first_column + (shard->columns ? shard->columns[line] : line);
}

static int64_t keep_allowed(search *state, const tm_word_shard *shard, int64_t count) {
    const tm_mask *mask = &state->all->queries->mask;
    const uint8_t *live = shard->lists->live;
    int64_t kept = 0;
    if (!live && !mask->is_set) return count;
    for (int64_t at = 0; at < count; at++) {
        int32_t line = state->candidates[at];
        state->candidates[kept] = line;
        kept += (!live || live[line]) && (!mask->is_set || tm_is_allowed(mask, state->query, column_of(shard, line)));
    }
    return kept;
}

/* The bits of a positive float order as it does. */
typedef union {
    float value;
    uint32_t bits;
} score;

static inline float score_of(tm_rank rank) { return (score){.bits = ~rank.words[0]}.value; }

static void raise_cutoff(search *state) {
    int64_t k = state->all->queries->k;
    tm_select_ranks(state->best, state->best_count, k);
    state->best_count = k, state->cutoff = score_of(state->best[k - 1]);
}

static void offer(search *state, const tm_word_shard *shard, int64_t count) {
    int64_t k = state->all->queries->k, before = state->best_count;
    for (const int32_t *line = state->candidates; line < state->candidates + count; line++) {
        score sum = {state->sums[*line]};
        if (sum.value < state->cutoff) continue;
        state->best[state->best_count++] = (tm_rank){{(uint32_t)~sum.bits, column_of(shard, *line)}};
        if (state->best_count == state->all->room) raise_cutoff(state);
    }
    if (state->best_count > k + k / 8 || (before < k && state->best_count >= k)) raise_cutoff(state);
    state->scored += count;
}

/* Scores the lines of a shard whose rarest term is one of those from `term` to `stop`. */
static void search_wave(search *state, int64_t number, uint64_t *met, int64_t term, int64_t stop) {
    const tm_word_shard *shard = &state->all->corpus->shards[number];
    int64_t count = 0;
    for (; term < stop && least_sum(state, term, number) <= 0; term++)
        count = add_new_lines(state, shard->lists, *list_of(state, term, number), state->terms[term].weight, met, count);
    count = keep_allowed(state, shard, keep_reaching(state, count, least_sum(state, term, number)));
    for (; count && term < state->term_count; term++) {
        word_list list = *list_of(state, term, number);
        add_to_candidates(state, shard->lists, list, state->terms[term].weight, count);
        if (count <= 2 * (int64_t)list.count) count = keep_reaching(state, count, least_sum(state, term + 1, number));
    }
    offer(state, shard, count);
}

static void search_query(search *state) {
    const tm_corpus *corpus = state->all->corpus;
    const tm_word_queries *queries = state->all->queries;
    rank_terms(state);
    state->best_count = 0, state->cutoff = queries->threshold;
    memset(state->met, 0, state->all->met_words * sizeof *state->met);
    /* Each wave visits every later list, so waves grow, and the faster for a long query. */
    for (int64_t first = 0, stop = 0, taken = 0; first < state->term_count; first = stop) {
        int64_t most = taken * (2 + state->term_count / 8);
        do taken += state->terms[stop++].live_lines;
        while (stop < state->term_count && taken + state->terms[stop].live_lines <= most);
        uint64_t *met = state->met;
        for (int64_t shard = 0; shard < corpus->shard_count; met += tm_ceil_div(corpus->shards[shard++].lists->line_count, 64))
            search_wave(state, shard, met, first, stop);
    }
    tm_sort_ranks(state->best, state->best_count, state->spare);
    for (int64_t at = 0, place = state->query * queries->k; at < queries->k; at++, place++) {
        queries->scores[place] = at < state->best_count ? score_of(state->best[at]) : NAN;
        queries->columns[place] = at < state->best_count ? (int64_t)state->best[at].words[1] : -1;
    }
}

/* Lays one thread's buffers out from `start`, and gives their size. */
static size_t lay_out_search(const shared *all, uintptr_t start, search *state) {
    uintptr_t next = start;
    *state = (search){all};
    state->met = tm_take(&next, all->met_words * sizeof(uint64_t));
    state->sums = tm_take(&next, all->shard_lines * sizeof(float));
    state->candidates = tm_take(&next, (all->shard_lines + 1) * sizeof(int32_t));
    state->terms = tm_take(&next, all->longest_query * sizeof(word_term));
    state->unsorted = tm_take(&next, all->longest_query * sizeof(word_term));
    state->order = tm_take(&next, all->longest_query * sizeof(tm_rank));
    state->best = tm_take(&next, all->room * sizeof(tm_rank));
    state->spare = tm_take(&next, tm_max(all->room, all->longest_query) * sizeof(tm_rank));
    state->lists = tm_take(&next, all->longest_query * all->corpus->shard_count * sizeof(word_list));
    return next - start;
}

static void search_queries(void *context, int32_t thread) {
    shared *all = context;
    search state;
    lay_out_search(all, (uintptr_t)all->scratch + thread * all->thread_bytes, &state);
    for (int64_t first; (first = atomic_fetch_add(&all->next_query, QUERIES_A_TURN)) < all->queries->count;)
        for (state.query = first; state.query < tm_min(first + QUERIES_A_TURN, all->queries->count); state.query++)
            search_query(&state);
    __atomic_fetch_add(&all->queries->scored, state.scored, __ATOMIC_RELAXED);
}

static int32_t run_searches(tm_pool *pool, shared *all) {
    int32_t threads = tm_min(tm_pool_threads(pool), tm_ceil_div(all->queries->count, QUERIES_A_TURN));
    if (!(all->scratch = tm_pool_scratch(pool, threads * all->thread_bytes))) return TM_NO_MEMORY;
    tm_pool_run(pool, threads, search_queries, all);
    return TM_DONE;
}

int32_t tm_search_words(tm_pool *pool, const tm_corpus *corpus, tm_word_queries *queries) {
    shared all = {corpus, queries, .room = 2 * queries->k + 16};
    for (int64_t query = 0; query < queries->count; query++)
        all.longest_query = tm_max(all.longest_query, queries->indptr[query + 1] - queries->indptr[query]);
    for (const tm_word_shard *shard = corpus->shards; shard < corpus->shards + corpus->shard_count; shard++) {
        all.shard_lines = tm_max(all.shard_lines, shard->lists->line_count);
        all.met_words += tm_ceil_div(shard->lists->line_count, 64);
    }
    all.thread_bytes = lay_out_search(&all, 0, &(search){0});
    if (tm_pool_enter(pool, 64 * all.met_words * queries->count > LINES_ALONE)) {
        int32_t status = run_searches(pool, &all);
        return tm_pool_leave(pool), status;
    }
    tm_pool *alone = tm_pool_new(1);
    if (!alone) return TM_NO_MEMORY;
    int32_t status = run_searches(alone, &all);
    return tm_pool_free(alone), status;
}
