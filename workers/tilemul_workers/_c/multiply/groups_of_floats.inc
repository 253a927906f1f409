/* Float rows against quantized weights. Each weight is made in a register, as fma(scale, code - zero, offset), and
   then enters the same chain as in a float32 tile. The including file defines LANES, HALVES, FMA and PIN. */
#include "groups.h"

#define MOST_HELD 4

/* A code becomes a float without a conversion: the bits around it are replaced by those of a power of two whose
   units lie just there. Subtracting that power along with the zero point is exact. Two neighbours are taken
   where they lie, before the word must shift. */
#define POWER(bits, place) ((float)(1 << (23 - (bits) * (place))))

typedef struct {
    f32v scale, offset, zero[2];
} group;

TARGET TM_INLINE group group_at(const int bits, const tm_group_tile *tile, int64_t at) {
    f32v zero = spread(tile->grouping.zero);
    if (tile->zero_points) zero += zero_points_at(tile, at);
    f32v offset = tile->offsets ? offsets_at(tile, at) : (f32v){0};
    return (group){scales_at(tile, at), offset, {zero + POWER(bits, 0), zero + POWER(bits, 1)}};
}

TARGET TM_INLINE f32v weights_of(const int bits, const group *group, u32v word, const int place) {
    u32v codes = (word & ((1u << bits) - 1) << bits * place) | tm_bits(POWER(bits, place));
    return FMA(group->offset, group->scale, (f32v)codes - group->zero[place]);
}

/* Adds one index of depth to the rows' sums. With no rows, it writes the weights out. */
TARGET TM_INLINE void take(const int rows, const tm_group_tile *tile, int64_t at, int line, f32v weights, f32v *sums) {
    if (!rows) *(f32v *)(tile->sums + line / 16 * tile->sums_stride + at * TM_LINE + line % 16 * 4) = weights;
    TM_UNROLLED for (int row = 0; row < rows; row++) {
        sums[row] = FMA(sums[row], spread(((const float *)tile->rows)[row * tile->rows_stride + at]), weights);
        PIN(sums[row]);
    }
}

/* One run of depth, for `held` vectors of lines from the `first`. */
TARGET TM_INLINE void add_run(const int bits, const int rows, const int held, const tm_group_tile *tile, int first,
                              int64_t at, int64_t stop) {
    const int in_word = 32 / bits, shift = tile->grouping.shift;
    const char *codes = tile->codes + (tile->depth + at) / in_word * TM_STEP_BYTES + first * 4;
    f32v sums[MOST_HELD][TM_MAX_ROWS];
    TM_UNROLLED for (int vector = 0; vector < held; vector++)
        TM_UNROLLED for (int row = 0; row < rows; row++) sums[vector][row] = (f32v){0};
    while (at < stop) {
        int64_t number = (tile->depth + at) >> shift, group_stop = tm_min(stop, ((number + 1) << shift) - tile->depth);
        group groups[MOST_HELD];
        TM_UNROLLED for (int vector = 0; vector < held; vector++)
            groups[vector] = group_at(bits, tile, number * TM_GROUP_LINES + first + vector * LANES);
        _Pragma("GCC unroll 1") for (; at + in_word <= group_stop; at += in_word, codes += TM_STEP_BYTES) {
            __builtin_prefetch(codes + TM_CODES_AHEAD), __builtin_prefetch(codes + TM_CODES_AHEAD + TM_LINE);
            TM_UNROLLED for (int code = 0; code < in_word; code++)
                TM_UNROLLED for (int vector = 0; vector < held; vector++) {
                    u32v word = ((const u32v *)codes)[vector] >> bits * (code & ~1);
                    take(rows, tile, at + code, first + vector * LANES, weights_of(bits, &groups[vector], word, code & 1), sums[vector]);
                }
        }
        _Pragma("GCC unroll 1") for (int code = 0; at < group_stop; at++, code++) /* the last word of a line */
            TM_UNROLLED for (int vector = 0; vector < held; vector++) {
                u32v word = ((const u32v *)codes)[vector] >> bits * code;
                take(rows, tile, at, first + vector * LANES, weights_of(bits, &groups[vector], word, 0), sums[vector]);
            }
    }
    TM_UNROLLED for (int row = 0; row < rows; row++)
        TM_UNROLLED for (int vector = 0; vector < held; vector++)
            ((f32v *)(tile->sums + row * tile->sums_stride + first * 4))[vector] += sums[vector][row];
}

TARGET TM_INLINE void group_tile(const int bits, const int rows, const tm_group_tile *given) {
    const tm_group_tile tile = *given;
    const int held = rows == 1 && LANES == 4 ? MOST_HELD : 2; /* x86 would spill with more */
    for (int64_t at = 0; at < tile.count; at += TM_RUN)
        _Pragma("GCC unroll 1") for (int first = 0; first < TM_GROUP_LINES; first += held * LANES)
            add_run(bits, rows, held, &tile, first, at, tm_min(at + TM_RUN, tile.count));
}
