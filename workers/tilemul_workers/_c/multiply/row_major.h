/* While some row-major lines are packed and summed, the next are prefetched. The two steps share that work as they
   share the time, so that memory never stands idle. */
#pragma once
#include "engine.h"

/* The register tiles' part, which is the start of those lines. Packing takes about as long as summing 12 rows.
   Tiles of under four rows may span so many panels that they prefetch nothing. */
static inline int64_t tm_tiles_share(int64_t bytes, int64_t rows) {
    return rows < 4 ? 0 : bytes * rows / (rows + 12) / TM_LINE * TM_LINE;
}

/* Sums as many of a block's first columns as it can without packing their lines, and gives their number. */
int64_t tm_sum_in_registers(const tm_thread *thread, const tm_block *block, const char *lines);

#if defined(__x86_64__)
/* Transposes four words of each of eight lines into four steps. */
TM_FOR_AVX2 static inline __attribute__((always_inline)) void tm_load_steps(const float *const *lines, int64_t at, __m256 *steps) {
    __m256 rows[4];
    for (int line = 0; line < 4; line++)
        rows[line] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(lines[line] + at)), _mm_loadu_ps(lines[line + 4] + at), 1);
    __m256 low[] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
    __m256 high[] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
    steps[0] = _mm256_shuffle_ps(low[0], low[1], 0x44), steps[1] = _mm256_shuffle_ps(low[0], low[1], 0xee);
    steps[2] = _mm256_shuffle_ps(high[0], high[1], 0x44), steps[3] = _mm256_shuffle_ps(high[0], high[1], 0xee);
}
#endif
