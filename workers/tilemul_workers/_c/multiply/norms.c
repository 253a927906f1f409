/* What a cosine needs of each line: its inverse norm, and its cosine with itself. See `_operands/norms.py`. */
#include "engine.h"

#define LANES 8 /* a line's sum is one chain of additions, so only several lines keep a core busy */
#define GROUP_DEPTH 65536
#define INLINED static inline __attribute__((always_inline))

#define REAL float
#define OF_REAL(name) name##_floats
#define REAL_FMA __builtin_fmaf
#include "norms.inc"

#define REAL double
#define OF_REAL(name) name##_doubles
#define REAL_FMA __builtin_fma
#include "norms.inc"

INLINED int32_t measure(const tm_measuring *job) {
    if (job->type == TM_FLOAT32) return job->line_of ? measure_entries_floats(job) : measure_lines_floats(job);
    return job->line_of ? measure_entries_doubles(job) : measure_lines_doubles(job);
}

#if defined(__x86_64__)
TM_FOR_AVX2 static int32_t measure_with_avx2(const tm_measuring *job) { return measure(job); }
#endif

int32_t tm_measure(const tm_measuring *job) {
#if defined(__x86_64__)
    if (job->features & TM_AVX2) return measure_with_avx2(job);
#endif
    return measure(job);
}
