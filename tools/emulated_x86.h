/* Runs the AVX-512, VNNI, BF16 and AMX kernels on a CPU that has only AVX2, through SIMDe.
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
    return TM_AVX2 | TM_AVX_VNNI | TM_AVX512 | TM_AVX512_VNNI | TM_AVX512_BF16 | TM_AMX_INT8 | TM_AMX_BF16;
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

/* SIMDe has no AMX. These follow Intel's description of each instruction, and stop at a tile that was not set up. */
#define TM_EMULATES_AMX
static _Thread_local struct {
    uint8_t rows[8];
    uint16_t row_bytes[8];
    union {
        uint8_t bytes[16][64];
        uint16_t halves[16][32];
        int32_t words[16][16];
        float floats[16][16];
    } tiles[8];
} amx;

static inline void tm_amx_release(void) { memset(&amx, 0, sizeof amx); }

static inline void tm_amx_configure(const void *given) {
    const uint8_t *shapes = given;
    if (shapes[0] != 1) __builtin_trap();
    tm_amx_release();
    memcpy(amx.row_bytes, shapes + 16, sizeof amx.row_bytes), memcpy(amx.rows, shapes + 48, sizeof amx.rows);
}

static inline int amx_rows(int tile) { return amx.rows[tile] ? amx.rows[tile] : (__builtin_trap(), 0); }

static inline void tm_amx_zero(int tile) { memset(&amx.tiles[tile], 0, 64 * amx_rows(tile)); }

static inline void tm_amx_load(int tile, const char *at, int64_t stride) {
    for (int row = 0; row < amx_rows(tile); row++) memcpy(amx.tiles[tile].bytes[row], at + row * stride, amx.row_bytes[tile]);
}

static inline void tm_amx_store(int tile, char *at, int64_t stride) {
    for (int row = 0; row < amx_rows(tile); row++) memcpy(at + row * stride, amx.tiles[tile].bytes[row], amx.row_bytes[tile]);
}

#define AMX_EACH(parts)                                      \
    for (int m = 0; m < amx_rows(sums); m++)                 \
        for (int k = 0; k < amx.row_bytes[a] / 4; k++)       \
            for (int n = 0; n < amx.row_bytes[sums] / 4; n++) \
                for (int part = 0; part < parts; part++)

static inline void tm_amx_dpbusd(int sums, int a, int b) {
    AMX_EACH(4) amx.tiles[sums].words[m][n] += amx.tiles[a].bytes[m][4 * k + part] * (int8_t)amx.tiles[b].bytes[k][4 * n + part];
}

static inline float amx_float(uint16_t half) { return (union { uint32_t bits; float value; }){(uint32_t)half << 16}.value; }

static inline void tm_amx_dpbf16ps(int sums, int a, int b) {
    AMX_EACH(2) amx.tiles[sums].floats[m][n] += amx_float(amx.tiles[a].halves[m][2 * k + part]) * amx_float(amx.tiles[b].halves[k][2 * n + part]);
}
