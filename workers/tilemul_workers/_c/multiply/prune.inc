/* The pruning kernel of sparse times sparse: it scores only the lines whose bound reaches the row's bar.

   Terms are taken rarest first. If t is the first that a row q and a line x share, then in absolute values

       q.x  <=  q[t] x[t] + min(|q after t| |x after t|, the sum of q[u] * (the peak of u's list) over u after t)

   where q counts only the terms that x's signature admits. A list falls by |x from t|, so reading it stops once
   |q from t| |x from t| is under the bar. A line that is met again was scored or ruled out at its first term.

   Every value is finite, and so far from zero that no product vanishes: the planner sees to that. So adding a product
   with a weight of zero changes no bit, and a survivor's score is the plain kernel's.

   A generated file defines VALUE, ADD(sum, a, b), PRUNE, which is the kernel's name, and the vector types. */
#include "postings.h"

#define LANES ((int)(sizeof(f32v) / sizeof(float)))
#define TESTED_TERMS 48 /* any later ones count whatever the signature says */
#define WAITING 16      /* survivors wait for this many, while their entries are fetched */

typedef struct __attribute__((packed)) {
    int32_t key;
    VALUE value;
} line_entry;

typedef struct {
    int32_t line;
    float bound;
} survivor;

/* The row's bar, less all that the rounding of a score and of a bound may amount to. */
static inline float lowered_bar(const tm_matcher *matcher, int64_t terms) {
    const tm_candidate *worst = &matcher->job->heaps[matcher->row * matcher->job->k];
    union { uint64_t bits; float single; double real; int32_t narrow; int64_t wide; } top = {worst->bits};
    int32_t type = matcher->job->epilogue.out_type;
    double bar = type == TM_FLOAT32 ? top.single : type == TM_FLOAT64 ? top.real : type == TM_INT32 ? top.narrow : (double)top.wide;
    return worst->key == INT64_MIN || bar <= 0 ? -INFINITY : bar * (1 - (terms + 32) * 0x1p-21);
}

static inline double inverse_norm(const tm_job *job, const tm_channel *norms, int64_t at) {
    if (!norms->values) return 1;
    at *= norms->by_row | norms->by_column;
    return sizeof(VALUE) == 8 || job->epilogue.integer_sums ? ((const double *)norms->values)[at] : ((const float *)norms->values)[at];
}

/* Sets the row's weights, and fills `ranked` with its terms, rarest first, and an empty one after them. */
TARGET static void rank_terms(tm_matcher *matcher, const tm_lists *lists, int64_t count) {
    const tm_job *job = matcher->job;
    for (int64_t at = 0; at < count; at++) matcher->order[at] = (uint64_t)(matcher->terms[at].stop - matcher->terms[at].at) << 32 | at;
    tm_sort_keys(matcher->order, count);
    double scale = inverse_norm(job, &job->epilogue.row_norm, matcher->row), squares = 0, peaks = 0;
    matcher->ranked[count] = (tm_ranked_term){0};
    while (count--) {
        const tm_term *term = &matcher->terms[(uint32_t)matcher->order[count]];
        VALUE weight = ((VALUE *)matcher->weights)[term->key] = ((const VALUE *)job->narrow)[term->entry];
        float size = tm_bound_size(weight * scale), peak = size * lists->peaks[term->key];
        squares += size * size, peaks += peak;
        matcher->ranked[count] = (tm_ranked_term){term->at, term->stop, tm_signature_bit(term->key), size, size * size, peak, squares, peaks};
    }
}

TARGET static inline __attribute__((always_inline)) void prefetch_postings(const tm_lists *lists, int64_t at) {
    for (int64_t stop = at + TM_POSTING_BATCH; at < stop; at += TM_LINE / sizeof(float)) {
        __builtin_prefetch(lists->sizes + at), __builtin_prefetch(lists->rests + at), __builtin_prefetch(lists->lines + at);
        __builtin_prefetch(lists->signatures[0] + at), __builtin_prefetch(lists->signatures[1] + at);
    }
}

/* Bounds a batch of a term's postings. Gives a bit for each that reaches the bar. */
TARGET static inline uint32_t bound_batch(const tm_lists *lists, const tm_ranked_term *term, const tm_ranked_term *untested,
                                          int64_t first, float bar, float *restrict bounds) {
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
        bounds[at] = term->size * lists->sizes[first + at] + (by_norms < by_peaks ? by_norms : by_peaks);
        reaching |= (uint32_t)(bounds[at] >= bar) << at;
    }
    return reaching;
}

TARGET static inline VALUE score(const tm_matcher *matcher, const tm_lists *lists, int64_t count, int64_t line) {
    const line_entry *entry = (const line_entry *)lists->entries + lists->indptr[line];
    const line_entry *stop = (const line_entry *)lists->entries + lists->indptr[line + 1];
    const VALUE *weights = matcher->weights;
    VALUE sum = 0;
    if (stop - entry <= 32 * count) {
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

/* Scores the survivors and offers the good ones. Gives the new bar. */
TARGET static float score_all(tm_matcher *matcher, const tm_lists *lists, int64_t count, const survivor *waiting, int64_t length, float bar) {
    const tm_job *job = matcher->job;
    double scale = inverse_norm(job, &job->epilogue.row_norm, matcher->row);
    int32_t columns[WAITING + TM_POSTING_BATCH], kept = 0;
    VALUE sums[WAITING + TM_POSTING_BATCH];
    for (const survivor *each = waiting; each < waiting + length; each++) {
        const char *entries = (const char *)((const line_entry *)lists->entries + lists->indptr[each->line]);
        __builtin_prefetch(entries), __builtin_prefetch(entries + TM_LINE), __builtin_prefetch(entries + 2 * TM_LINE);
    }
    for (const survivor *each = waiting; each < waiting + length; each++) {
        if (each->bound < bar) continue;
        columns[kept] = lists->first_column + each->line, sums[kept] = score(matcher, lists, count, each->line);
        kept += sums[kept] * scale * inverse_norm(job, &job->epilogue.column_norm, columns[kept]) >= bar;
        matcher->scored++;
    }
    if (kept) tm_keep(matcher, columns, sums, kept); /* the planner has ruled out an overflow */
    return kept ? lowered_bar(matcher, count) : bar;
}

TARGET static int32_t PRUNE(tm_matcher *matcher, const tm_lists *lists) {
    const tm_mask *mask = &matcher->job->mask;
    int64_t products, count = tm_find_lists(matcher, lists, &products), met = 0, length = 0;
    rank_terms(matcher, lists, count);
    const tm_ranked_term *last = matcher->ranked + count;
    float bar = lowered_bar(matcher, count), bounds[TM_POSTING_BATCH];
    survivor waiting[WAITING + TM_POSTING_BATCH];
    prefetch_postings(lists, matcher->ranked->at);
    for (const tm_ranked_term *term = matcher->ranked; term < last && term->peaks >= bar; term++) {
        const tm_ranked_term *untested = term + tm_min(TESTED_TERMS, last - term);
        float norm = __builtin_sqrtf(term->squares);
        prefetch_postings(lists, term[1].at);
        for (int64_t first = term->at; first < term->stop && term->peaks >= bar; first += TM_POSTING_BATCH) {
            float size = lists->sizes[first], rest = lists->rests[first];
            if (norm * __builtin_sqrtf(size * size + rest * rest) < bar) break;
            if (first + TM_POSTING_BATCH < term->stop) prefetch_postings(lists, first + TM_POSTING_BATCH);
            uint32_t reaching = bound_batch(lists, term, untested, first, bar, bounds);
            reaching &= ((uint64_t)1 << tm_min(term->stop - first, TM_POSTING_BATCH)) - 1;
            for (; reaching; reaching &= reaching - 1) {
                uint32_t at = __builtin_ctz(reaching), line = lists->lines[first + at];
                if (mask->is_set && !tm_is_allowed(mask, matcher->row, lists->first_column + line)) continue;
                uint64_t *word = &matcher->touched[line / 64], is_new = ~*word >> line % 64 & 1;
                *word |= (uint64_t)1 << line % 64;
                __builtin_prefetch(lists->indptr + line);
                matcher->lines[met] = line, waiting[length] = (survivor){line, bounds[at]};
                met += is_new, length += is_new;
            }
            if (length >= WAITING) bar = score_all(matcher, lists, count, waiting, length, bar), length = 0;
        }
    }
    if (length) score_all(matcher, lists, count, waiting, length, bar);
    while (met--) matcher->touched[matcher->lines[met] / 64] = 0;
    while (count--) ((VALUE *)matcher->weights)[matcher->terms[count].key] = 0;
    return TM_DONE;
}
