/* The one header that every C file, written or generated, starts with. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "api_bands.h"
#include "api_base.h"
#include "api_layout.h"
#include "api_multiply.h"
#include "api_rows.h"

/* Instruction sets are enabled a function at a time, so that one build runs on every CPU of its kind. */
#if defined(__x86_64__)
#include <immintrin.h>
#define TM_AVX2_SETS "avx2,fma,f16c"
#define TM_AVX512_SETS TM_AVX2_SETS ",avx512f,avx512bw,avx512dq,avx512vl"
#define TM_FOR_AVX2 __attribute__((target(TM_AVX2_SETS)))
#define TM_FOR_AVX_VNNI __attribute__((target(TM_AVX2_SETS ",avxvnni")))
#define TM_FOR_AVX512 __attribute__((target(TM_AVX512_SETS)))
#define TM_FOR_AVX512_VNNI __attribute__((target(TM_AVX512_SETS ",avx512vnni")))
#define TM_FOR_AVX512_BF16 __attribute__((target(TM_AVX512_SETS ",avx512bf16")))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define TM_FOR_NEON
#if defined(__clang__)
#define TM_FOR_NEON_DOT __attribute__((target("dotprod")))
#define TM_FOR_NEON_I8MM __attribute__((target("i8mm")))
#else
#define TM_FOR_NEON_DOT __attribute__((target("arch=armv8.2-a+dotprod")))
#define TM_FOR_NEON_I8MM __attribute__((target("arch=armv8.2-a+i8mm")))
#endif
#endif
#define TM_FOR_PORTABLE

static inline int64_t tm_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tm_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t tm_round_up(int64_t a, int64_t b) { return tm_ceil_div(a, b) * b; }
