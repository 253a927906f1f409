/* The plain C loops of one family. Its generated file defines TARGET and LOOPS, and includes this. */
#include "prepare.inc"
#include "rescore.inc"

#define EACH(...) for (int64_t at = 0; at < count; at++) { __VA_ARGS__; }

/* Runs a statement for each column of `span`, with `value` read from a channel. Two loops, so both vectorize. */
#define EACH_WITH(type, value, channel, ...)                                                         \
    do {                                                                                             \
        const type *values = (const type *)(channel).values + span.row * (channel).by_row;           \
        if ((channel).by_column) { EACH(type value = values[span.column + at]; __VA_ARGS__) }        \
        else { type value = *values; EACH(__VA_ARGS__) }                                             \
    } while (0)

#define REAL float
#define OF_REAL(name) name##_floats
#define REAL_FMA __builtin_fmaf
#define REAL_NAMED(name) __builtin_##name##f
#define TO_FLOAT(value) (value)
#include "loops_float.inc"

#define REAL double
#define OF_REAL(name) name##_doubles
#define REAL_FMA __builtin_fma
#define REAL_NAMED(name) __builtin_##name
#define TO_FLOAT tm_to_odd_float
#include "loops_float.inc"

#include "loops_integer.inc"

#include "excess.inc"
#include "lanes.inc"
#include "screen.inc"

TARGET static int32_t finish(const tm_epilogue *epilogue, int32_t type, const tm_span *given, void *sums, void *spare, void *to) {
    tm_span span = *given;
    if (epilogue->integer_sums) return finish_integers(epilogue, type, span, sums, spare, to);
    if (type == TM_FLOAT32) finish_floats(epilogue, span, sums, to);
    else finish_doubles(epilogue, span, sums, to);
    return TM_DONE;
}

/* Nearly every chunk has no hit, which one vector comparison shows. */
#define CHUNK 32
#define FILTER_BY(type, read, reaches)                                                                \
    for (int64_t start = 0; start < count; start += CHUNK) {                                        \
        const type *chunk = (const type *)values + start;                                           \
        int32_t any = start + CHUNK > count;                                                                         \
        if (!any) {                                                                                 \
            _Pragma("GCC unroll 1") for (int at = 0; at < CHUNK; at++) any |= read(chunk[at]) reaches read(limit); \
        }                                                                                           \
        for (int at = 0; any && at < tm_min(CHUNK, count - start); at++) {               \
            hits[found] = start + at;                                                               \
            found += read(chunk[at]) reaches read(limit);                                           \
        }                                                                                           \
    }
#define FILTER(name, type, read)                                                                    \
    case name: {                                                                                    \
        type limit;                                                                                 \
        memcpy(&limit, &cutoff, sizeof limit);                                                         \
        if (largest) { FILTER_BY(type, read, >=) } else { FILTER_BY(type, read, <=) }               \
        break;                                                                                      \
    }

TARGET static int64_t filter_floats(int32_t largest, const float *values, int64_t count, uint32_t cutoff, int32_t *hits) {
    int64_t found = 0, start = 0;
    floats limits = tm_float(cutoff) - (floats){0};
    for (; start + 64 <= count; start += 64) {
        uint64_t bits = 0;
        for (int at = 0; at < 64; at += LANES) {
            floats own = *(const floats *)(values + start + at);
            bits |= (uint64_t)(largest ? BITS_AT_LEAST(own, limits) : BITS_AT_LEAST(limits, own)) << at;
        }
        found += list_bits(bits, start, hits + found);
    }
    for (; start < count; start++) {
        hits[found] = start;
        found += largest ? values[start] >= limits[0] : values[start] <= limits[0];
    }
    return found;
}

TARGET static int64_t filter(int32_t type, int32_t largest, const void *values, int64_t count, uint64_t cutoff, int32_t *hits) {
    if (type == TM_FLOAT32) return filter_floats(largest, values, count, cutoff, hits);
    int64_t found = 0;
    switch (type) {
        FILTER(TM_FLOAT16, uint16_t, tm_from_float16)
        FILTER(TM_BFLOAT16, uint16_t, tm_from_bfloat16)
        FILTER(TM_FLOAT64, double, )
        FILTER(TM_INT8, int8_t, )
        FILTER(TM_UINT8, uint8_t, )
        FILTER(TM_INT16, int16_t, )
        FILTER(TM_UINT16, uint16_t, )
        FILTER(TM_INT32, int32_t, )
        FILTER(TM_UINT32, uint32_t, )
        FILTER(TM_INT64, int64_t, )
        FILTER(TM_UINT64, uint64_t, )
    }
    return found;
}

TARGET static void bound(int32_t type, const tm_weights *query, const tm_copies *lines, int64_t count, const int32_t *sums,
                         void *to) {
    if (type == TM_FLOAT32) bound_floats(*query, *lines, count, sums, to);
    else bound_doubles(*query, *lines, count, sums, to);
}

TARGET static void rescore(const tm_job *job, const tm_pair *pairs, void *to) {
    (job->narrow_type == TM_FLOAT32 ? rescore_floats : rescore_doubles)(job, pairs, to);
}

TARGET static int32_t take_roots(int32_t type, void *sums, int64_t count) {
    return type == TM_FLOAT32 ? take_roots_floats(sums, count) : take_roots_doubles(sums, count);
}

TARGET static void sum_across(const tm_job *job, const char *row, const char *lines, int64_t count, void *sums, void *spare) {
    if (job->narrow_type == TM_FLOAT32) sum_across_floats(job, row, lines, count, sums, spare);
    else sum_across_doubles(job, row, lines, count, sums, spare);
}

TARGET static int32_t dot(const int16_t *words, const int8_t *bytes, int64_t count) {
    int32_t sum = 0;
    EACH(sum += words[at] * bytes[at])
    return sum;
}

TARGET static void add_scaled(float *restrict to, const float *restrict values, float scale, int64_t count) {
    EACH(to[at] += scale * values[at])
}

TARGET static void add(int32_t type, void *restrict to, const void *restrict values, int64_t count) {
    if (type == TM_FLOAT32) EACH(((float *)to)[at] += ((const float *)values)[at])
    else EACH(((double *)to)[at] += ((const double *)values)[at])
}

const tm_loops LOOPS = {
    finish, filter, bound, prepare_screen, screen, rescore, take_roots, sum_across, dot, add_scaled, add, count_excess, take_excess, add_excess,
};
