/* A run of 8-bit or bfloat16 sums on Intel's matrix unit. Sixteen steps of a panel are one of its tiles as they lie.
   Four tiles of sums take two tiles of rows against two panels. The including file defines NAME and MULTIPLY. */
#include "engine.h"

#ifndef TM_EMULATES_AMX /* The compilers' own intrinsics do not all say which memory they read. */
#define tm_amx_configure(shapes) __asm__ volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory")
#define tm_amx_release() __asm__ volatile("tilerelease")
#define tm_amx_zero(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define tm_amx_load(tile, at, stride) __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(at), "r"((int64_t)(stride)) : "memory")
#define tm_amx_store(tile, at, stride) __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(at), "r"((int64_t)(stride)) : "memory")
#define tm_amx_dpbusd(sums, a, b) __asm__ volatile("tdpbusd %%tmm" #b ", %%tmm" #a ", %%tmm" #sums : :)
#define tm_amx_dpbf16ps(sums, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sums : :)
#endif

#define EDGE 16 /* a tile's rows, and the steps or the sums in each */
#define TILE_BYTES (EDGE * TM_LINE)
#define ROW_STRIDE TM_NARROW_STRIDE(4)

static const struct {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} shapes __attribute__((aligned(TM_LINE))) = {1, 0, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

typedef struct {
    const char *panels[2];
    const char *last; /* each panel's last tile, padded with zeros, if it is not whole */
    const char *ahead;
    int64_t ahead_lines; /* of each of the next two panels, to prefetch for each tile of depth */
} strip;

#define EACH_SUM(act)                                                                  \
    do {                                                                               \
        act(0, sums);                                                                  \
        if (is_wide) act(1, sums + TM_LINE);                                           \
        if (is_tall) act(2, sums + EDGE * run->sums_stride);                           \
        if (is_tall && is_wide) act(3, sums + EDGE * run->sums_stride + TM_LINE);      \
    } while (0)
#define ZERO(tile, at) tm_amx_zero(tile)
#define LOAD(tile, at) tm_amx_load(tile, at, run->sums_stride)
#define STORE(tile, at) tm_amx_store(tile, at, run->sums_stride)

static inline void add_tiles(const tm_matrix_run *run, strip *own, const char *rows, char *sums, int is_tall, int is_wide) {
    if (run->has_prior) EACH_SUM(LOAD);
    else EACH_SUM(ZERO);
    for (int64_t step = 0; step < run->steps; step += EDGE, rows += TM_LINE) {
        int is_whole = step + EDGE <= run->steps;
        tm_amx_load(4, rows, ROW_STRIDE);
        tm_amx_load(6, is_whole ? own->panels[0] + step * TM_LINE : own->last, TM_LINE);
        MULTIPLY(0, 4, 6);
        if (is_wide) {
            tm_amx_load(7, is_whole ? own->panels[1] + step * TM_LINE : own->last + TILE_BYTES, TM_LINE);
            MULTIPLY(1, 4, 7);
        }
        if (is_tall) {
            tm_amx_load(5, rows + EDGE * ROW_STRIDE, ROW_STRIDE);
            MULTIPLY(2, 5, 6);
            if (is_wide) MULTIPLY(3, 5, 7);
        }
        for (int64_t line = 0; line < own->ahead_lines; line++, own->ahead += TM_LINE)
            __builtin_prefetch(own->ahead, 0, 2), __builtin_prefetch(own->ahead + run->panel_bytes, 0, 2);
    }
    EACH_SUM(STORE);
}

void NAME(const tm_matrix_run *run) {
    int64_t whole = run->steps / EDGE * EDGE, rest = run->steps - whole;
    memset(run->spare, 0, rest ? 2 * TILE_BYTES : 0);
    for (int64_t row = 0; row < run->row_count && rest; row++) memset(run->rows + row * ROW_STRIDE + 4 * run->steps, 0, 4 * (EDGE - rest));
    tm_amx_configure(&shapes);
    for (int64_t panel = 0; panel < run->panel_count; panel += 2) {
        const char *first = run->panels + panel * run->panel_bytes;
        int is_wide = panel + 1 < run->panel_count;
        strip own = {{first, first + run->panel_bytes}, run->spare, first + 2 * run->panel_bytes,
                     tm_ceil_div(EDGE, tm_ceil_div(run->row_count, 2 * EDGE))};
        for (int index = 0; index <= is_wide; index++)
            memcpy(run->spare + index * TILE_BYTES, own.panels[index] + whole * TM_LINE, rest * TM_LINE);
        for (int64_t row = 0; row < run->row_count; row += 2 * EDGE)
            add_tiles(run, &own, run->rows + row * ROW_STRIDE, run->sums + row * run->sums_stride + panel * TM_LINE,
                      row + EDGE < run->row_count, is_wide);
    }
    tm_amx_release();
}
