/* Quantized rows against quantized weights. A group's integer sum is exact, and one fused multiply-add takes it to
   the total. The including file defines LANES, HALVES, FMA, PIN, and DOT, which adds four products to each lane.

   Without VNNI, x86's DOT gives 16-bit sums, and WIDEN adds them in pairs. A group of nibbles fits those, at
   16 * 15 * 127, so an 8-bit code is taken as two nibbles. Where DOT wants signed codes, they lose FLIP. */
#include "groups.h"

#ifdef WIDEN
#define SUMS_ARE_SHORT 1
#else
#define SUMS_ARE_SHORT 0
#define WIDEN(sums) (sums)
#endif
#define MOST_HELD 2
#define ROUNDER 0x1.8p23f /* adding it leaves a float whose last bits are the nearest even integer */

TARGET TM_INLINE void quantize_group(const int bits, const int depth, tm_byte_group *to, const float *values, int32_t zero) {
    int32_t largest = 0, sum = 0, rounded[TM_BYTE_GROUP];
    /* Magnitudes are ordered as their bits are, with NaN above infinity. */
    _Pragma("GCC unroll 1") for (int at = 0; at < depth; at++) {
        int32_t size = tm_bits(values[at]) & INT32_MAX;
        largest = size > largest ? size : largest;
    }
    float scale = largest < 0x7f800000 ? tm_float(largest) / 127 : NAN;
    int32_t most = scale > 0 ? 127 : 0; /* a subnormal scale is too coarse to keep the values within 127 */
    _Pragma("GCC unroll 1") for (int at = 0; at < depth; at++) {
        int32_t value = tm_bits(values[at] / scale + ROUNDER) - tm_bits(ROUNDER);
        value = value > most ? most : value;
        sum += rounded[at] = value < -most ? -most : value;
    }
    if (bits == 8) _Pragma("GCC unroll 1") for (int at = 0; at < depth; at++) to->values[at] = rounded[at];
    else _Pragma("GCC unroll 1") for (int at = 0; at < depth / 2; at++)
        to->values[at] = rounded[2 * at], to->values[TM_BYTE_GROUP / 2 + at] = rounded[2 * at + 1];
    to->scale = scale, to->sum = sum, to->rest = ((bits == 8 ? FLIP : 0) - zero) * sum;
}

TARGET static void quantize(tm_byte_group *restrict to, int64_t stride, const float *restrict values, int64_t count, tm_grouping grouping) {
    int64_t depth = tm_byte_group_depth(grouping);
    for (const float *stop = values + count; values < stop; values += depth, to += stride)
        if (depth == TM_BYTE_GROUP) quantize_group(grouping.bits, TM_BYTE_GROUP, to, values, grouping.zero);
        else quantize_group(grouping.bits, 16, to, values, grouping.zero);
}

TARGET TM_INLINE i32v quad_of(const tm_byte_group *row, int number) { return ((const int32_t *)row->values)[number] - (i32v){0}; }

/* The exact sums of one group, for `held` vectors of lines. They still lack the zero points of their own. */
TARGET TM_INLINE void sum_group(const int bits, const int rows, const int held, const char *codes, const tm_byte_group *bytes,
                                int halves, f32v exact[][MOST_HELD]) {
    const int steps = bits / 2; /* in 16 of depth */
    i32v sums[TM_MAX_ROWS][MOST_HELD], highs[TM_MAX_ROWS][MOST_HELD];
    TM_UNROLLED for (int row = 0; row < rows; row++)
        TM_UNROLLED for (int vector = 0; vector < held; vector++)
            sums[row][vector] = (SUMS_ARE_SHORT ? 0 : bytes[row].rest) - (i32v){0}, highs[row][vector] = (i32v){0};
    TM_UNROLLED for (int half = 0; half < 2; half++) {
        if (half == halves) break;
        TM_UNROLLED for (int step = half * steps; step < half * steps + steps; step++) {
            i32v low[MOST_HELD], high[MOST_HELD];
            TM_UNROLLED for (int vector = 0; vector < held; vector++) {
                u32v word = ((const u32v *)(codes + step * TM_STEP_BYTES))[vector];
                low[vector] = (i32v)(bits == 8 && !SUMS_ARE_SHORT ? word ^ FLIP * 0x01010101u : word & 0x0f0f0f0f);
                high[vector] = (i32v)(word >> 4 & 0x0f0f0f0f);
            }
            TM_UNROLLED for (int row = 0; row < rows; row++) {
                TM_UNROLLED for (int vector = 0; vector < held; vector++) {
                    sums[row][vector] = DOT(sums[row][vector], low[vector], quad_of(bytes + row, step));
                    PIN(sums[row][vector]);
                }
                TM_UNROLLED for (int vector = 0; vector < held; vector++)
                    if (bits == 4) {
                        sums[row][vector] = DOT(sums[row][vector], high[vector], quad_of(bytes + row, 4 + step));
                        PIN(sums[row][vector]);
                    } else if (SUMS_ARE_SHORT) {
                        highs[row][vector] = DOT(highs[row][vector], high[vector], quad_of(bytes + row, step));
                        PIN(highs[row][vector]);
                    }
            }
        }
    }
    TM_UNROLLED for (int row = 0; row < rows; row++)
        TM_UNROLLED for (int vector = 0; vector < held; vector++) {
            i32v sum = WIDEN(sums[row][vector]);
            if (SUMS_ARE_SHORT) sum += bytes[row].rest;
            if (SUMS_ARE_SHORT && bits == 8) sum += WIDEN(highs[row][vector]) << 4;
            exact[row][vector] = __builtin_convertvector(sum, f32v);
        }
}

#define EACH_TOTAL(of_lines, ...)                                                  \
    TM_UNROLLED for (int vector = 0; vector < held; vector++) {                    \
        f32v lines = of_lines(&tile, place + vector * LANES);                      \
        TM_UNROLLED for (int row = 0; row < rows; row++) {                         \
            f32v *total = (f32v *)(tile.sums + row * tile.sums_stride + first * 4) + vector; \
            (void)total, __VA_ARGS__;                                              \
        }                                                                          \
    }

/* The totals stay in memory, which leaves the registers to the integer sums. */
TARGET TM_INLINE void group_tile(const int bits, const int rows, const tm_group_tile *given) {
    const tm_group_tile tile = *given;
    const int held = SUMS_ARE_SHORT && bits == 8 && rows > 2 ? 1 : MOST_HELD;
    const int depth = tm_byte_group_depth(tile.grouping), group_bytes = depth * bits / 32 * TM_STEP_BYTES;
    const char *codes = tile.codes + tile.depth * bits / 32 * TM_STEP_BYTES;
    const tm_byte_group *bytes = tile.rows;
    for (int64_t at = tile.depth; at < tile.depth + tile.count; at += depth, bytes += rows, codes += group_bytes) {
        TM_UNROLLED for (int line = 0; line < bits * TM_STEP_BYTES; line += TM_LINE) __builtin_prefetch(codes + TM_CODES_AHEAD + line);
        _Pragma("GCC unroll 1") for (int first = 0; first < TM_GROUP_LINES; first += held * LANES) {
            int64_t place = (at >> tile.grouping.shift) * TM_GROUP_LINES + first;
            f32v exact[TM_MAX_ROWS][MOST_HELD];
            sum_group(bits, rows, held, codes + first * 4, bytes, depth / 16, exact);
            if (tile.zero_points) /* exact too, as all is below 2**24 */
                EACH_TOTAL(zero_points_at, exact[row][vector] = FMA(exact[row][vector], -lines, spread(bytes[row].sum)))
            EACH_TOTAL(scales_at, *total = FMA(*total, exact[row][vector], lines * bytes[row].scale))
            if (tile.offsets) EACH_TOTAL(offsets_at, *total = FMA(*total, spread(bytes[row].sum), lines * bytes[row].scale))
        }
    }
}
