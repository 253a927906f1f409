/* Elementary functions, made of operations that IEEE 754 defines to the bit. The C library's differ between systems.
 *
 * None branches, so a loop over one vectorizes, and its tail computes the same. */
#pragma once
#include "rows.h"

#define POLYNOMIAL(type, fma, x, ...)                                                        \
    ({                                                                                       \
        const type terms[] = {__VA_ARGS__}; /* highest power first */                        \
        type total = terms[0];                                                               \
        _Pragma("GCC unroll 16") for (size_t at = 1; at < sizeof terms / sizeof *terms; at++) \
            total = fma(total, x, terms[at]);                                                \
        total;                                                                               \
    })
#define FLOAT_POLYNOMIAL(...) POLYNOMIAL(float, __builtin_fmaf, __VA_ARGS__)
#define DOUBLE_POLYNOMIAL(...) POLYNOMIAL(double, __builtin_fma, __VA_ARGS__)
#define BITS_AS(type, from, value) ((union { from in; type out; }){value}.out)

/* Adding one of these rounds a small number to an integer, which is then in the sum's low bits. */
#define FLOAT_ROUNDER 0x1.8p23f
#define DOUBLE_ROUNDER 0x1.8p52

TM_INLINE float float_power_of_two(int32_t exponent) { return BITS_AS(float, uint32_t, (uint32_t)(exponent + 127) << 23); }

TM_INLINE float exp_of(float x) {
    int vanishes = x < -104.0f; /* such as a masked score, whose underflow would be slow on some CPUs */
    float within = vanishes ? 0.0f : x > 89.0f ? 89.0f : x;
    float shifted = __builtin_fmaf(within, 1.44269502f, FLOAT_ROUNDER), whole = shifted - FLOAT_ROUNDER;
    int32_t exponent = (int32_t)(BITS_AS(uint32_t, float, shifted) - BITS_AS(uint32_t, float, FLOAT_ROUNDER));
    float rest = __builtin_fmaf(whole, 1.90465421e-9f, __builtin_fmaf(whole, -0.693147182f, within));
    float fraction = FLOAT_POLYNOMIAL(rest, 0.00139262038f, 0.00836319476f, 0.0416665561f, 0.166665763f, 0.5f, 1.0f, 1.0f);
    float result = fraction * float_power_of_two(exponent >> 1) * float_power_of_two(exponent - (exponent >> 1));
    return vanishes ? 0.0f : result;
}

TM_INLINE float sigmoid_of(float x) { return 1.0f / (1.0f + exp_of(-x)); }
TM_INLINE float silu_of(float x) { return x / (1.0f + exp_of(-x)); }
TM_INLINE float sqrt_of(float x) { return __builtin_sqrtf(x); }
TM_INLINE float rsqrt_of(float x) { return 1.0f / __builtin_sqrtf(x); }

TM_INLINE float tanh_of(float x) {
    float size = __builtin_fabsf(x), square = x * x;
    float near = size * FLOAT_POLYNOMIAL(square, -0.00566098467f, 0.020591585f, -0.0537211448f, 0.133311272f, -0.333332598f, 1.0f);
    return __builtin_copysignf(size < 0.62f ? near : 1.0f - 2.0f / (exp_of(size + size) + 1.0f), x);
}

/* erfc(size), where `square` is its square. */
TM_INLINE float erfc_of(float size, float square) {
    float u = 2.0f / (2.0f + size);
    return exp_of(-square) * u *
           FLOAT_POLYNOMIAL(u, 0.017716771f, -0.151080236f, 0.490080595f, -0.745429397f, 0.478536069f, -0.125966966f, 0.233993873f,
                            0.237074077f, 0.283017546f, 0.282057643f);
}

TM_INLINE float erf_of(float x) {
    float size = __builtin_fabsf(x), square = x * x;
    float near = size * FLOAT_POLYNOMIAL(square, 7.87587487e-5f, -0.00080168643f, 0.00518908724f, -0.0268542115f, 0.112835944f,
                                         -0.37612626f, 1.12837911f);
    return __builtin_copysignf(size < 1.0f ? near : 1.0f - erfc_of(size, square), x);
}

TM_INLINE float gelu_of(float x) {
    float tail = 0.5f * erfc_of(__builtin_fabsf(x) * 0.707106769f, 0.5f * x * x);
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

/* (1 + tanh(y)) / 2 is sigmoid(2y). */
TM_INLINE float gelu_tanh_of(float x) { return x / (1.0f + exp_of(x * __builtin_fmaf(x * x, -0.0713548139f, -1.59576917f))); }

/* The rest are seldom hot, and models round their results to buckets or multiply them by positions. So they work in doubles. */

TM_INLINE double wide_log(float x) {
    uint64_t bits = BITS_AS(uint64_t, double, x), one = BITS_AS(uint64_t, double, 1.0);
    uint64_t biased = (bits + one - BITS_AS(uint64_t, double, M_SQRT1_2)) >> 52;
    double exponent = BITS_AS(double, uint64_t, BITS_AS(uint64_t, double, 0x1p52) | biased) - (0x1p52 + 1023);
    double fraction = BITS_AS(double, uint64_t, bits + one - (biased << 52)); /* within a factor of sqrt(2) of 1 */
    double ratio = (fraction - 1) / (fraction + 1), square = ratio * ratio;
    double series = DOUBLE_POLYNOMIAL(square, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 2. / 5, 2. / 3, 2.);
    double result = __builtin_fma(exponent, M_LN2, ratio * series), wide = x;
    return wide == 0 ? -INFINITY : wide == INFINITY ? INFINITY : wide > 0 ? result : NAN;
}

/* Right wherever the result is in float's range. */
TM_INLINE double wide_exp(double x) {
    double within = x < -200 ? -200 : x > 200 ? 200 : x;
    double shifted = __builtin_fma(within, M_LOG2E, DOUBLE_ROUNDER);
    double rest = __builtin_fma(shifted - DOUBLE_ROUNDER, -M_LN2, within);
    return BITS_AS(double, uint64_t, (BITS_AS(uint64_t, double, shifted) + 1023) << 52) *
           DOUBLE_POLYNOMIAL(rest, 1. / 39916800, 1. / 3628800, 1. / 362880, 1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6,
                             1. / 2, 1., 1.);
}

TM_INLINE float log_of(float x) { return (float)wide_log(x); }

/* With the special cases of C's pow. */
TM_INLINE float power_of(float base, float exponent) {
    float size = __builtin_fabsf(base), half = 0.5f * exponent;
    float result = (float)wide_exp(exponent * wide_log(size));
    int is_whole = __builtin_rintf(exponent) == exponent, is_odd = is_whole & (__builtin_rintf(half) != half);
    result = (size == 1.0f) & ((base > 0.0f) | (exponent == exponent)) ? 1.0f : result;
    result = is_odd ? __builtin_copysignf(result, base) : result;
    result = ((base < 0.0f) & (size != INFINITY) & !is_whole) ? NAN : result;
    return exponent == 0.0f ? 1.0f : result;
}

/* An angle in turns, from -1/2 to 1/2. The pieces of 1 / 2 pi are so short that each product is exact, for any float. */
TM_INLINE double turns_of(float angle) {
    const double pieces[] = {0x1.45f306cp-3,   0x1.c9c882ap-31,   0x1.4fe13a8p-61, 0x1.f47d4d3p-88,
                             0x1.dc0db62p-118, 0x1.2b32788p-147, 0x1.c820ffp-177};
    double turns = 0;
#pragma GCC unroll 7
    for (int at = 0; at < 7; at++) {
        double part = angle * pieces[at];
        turns += part - __builtin_rint(part);
    }
    return turns - __builtin_rint(turns);
}

/* The sine of up to a quarter turn, either way. */
TM_INLINE float sine_of_turns(double turns) {
    double angle = turns * (2 * M_PI), square = angle * angle;
    return (float)(angle * DOUBLE_POLYNOMIAL(square, 1. / 355687428096000, -1. / 1307674368000, 1. / 6227020800, -1. / 39916800,
                                             1. / 362880, -1. / 5040, 1. / 120, -1. / 6, 1.));
}

TM_INLINE float sin_of(float x) {
    double turns = turns_of(x);
    return sine_of_turns(__builtin_fabs(turns) > 0.25 ? __builtin_copysign(0.5, turns) - turns : turns);
}

TM_INLINE float cos_of(float x) { return sine_of_turns(0.25 - __builtin_fabs(turns_of(x))); }
