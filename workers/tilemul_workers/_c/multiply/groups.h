/* Quantized weights as the wide side. `_engine/groups.py` describes their packed form.

   A panel has 32 lines. Each step holds one 32-bit word of every line, so a vector runs across lines, and each
   line's sum has the same order whatever the vector's width. */
#pragma once
#include "halves.h"

#define TM_GROUP_LINES 32
#define TM_STEP_BYTES (4 * TM_GROUP_LINES)
#define TM_BYTE_GROUP 32         /* a row is quantized in groups of so many values, or of the weights' if shorter */
#define TM_DEQUANTIZED_LINES 192 /* at a time: whole strips of every float32 tile */
#define TM_CHUNK_BYTES (256 << 10) /* of a block's rows that are prepared at a time, unless one run is more */
#define TM_CODES_AHEAD 2048

/* One group of a row as 8-bit integers. Beside 4-bit codes, the even values come first and then the odd ones,
   as the low and the high nibbles do. */
typedef struct {
    int8_t values[TM_BYTE_GROUP];
    float scale, sum;
    int32_t rest; /* what the zero point that all weights share takes off each sum */
} tm_byte_group;

/* Some rows against one panel, over `count` of depth. The panel's pointers are those of its first step. */
typedef struct {
    tm_grouping grouping;
    const char *codes, *scales;
    const int16_t *zero_points;
    const float *offsets;
    int64_t depth, count;
    const void *rows; /* floats, `rows_stride` apart; or byte groups, with those of one depth side by side */
    int64_t rows_stride;
    char *sums;
    int64_t sums_stride;
} tm_group_tile;

typedef void tm_group_function(const tm_group_tile *tile);

/* Each table has the functions for 4 bits, and then for 8. */
struct tm_group_tiles {
    int32_t rows;
    tm_group_function *by_height[2][TM_MAX_ROWS]; /* they add to the sums */
    tm_group_function *dequantize[2];             /* writes two float32 panels in the place of the sums */
    /* Writes every `stride`th byte group, for floats that are padded to whole groups. */
    void (*quantize)(tm_byte_group *to, int64_t stride, const float *values, int64_t count, tm_grouping grouping);
};

static inline int64_t tm_byte_group_depth(tm_grouping grouping) { return grouping.shift < 5 ? 16 : TM_BYTE_GROUP; }

#define TM_UNROLLED _Pragma("GCC unroll 16")

#ifdef LANES /* what the tiles of both kinds share */
/* These take the place of a vector's first line among all the panel's groups. */
TARGET TM_INLINE f32v scales_at(const tm_group_tile *tile, int64_t at) {
    return tile->grouping.has_half_scales ? HALVES(tile->scales + 2 * at) : *(const f32v *)(tile->scales + 4 * at);
}

TARGET TM_INLINE f32v zero_points_at(const tm_group_tile *tile, int64_t at) {
    return __builtin_convertvector(__builtin_convertvector(*(const i16h *)(tile->zero_points + at), i32v), f32v);
}

TARGET TM_INLINE f32v offsets_at(const tm_group_tile *tile, int64_t at) { return *(const f32v *)(tile->offsets + at); }

TARGET TM_INLINE f32v spread(float value) { return value - (f32v){0}; }
#endif
