/* One block's sums against quantized weights.

   Quantized rows, and a few float ones, meet the codes in registers: the rows are prepared a chunk of depth at a
   time, and each panel passes over them as one long stream. For more float rows, or other sums than float32 dot
   products, `dense.c` has the weights written out as float32 panels, a run at a time. */
#include "groups.h"

#define RUN_BYTES (TM_RUN * sizeof(float)) /* of a prepared row, in either form */

/* A tile for the panel that begins this many lines into the block. */
static tm_group_tile tile_at(const tm_job *job, const tm_block *block, int64_t line, int64_t depth, int64_t count) {
    const tm_shard *shard = &job->shards[block->shard];
    tm_grouping grouping = job->grouping;
    int64_t first = block->line + line, at = first * (((job->depth - 1) >> grouping.shift) + 1);
    return (tm_group_tile){
        .grouping = grouping,
        .codes = shard->panels + first * tm_round_up(job->depth, TM_BYTE_GROUP) * grouping.bits / 8,
        .scales = shard->scales + at * (grouping.has_half_scales ? 2 : 4),
        .zero_points = shard->zero_points ? shard->zero_points + at : NULL,
        .offsets = shard->offsets ? shard->offsets + at : NULL,
        .depth = depth,
        .count = count,
    };
}

void tm_dequantize(const tm_thread *thread, const tm_block *block, int64_t depth, int64_t count) {
    const tm_job *job = thread->job;
    for (int64_t line = 0; line < block->columns; line += TM_GROUP_LINES) {
        tm_group_tile tile = tile_at(job, block, line, depth, count);
        tile.sums = thread->panels + line * count * sizeof(float), tile.sums_stride = count * TM_LINE;
        job->kernel->groups->dequantize[job->grouping.bits == 8](&tile);
    }
}

static void sum_as_floats(const tm_thread *thread, const tm_block *block) {
    for (int64_t line = 0; line < block->columns; line += TM_DEQUANTIZED_LINES) {
        tm_thread own = *thread;
        tm_block part = *block;
        part.line += line, part.column += line, part.columns = tm_min(TM_DEQUANTIZED_LINES, block->columns - line);
        own.sums += line * tm_type_bytes(thread->job->kernel->sums_type);
        tm_dense_sums(&own, &part);
    }
}

/* Some of a block's rows, for one register tile. They are shared as evenly as can be. */
typedef struct {
    int64_t first, height;
} row_tile;

static row_tile row_tile_at(int64_t rows, int64_t tiles, int64_t number) {
    int64_t first = rows * number / tiles;
    return (row_tile){first, rows * (number + 1) / tiles - first};
}

static void quantize_row(const tm_job *job, tm_byte_group *to, int64_t stride, const char *row, int64_t count) {
    float values[TM_RUN] __attribute__((aligned(TM_LINE)));
    int64_t depth = tm_byte_group_depth(job->grouping);
    for (int64_t at = 0; at < count; at += TM_RUN) {
        int64_t own = tm_min(TM_RUN, count - at);
        job->kernel->prepare(values, row + at * tm_type_bytes(job->narrow_type), job->narrow_type, own);
        memset(values + own, 0, (tm_round_up(own, depth) - own) * sizeof(float));
        job->kernel->groups->quantize(to + at / depth * stride, stride, values, own, job->grouping);
    }
}

static void add_chunk(const tm_thread *thread, const tm_block *block, int64_t depth, int64_t count) {
    const tm_job *job = thread->job;
    const tm_group_tiles *tiles = job->kernel->groups;
    int64_t row_tiles = tm_ceil_div(block->rows, tiles->rows), floats = tm_round_up(count, TM_BYTE_GROUP);
    int64_t row_bytes = tiles->quantize ? tm_ceil_div(count, tm_byte_group_depth(job->grouping)) * sizeof(tm_byte_group) : floats * sizeof(float);
    for (int64_t number = 0; number < row_tiles; number++) {
        row_tile rows = row_tile_at(block->rows, row_tiles, number);
        char *to = thread->chunk + rows.first * row_bytes;
        for (int64_t row = 0; row < rows.height; row++) {
            const char *from = job->narrow + (block->row + rows.first + row) * job->narrow_stride + depth * tm_type_bytes(job->narrow_type);
            if (tiles->quantize) quantize_row(job, (tm_byte_group *)to + row, rows.height, from, count);
            else job->kernel->prepare(to + row * row_bytes, from, job->narrow_type, count);
        }
    }
    for (int64_t line = 0; line < block->columns; line += TM_GROUP_LINES) {
        tm_group_tile tile = tile_at(job, block, line, depth, count);
        tile.rows_stride = floats, tile.sums_stride = thread->sums_stride;
        for (int64_t number = 0; number < row_tiles; number++) {
            row_tile rows = row_tile_at(block->rows, row_tiles, number);
            tile.rows = thread->chunk + rows.first * row_bytes;
            tile.sums = thread->sums + rows.first * thread->sums_stride + line * sizeof(float);
            for (int64_t row = 0; row < rows.height && !depth; row++) memset(tile.sums + row * tile.sums_stride, 0, TM_STEP_BYTES);
            tiles->by_height[job->grouping.bits == 8][rows.height - 1](&tile);
        }
    }
}

void tm_lay_out_groups(tm_thread *thread, int64_t rows, uintptr_t *next) {
    thread->chunk = tm_take(next, tm_max(TM_CHUNK_BYTES, rows * RUN_BYTES));
    thread->panels = tm_take(next, TM_DEQUANTIZED_LINES * RUN_BYTES);
}

void tm_group_sums(const tm_thread *thread, const tm_block *block) {
    const tm_job *job = thread->job;
    const tm_group_tiles *tiles = job->kernel->groups;
    int is_dot = job->kernel->sums_type == TM_FLOAT32 && !job->differences;
    if (!job->depth || !(tiles->quantize || (is_dot && block->rows <= tiles->rows))) return sum_as_floats(thread, block);
    int64_t run_bytes = tiles->quantize ? TM_RUN / tm_byte_group_depth(job->grouping) * sizeof(tm_byte_group) : RUN_BYTES;
    int64_t runs = tm_ceil_div(job->depth, TM_RUN), chunks = tm_ceil_div(runs, tm_max(1, TM_CHUNK_BYTES / (block->rows * run_bytes)));
    for (int64_t depth = 0, chunk = tm_ceil_div(runs, chunks) * TM_RUN; depth < job->depth; depth += chunk)
        add_chunk(thread, block, depth, tm_min(chunk, job->depth - depth));
}
