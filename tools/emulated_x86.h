/* Runs the AVX-512, VNNI and BF16 kernels on a CPU that has only AVX2, through SIMDe.
 *
 * The cross check forces this header into every C file, so the kernels themselves know nothing of it. It
 * checks their logic, and says nothing of their speed or of the code that a compiler makes for real AVX-512.
 * FMA is native here, so float results keep their bits. */
#pragma once
#define TM_PIN(vector) (void)(vector)
#include "tilemul.h"

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#undef TM_FOR_AVX_VNNI
#undef TM_FOR_AVX512
#undef TM_FOR_AVX512_VNNI
#undef TM_FOR_AVX512_BF16
#define TM_FOR_AVX_VNNI TM_FOR_AVX2
#define TM_FOR_AVX512 TM_FOR_AVX2
#define TM_FOR_AVX512_VNNI TM_FOR_AVX2
#define TM_FOR_AVX512_BF16 TM_FOR_AVX2

/* The linker's --wrap sends every call of tm_cpu_features here. */
__attribute__((weak)) uint32_t __wrap_tm_cpu_features(void) {
    return TM_AVX2 | TM_AVX_VNNI | TM_AVX512 | TM_AVX512_VNNI | TM_AVX512_BF16;
}

/* The rest fills the gaps of SIMDe 0.7. */

static inline __m512 emulated_cvtph_ps(__m256i halves) {
    union {
        __m256 parts[2];
        __m512 whole;
    } result = {{_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                 _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))}};
    return result.whole;
}

#undef _mm512_cvtph_ps
#undef _mm512_madd_epi16
#undef _mm256_dpbusd_avx_epi32
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_madd_epi16 simde_mm512_madd_epi16 /* its own alias has the wrong parameters */
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
