/* The pruning kernel of sparse times sparse: it scores only the lines whose bound reaches the row's cutoff.

   Terms are taken rarest first. If t is the first that a row q and a line x share, then in absolute values

       q.x  <=  q[t] x[t] + min(|q after t| |x after t|, the sum of q[u] * (the peak of u's list) over u after t)

   where q counts only the terms that x's signature admits. A list falls by |x from t|, so reading it stops once
   |q from t| |x from t| is under the cutoff. A line that is met again was scored or ruled out at its first term.
   A row for which this skips too little adds up its remaining lists instead, and those sums are its bounds.

   The planner sees to it that the largest scores are wanted, and that every value is finite and so far from zero that no
   product vanishes. So a product with a weight of zero changes no bit, and a survivor's score is the plain kernel's.

   A generated file defines VALUE, ADD(sum, a, b), PRUNE, which is the kernel's name, and the vector types. */
#include "postings.h"

#define LANES ((int)(sizeof(f32v) / sizeof(float)))
#define TESTED_TERMS 48 /* any later ones count whatever the signature says */
#define SEARCHED_RATIO 32
#define WAITING 16      /* survivors wait for this many, while their entries are fetched */

/* Rough cycles: to add a product, test a batch for a term, ask the mask, and score a line and each of its entries. */
enum { PRODUCT_WORK = 24, TEST_WORK = 8, MASK_WORK = 10, LINE_WORK = 60, ENTRY_WORK = 4, FREE_WORK = 2000 };

typedef struct __attribute__((packed)) {
    int32_t key;
    VALUE value;
} line_entry;

typedef struct {
    int32_t line;
    float bound;
} survivor;

/* One row's search of one shard. */
typedef struct {
    int64_t terms, met, length, work;
    float cutoff;
    survivor waiting[WAITING + TM_POSTING_BATCH];
} search;

/* The rounding of a score and of a bound together is under this share of their products' absolute values. */
static inline double slack_of(int64_t terms) { return (terms + 32) * 0x1p-21; }

/* A line's inverse norm or its cosine with itself. 1 for a plain product. */
static inline double of_line(const tm_job *job, const tm_channel *channel, int64_t at) {
    if (!channel->values) return 1;
    at *= channel->by_row | channel->by_column;
    return sizeof(VALUE) == 8 || job->epilogue.integer_sums ? ((const double *)channel->values)[at] : ((const float *)channel->values)[at];
}

/* The row's cutoff, lowered for rounding, and for a cosine's products that vanish. A cosine that reaches the row's
   with itself may become 1. */
static inline float lowered_cutoff(const tm_matcher *matcher, int64_t terms) {
    const tm_candidate *worst = &matcher->job->best[matcher->row].cutoff;
    union { uint64_t bits; float single; double real; int32_t narrow; int64_t wide; } top = {worst->bits};
    int32_t type = matcher->job->epilogue.out_type;
    double cutoff = type == TM_FLOAT32 ? top.single : type == TM_FLOAT64 ? top.real : type == TM_INT32 ? top.narrow : (double)top.wide;
    const tm_channel *selves = &matcher->job->epilogue.row_self;
    if (selves->values && cutoff > of_line(matcher->job, selves, matcher->row)) cutoff = of_line(matcher->job, selves, matcher->row);
    return worst->key == INT64_MIN ? -INFINITY : cutoff - fabs(cutoff) * slack_of(terms) - 0x1p-100;
}

/* Sets the row's weights, and fills `ranked` with its terms, rarest first, and an empty one after them. */
TARGET static void rank_terms(tm_matcher *matcher, const tm_lists *lists, int64_t count) {
    const tm_job *job = matcher->job;
    for (int64_t at = 0; at < count; at++) matcher->order[at] = (uint64_t)(matcher->terms[at].stop - matcher->terms[at].at) << 32 | at;
    tm_sort_keys(matcher->order, count);
    double scale = of_line(job, &job->epilogue.row_norm, matcher->row), squares = 0, peaks = 0;
    matcher->ranked[count] = (tm_ranked_term){0};
    while (count--) {
        const tm_term *term = &matcher->terms[(uint32_t)matcher->order[count]];
        VALUE weight = ((VALUE *)matcher->weights)[term->key] = ((const VALUE *)job->narrow)[term->entry];
        float size = tm_bound_size(weight * scale), peak = size * lists->peaks[term->key];
        squares += size * size, peaks += peak;
        matcher->ranked[count] = (tm_ranked_term){term->at, term->stop, tm_signature_bit(term->key), weight * scale,
                                                  size, size * size, peak, squares, peaks};
    }
}

TARGET static inline __attribute__((always_inline)) void prefetch_postings(const tm_lists *lists, int64_t at) {
    for (int64_t stop = at + TM_POSTING_BATCH; at < stop; at += TM_LINE / sizeof(float)) {
        __builtin_prefetch(lists->rounded + at), __builtin_prefetch(lists->rests + at), __builtin_prefetch(lists->lines + at);
        __builtin_prefetch(lists->signatures[0] + at), __builtin_prefetch(lists->signatures[1] + at);
    }
}

/* Bounds a batch of a term's postings. Gives a bit for each that reaches the cutoff. */
TARGET static inline uint32_t bound_batch(const tm_lists *lists, const tm_ranked_term *term, const tm_ranked_term *untested,
                                          int64_t first, float cutoff, float *restrict bounds) {
    f32v squares[TM_POSTING_BATCH / LANES], peaks[TM_POSTING_BATCH / LANES];
    for (int at = 0; at < TM_POSTING_BATCH / LANES; at++)
        squares[at] = untested->squares - (f32v){0}, peaks[at] = untested->peaks - (f32v){0};
    for (const tm_ranked_term *later = term + 1; later < untested; later++) {
        const u32v *words = (const u32v *)(lists->signatures[later->bit / 32] + first);
        u32v bit = (1u << later->bit % 32) + (u32v){0};
        i32v square = (i32v)(later->square - (f32v){0}), peak = (i32v)(later->peak - (f32v){0});
        for (int at = 0; at < TM_POSTING_BATCH / LANES; at++) {
            i32v admits = (words[at] & bit) == bit;
            squares[at] += (f32v)(admits & square), peaks[at] += (f32v)(admits & peak);
        }
    }
    uint32_t reaching = 0;
    _Pragma("GCC unroll 1") for (int at = 0; at < TM_POSTING_BATCH; at++) {
        float by_norms = __builtin_sqrtf(((float *)squares)[at]) * lists->rests[first + at], by_peaks = ((float *)peaks)[at];
        bounds[at] = term->size * __builtin_fabsf(lists->rounded[first + at]) + (by_norms < by_peaks ? by_norms : by_peaks);
        reaching |= (uint32_t)(bounds[at] >= cutoff) << at;
    }
    return reaching;
}

TARGET static inline VALUE score(const tm_matcher *matcher, const tm_lists *lists, int64_t count, int64_t line) {
    const line_entry *entry = (const line_entry *)lists->entries + lists->indptr[line];
    const line_entry *stop = (const line_entry *)lists->entries + lists->indptr[line + 1];
    const VALUE *weights = matcher->weights;
    VALUE sum = 0;
    if (stop - entry <= SEARCHED_RATIO * count) {
        for (; entry < stop; entry++) sum = ADD(sum, weights[entry->key], entry->value);
        return sum;
    }
    /* A line far longer than the row is searched for the row's terms. */
    for (const tm_term *term = matcher->terms; term < matcher->terms + count; term++) {
        for (const line_entry *high = stop; entry < high;) {
            const line_entry *middle = entry + (high - entry) / 2;
            if (middle->key < term->key) entry = middle + 1;
            else high = middle;
        }
        if (entry < stop && entry->key == term->key) sum = ADD(sum, weights[term->key], entry->value);
    }
    return sum;
}

/* Scores the survivors, and offers the good ones. */
TARGET static void score_waiting(tm_matcher *matcher, const tm_lists *lists, search *state) {
    const tm_job *job = matcher->job;
    const survivor *waiting = state->waiting;
    int64_t count = state->terms, length = state->length;
    float cutoff = state->cutoff;
    double scale = of_line(job, &job->epilogue.row_norm, matcher->row);
    int32_t columns[WAITING + TM_POSTING_BATCH], kept = 0;
    VALUE sums[WAITING + TM_POSTING_BATCH];
    for (const survivor *each = waiting; each < waiting + length; each++) {
        const char *entries = (const char *)((const line_entry *)lists->entries + lists->indptr[each->line]);
        __builtin_prefetch(entries), __builtin_prefetch(entries + TM_LINE), __builtin_prefetch(entries + 2 * TM_LINE);
    }
    for (const survivor *each = waiting; each < waiting + length; each++) {
        if (each->bound < cutoff) continue;
        columns[kept] = lists->first_column + each->line, sums[kept] = score(matcher, lists, count, each->line);
        kept += sums[kept] * scale * of_line(job, &job->epilogue.column_norm, columns[kept]) >= cutoff;
        state->work += LINE_WORK + ENTRY_WORK * tm_min(lists->indptr[each->line + 1] - lists->indptr[each->line], SEARCHED_RATIO * count);
        matcher->scored++;
    }
    state->length = 0;
    if (!kept) return;
    tm_keep(matcher, columns, sums, kept); /* the planner has ruled out an overflow */
    state->cutoff = lowered_cutoff(matcher, count);
}

/* Adds a line to the survivors, unless the mask rules it out or the row has met it before. */
TARGET static inline void admit(tm_matcher *matcher, const tm_lists *lists, search *state, uint32_t line, float bound) {
    const tm_mask *mask = &matcher->job->mask;
    if (mask->is_set && (state->work += MASK_WORK, !tm_is_allowed(mask, matcher->row, lists->first_column + line))) return;
    uint64_t *word = &matcher->touched[line / 64], is_new = ~*word >> line % 64 & 1;
    *word |= (uint64_t)1 << line % 64;
    __builtin_prefetch(lists->indptr + line);
    matcher->lines[state->met] = line, state->waiting[state->length] = (survivor){line, bound};
    state->met += is_new, state->length += is_new;
}

/* Where the bounds are too loose to pay: adds up all products from this term on, each rounded well upwards. */
TARGET static void search_by_sums(tm_matcher *matcher, const tm_lists *lists, search *state, const tm_ranked_term *term) {
    float *bounds = matcher->bounds, slack = slack_of(state->terms);
    int32_t *bounded = matcher->bounded;
    int64_t found = 0;
    if (!matcher->has_used_bounds) memset(bounds, 0, matcher->shard_lines * sizeof *bounds), matcher->has_used_bounds = 1;
    for (; term < matcher->ranked + state->terms; term++) {
        float value = term->value;
        for (int64_t at = term->at, stop = term->stop; at < stop; at++) {
            int32_t line = lists->lines[at];
            float product = value * lists->rounded[at];
            union { float sum; uint32_t bits; } bound = {bounds[line]};
            bounded[found] = line, found += !bound.bits;
            bound.sum += product + slack * __builtin_fabsf(product), bound.bits |= 1; /* so it is never zero again */
            bounds[line] = bound.sum;
        }
    }
    for (const int32_t *line = bounded; line < bounded + found; line++) {
        if (bounds[*line] >= state->cutoff) admit(matcher, lists, state, *line, bounds[*line]);
        if (state->length >= WAITING) score_waiting(matcher, lists, state);
        bounds[*line] = 0;
    }
}

/* Gives the term at which its work passed a share of that of `search_by_sums`, if it did. */
TARGET static const tm_ranked_term *search_by_bounds(tm_matcher *matcher, const tm_lists *lists, search *state, int64_t products) {
    const tm_ranked_term *last = matcher->ranked + state->terms;
    float bounds[TM_POSTING_BATCH];
    prefetch_postings(lists, matcher->ranked->at);
    for (const tm_ranked_term *term = matcher->ranked; term < last; term++) {
        const tm_ranked_term *untested = term + tm_min(TESTED_TERMS, last - term);
        float norm = __builtin_sqrtf(term->squares);
        prefetch_postings(lists, term[1].at);
        for (int64_t first = term->at; first < term->stop; first += TM_POSTING_BATCH) {
            float size = tm_bound_size(lists->rounded[first]), rest = lists->rests[first];
            if (term->peaks < state->cutoff) return NULL;
            if (norm * __builtin_sqrtf(size * size + rest * rest) < state->cutoff) break;
            if (state->work > products * PRODUCT_WORK / 2 + FREE_WORK) return term;
            if (first + TM_POSTING_BATCH < term->stop) prefetch_postings(lists, first + TM_POSTING_BATCH);
            uint32_t reaching = bound_batch(lists, term, untested, first, state->cutoff, bounds);
            reaching &= ((uint64_t)1 << tm_min(term->stop - first, TM_POSTING_BATCH)) - 1;
            for (; reaching; reaching &= reaching - 1)
                admit(matcher, lists, state, lists->lines[first + __builtin_ctz(reaching)], bounds[__builtin_ctz(reaching)]);
            state->work += (4 + untested - term) * TEST_WORK;
            if (state->length >= WAITING) score_waiting(matcher, lists, state);
        }
    }
    return NULL;
}

TARGET static int32_t PRUNE(tm_matcher *matcher, const tm_lists *lists) {
    int64_t products, count = tm_find_lists(matcher, lists, &products);
    search state = {.terms = count, .cutoff = lowered_cutoff(matcher, count)};
    rank_terms(matcher, lists, count);
    const tm_ranked_term *given_up = search_by_bounds(matcher, lists, &state, products);
    if (given_up) search_by_sums(matcher, lists, &state, given_up);
    score_waiting(matcher, lists, &state);
    while (state.met--) matcher->touched[matcher->lines[state.met] / 64] = 0;
    while (count--) ((VALUE *)matcher->weights)[matcher->terms[count].key] = 0;
    return TM_DONE;
}
