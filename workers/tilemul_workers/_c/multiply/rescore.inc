/* The chains of a batch of pairs over one run, for float32 on x86. Each pair has a lane, so both sides are transposed. */
#if defined(FOR_AVX2) || defined(FOR_AVX512)
#include "row_major.h"

/* Gives how many steps it did. */
TARGET static inline __attribute__((always_inline)) int64_t begin_chains_floats(const float *const *queries, const float *const *lines,
                                                                                int64_t count, int differences, float *chains) {
    __m256 sums = _mm256_setzero_ps(), left[4], right[4];
    for (int64_t at = 0; at + 4 <= count; at += 4) {
        tm_load_steps(queries, at, left), tm_load_steps(lines, at, right);
        for (int step = 0; step < 4; step++) {
            if (differences) left[step] = right[step] = left[step] - right[step];
            sums = _mm256_fmadd_ps(left[step], right[step], sums);
        }
    }
    _mm256_storeu_ps(chains, sums);
    return count - count % 4;
}
#else
#define begin_chains_floats(...) 0
#endif
#define begin_chains_doubles(...) 0
