/* The 16-bit floats in integer arithmetic. Selects stand in for branches, so that loops vectorize. */
#pragma once
#include "engine.h"

#define TM_INLINE static inline __attribute__((always_inline))

TM_INLINE uint32_t tm_bits(float value) {
    return (union { float value; uint32_t bits; }){.value = value}.bits;
}

TM_INLINE float tm_float(uint32_t bits) {
    return (union { uint32_t bits; float value; }){.bits = bits}.value;
}

TM_INLINE float tm_from_bfloat16(uint16_t half) { return tm_float((uint32_t)half << 16); }

TM_INLINE float tm_from_float16(uint16_t half) {
    int32_t magnitude = half & 0x7fff;
    uint32_t rebiased = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
    uint32_t subnormal = tm_bits((float)magnitude * 0x1p-24f);
    return tm_float((uint32_t)(half & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : rebiased));
}

TM_INLINE uint16_t tm_to_bfloat16(float value) {
    uint32_t bits = tm_bits(value);
    return (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

TM_INLINE uint16_t tm_to_float16(float value) {
    uint32_t bits = tm_bits(value), magnitude = bits & 0x7fffffff;
    /* Adding one half leaves a float whose last place is float16's smallest step, rounded to even. */
    uint32_t subnormal = tm_bits(tm_float(magnitude) + 0.5f) - tm_bits(0.5f);
    uint32_t half = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    half = magnitude < 113 << 23 ? subnormal : half;
    half = magnitude >= 143 << 23 ? 0x7c00 : half;
    half = magnitude > 255 << 23 ? 0x7e00 : half;
    return (bits >> 16 & 0x8000) | half;
}

/* Rounds to odd, so that a second rounding to 16 bits gives what a single one would. */
TM_INLINE float tm_to_odd_float(double value) {
    float nearest = (float)value;
    uint32_t toward_zero = tm_bits(nearest) - (fabs((double)nearest) > fabs(value));
    return tm_float(toward_zero | (nearest < value || nearest > value));
}
