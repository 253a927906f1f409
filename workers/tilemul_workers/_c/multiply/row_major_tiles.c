/* With few rows, packing row-major lines would take as long as summing them. So on x86 float32 lines are transposed in
   registers, four values of each at a time, and never stored. */
#include "row_major.h"

#if defined(__x86_64__)

#define UNROLLED _Pragma("GCC unroll 16")

typedef struct {
    const float *narrow, *lines;
    int64_t depth;
    const char *ahead;
    int64_t ahead_step; /* for each value of depth */
    char *sums;
    int64_t sums_stride, rows; /* any further rows of the tile are padding */
} row_tile;

typedef struct {
    void (*run)(int rows, row_tile tile);
    int most_rows, most_tiles; /* each tile turns the lines again. With more, packing them once is faster */
} row_tiles;

#define TWO_QUADS(at, stride) _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(at)), _mm_loadu_ps((at) + (stride)), 1)

#define TARGET TM_FOR_AVX2
#define NAMED(name) avx2_##name
#define VECTOR __m256
#define OP(name) _mm256_##name##_ps
#define MOST_ROWS 4
#define MOST_TILES 3
#define QUADS TWO_QUADS
#include "row_major_tiles.inc"

#define WITH_QUAD(vector, at, place) _mm512_insertf32x4(vector, _mm_loadu_ps(at), place)
#define TARGET TM_FOR_AVX512
#define NAMED(name) avx512_##name
#define VECTOR __m512
#define OP(name) _mm512_##name##_ps
#define MOST_ROWS 16
#define MOST_TILES 2
#define QUADS(at, stride) WITH_QUAD(WITH_QUAD(_mm512_castps256_ps512(TWO_QUADS(at, stride)), (at) + 2 * (stride), 2), (at) + 3 * (stride), 3)
#include "row_major_tiles.inc"

/* The height of the tile that takes the first of so many rows. */
static int64_t tile_rows(row_tiles family, int64_t rows) {
    int64_t height = 1;
    while (height < tm_min(rows, family.most_rows)) height *= 2;
    return height;
}

/* Each tile's rows, as depth by rows, one tile after another. */
static void interleave_rows(const tm_thread *thread, const tm_block *block, row_tiles family, float *to) {
    const tm_job *job = thread->job;
    for (int64_t first = 0, rows; first < block->rows; first += rows, to += rows * job->depth) {
        rows = tile_rows(family, block->rows - first);
        for (int64_t row = 0; row < rows; row++) {
            const char *from = job->narrow + (block->row + tm_min(first + row, block->rows - 1)) * job->narrow_stride;
            for (int64_t at = 0; at < job->depth; at++) to[at * rows + row] = ((const float *)from)[at];
        }
    }
}

int64_t tm_sum_in_registers(const tm_thread *thread, const tm_block *block, const char *lines) {
    const tm_job *job = thread->job;
    row_tiles family = job->features & TM_AVX512 ? avx512_family : avx2_family;
    int is_plain = job->narrow_type == TM_FLOAT32 && job->kernel->sums_type == TM_FLOAT32 && job->kernel->wide_type == TM_FLOAT32;
    if (!(job->features & TM_AVX2) || !is_plain || job->differences || job->depth_stride || job->depth % 4) return 0;
    int64_t tiles = tm_ceil_div(block->rows, family.most_rows);
    if (tiles > family.most_tiles || tiles * family.most_rows > job->row_major_lines) return 0;
    int64_t columns = block->columns / 16 * 16, panel_bytes = 16 * job->depth * sizeof(float);
    interleave_rows(thread, block, family, (float *)thread->panels);
    for (int64_t column = 0; column < columns; column += 16, lines += panel_bytes) {
        row_tile tile = {(float *)thread->panels, (const float *)lines, job->depth, lines + panel_bytes, tm_ceil_div(TM_LINE, tiles),
                         thread->sums + column * sizeof(float), thread->sums_stride, block->rows};
        for (int64_t rows; tile.rows > 0; tile.rows -= rows) {
            family.run(rows = tile_rows(family, tile.rows), tile);
            tile.narrow += rows * job->depth, tile.ahead += tile.ahead_step * job->depth, tile.sums += rows * tile.sums_stride;
        }
    }
    return columns;
}

#else

int64_t tm_sum_in_registers(const tm_thread *thread, const tm_block *block, const char *lines) { return 0; }

#endif
