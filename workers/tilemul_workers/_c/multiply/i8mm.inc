/* A run of 8-bit sums with Arm's matrix multiply, which takes two rows against two lines, over 8 of depth. Both sides
   are first interleaved in pairs, and a register tile then sums 8 rows by 8 lines. The including file defines NAME. */
#include "engine.h"

#define ROW_STRIDE TM_NARROW_STRIDE(4)
#define PAIRS 4
#define EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < count; index++)

/* Of each 16 bytes of two rows, the first row's place gets both first halves, and the second's both second halves. */
TM_FOR_NEON_I8MM static void pair_rows(const tm_matrix_run *run) {
    int64_t bytes = 4 * run->steps, padded = tm_round_up(bytes, 16);
    for (char *row = run->rows; row < run->rows + run->row_count * ROW_STRIDE; row += 2 * ROW_STRIDE) {
        for (int64_t at = 0; at < padded; at += 16) {
            int64_t *upper = (int64_t *)(row + at), *lower = (int64_t *)(row + ROW_STRIDE + at);
            int64x2_t one = vld1q_s64(upper), other = vld1q_s64(lower);
            vst1q_s64(upper, vzip1q_s64(one, other)), vst1q_s64(lower, vzip2q_s64(one, other));
        }
    }
}

/* Each two steps of a panel become eight pairs of lines. Zeros pad them to a multiple of four steps. */
TM_FOR_NEON_I8MM static void pair_lines(int32_t *to, const int32_t *panel, int64_t steps) {
    for (int64_t step = 0; step < tm_round_up(steps, 4); step += 2)
        EACH(quarter, 4) {
            int32x4_t early = step < steps ? vld1q_s32(panel + 16 * step + 4 * quarter) : vdupq_n_s32(0);
            int32x4_t late = step + 1 < steps ? vld1q_s32(panel + 16 * (step + 1) + 4 * quarter) : vdupq_n_s32(0);
            vst1q_s32(to, vzip1q_s32(early, late)), vst1q_s32(to + 4, vzip2q_s32(early, late)), to += 8;
        }
}

TM_FOR_NEON_I8MM static void add_tile(const tm_matrix_run *run, const int8_t *rows, const int8_t *lines, char *to, const char *ahead) {
    int32x4_t sums[PAIRS][PAIRS];
    EACH(row, PAIRS) EACH(line, PAIRS) sums[row][line] = vdupq_n_s32(0);
    for (int64_t step = 0; step < run->steps; step += 4, rows += 16, ahead += TM_LINE) {
        __builtin_prefetch(ahead, 0, 2);
        EACH(half, 2) {
            EACH(row, PAIRS) EACH(line, PAIRS)
                sums[row][line] = vmmlaq_s32(sums[row][line], vld1q_s8(rows + (2 * row + half) * ROW_STRIDE), vld1q_s8(lines + 16 * line));
            lines += 2 * TM_LINE;
        }
    }
    EACH(row, 2 * PAIRS) EACH(half, 2) {
        int64x2_t left = vreinterpretq_s64_s32(sums[row / 2][2 * half]), right = vreinterpretq_s64_s32(sums[row / 2][2 * half + 1]);
        int32x4_t own = vreinterpretq_s32_s64(row % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
        int32_t *place = (int32_t *)(to + row * run->sums_stride) + 4 * half;
        vst1q_s32(place, run->has_prior ? vaddq_s32(own, vld1q_s32(place)) : own);
    }
}

TM_FOR_NEON_I8MM void NAME(const tm_matrix_run *run) {
    pair_rows(run);
    for (int64_t panel = 0; panel < run->panel_count; panel++) {
        const char *lines = run->panels + panel * run->panel_bytes;
        pair_lines((int32_t *)run->spare, (const int32_t *)lines, run->steps);
        for (int64_t row = 0, tile = 0; row < run->row_count; row += 2 * PAIRS)
            for (int half = 0; half < 2; half++, tile++) /* four tiles prefetch the next panel */
                add_tile(run, (const int8_t *)run->rows + row * ROW_STRIDE, (const int8_t *)run->spare + half * TM_LINE,
                         run->sums + row * run->sums_stride + panel * TM_LINE + 32 * half,
                         lines + run->panel_bytes + tile % 4 * run->steps * 16);
    }
}
