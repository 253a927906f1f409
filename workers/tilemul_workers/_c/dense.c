/* One dense block's sums. For each run of depth: copy the block's rows into the private cache, then pass
   strips of panels over them. A strip comes from memory once, prefetched while the one before it is used. */
#include "engine.h"

static const char zeros[TM_MAX_STRIP_PANELS * 2 * TM_LINE] __attribute__((aligned(TM_LINE)));

typedef struct {
    const char *start;
    int64_t panel_bytes;
} panels;

/* The block's first panel, at this depth. */
static panels panels_at(const tm_job *job, const tm_block *block, int64_t depth) {
    const tm_kernel *kernel = job->kernel;
    const tm_shard *shard = &job->shards[block->shard];
    int64_t slab = depth - depth % kernel->slab_depth;
    int64_t slab_depth = tm_round_up(tm_min(kernel->slab_depth, job->depth - slab), kernel->step_depth);
    int64_t offset = slab * shard->padded_lines + block->line * slab_depth + (depth - slab) * kernel->panel_lines;
    return (panels){shard->panels + offset * kernel->element_bytes,
                    kernel->panel_lines * slab_depth * kernel->element_bytes};
}

static void prepare_rows(const tm_thread *thread, const tm_block *block, int64_t depth, int64_t count) {
    const tm_job *job = thread->job;
    int64_t element_bytes = tm_type_bytes(job->narrow_type);
    if (job->depth_stride) {
        tm_pack(&(tm_layout){
            .matrix = (char *)job->narrow + block->row * job->narrow_stride + depth * job->depth_stride,
            .rows = block->rows, .columns = count, .row_stride = job->narrow_stride, .column_stride = job->depth_stride,
            .tiles = thread->narrow, .grid_rows = block->rows, .grid_columns = 1,
            .grid_row_stride = TM_NARROW_STRIDE(element_bytes), .tile_rows = 1, .tile_columns = count,
            .element_bytes = element_bytes, .features = job->features,
        });
        return;
    }
    for (int64_t row = 0; row < block->rows; row++) {
        const char *from = job->narrow + (block->row + row) * job->narrow_stride + depth * element_bytes;
        /* A run is too short for the hardware to find the stream. */
        if (row + 2 < block->rows)
            for (int64_t byte = 0; byte < count * element_bytes; byte += TM_LINE)
                __builtin_prefetch(from + 2 * job->narrow_stride + byte);
        char *to = thread->narrow + row * TM_NARROW_STRIDE(job->kernel->unit_bytes);
        job->kernel->prepare(to, from, job->narrow_type, count);
    }
}

/* How a block's rows are shared among register tiles: as evenly as can be, since short tiles are slower. */
typedef struct {
    int64_t tiles, height, taller, narrow_stride;
} row_split;

/* Runs every row tile over one strip. Together they prefetch `ahead_bytes` of each stream. */
static void pass_strip(tm_tile_function *const *by_height, row_split split, tm_tile tile, int64_t ahead_bytes) {
    tile.ahead_step = tm_ceil_div(ahead_bytes, split.tiles * tile.steps);
    const char *ahead = tile.ahead;
    for (int64_t index = 0; index < split.tiles; index++) {
        int64_t height = split.height + (index < split.taller);
        tile.ahead = ahead + tm_min(index * tile.ahead_step * tile.steps, ahead_bytes - tile.ahead_step * tile.steps / 2);
        by_height[height - 1](&tile);
        tile.narrow += height * split.narrow_stride;
        tile.prior += height * tile.prior_stride;
        tile.sums += height * tile.sums_stride;
    }
}

static void add_run(const tm_thread *thread, const tm_block *block, int64_t depth, int64_t count) {
    const tm_job *job = thread->job;
    const tm_kernel *kernel = job->kernel;
    int direct = kernel->direct && block->rows <= kernel->direct->rows, widens = kernel->widen && !direct;
    const tm_tiles *tiles = direct ? kernel->direct : kernel->tiles;
    int64_t row_tiles = tm_ceil_div(block->rows, tiles->rows);
    row_split split = {row_tiles, block->rows / row_tiles, block->rows % row_tiles, TM_NARROW_STRIDE(kernel->unit_bytes)};
    int64_t strip_panels = tiles->strip_panels[tm_ceil_div(block->rows, row_tiles) - 1];

    panels packed = panels_at(job, block, depth);
    panels next_run = depth + count < job->depth ? panels_at(job, block, depth + count) : (panels){0};
    int64_t packed_steps = tm_ceil_div(count, kernel->step_depth), sum_bytes = tm_type_bytes(kernel->sums_type);
    int64_t run_bytes = packed_steps * kernel->step_depth * kernel->panel_lines * kernel->element_bytes;
    int64_t steps = packed_steps * kernel->step_depth / tiles->step_depth;
    int64_t spread = kernel->panel_lines / tiles->panel_lines; /* the tiles' panels in one packed panel */
    int64_t panel_count = tm_ceil_div(block->columns, kernel->panel_lines);
    const char *zero = tm_is_float(kernel->sums_type) ? job->epilogue.column_zero : NULL;

    for (int64_t panel = 0, width; panel < panel_count; panel += width) {
        width = panel_count - panel >= strip_panels ? strip_panels : 1;
        const char *wide = packed.start + panel * packed.panel_bytes;
        const char *zero_at = zero ? zero + (block->column + panel * kernel->panel_lines) * sum_bytes : zeros;
        panels ahead = {wide + width * packed.panel_bytes, packed.panel_bytes};
        if (panel + width == panel_count && next_run.start) ahead = next_run;
        /* Two streams keep more reads in flight than one. Four or more are better left to the hardware. */
        int64_t ahead_bytes = run_bytes / spread / (width > 1 ? 1 : 2);
        if (width >= 4 && !widens) ahead = (panels){zeros, 0}, ahead_bytes = 0;
        for (int64_t index = 0; widens && index < width; index++)
            kernel->widen(thread->widened + index * spread * steps * TM_LINE, wide + index * packed.panel_bytes,
                          packed_steps, zero_at + index * kernel->panel_lines * sum_bytes);
        for (int64_t part = 0; part < spread; part++) {
            char *sums = thread->sums + (panel * spread + part * width) * tiles->panel_lines * sum_bytes;
            tm_tile tile = {
                .narrow = thread->narrow,
                .wide = widens ? thread->widened + part * width * steps * TM_LINE : wide,
                .steps = steps,
                .panel_bytes = widens ? steps * TM_LINE : packed.panel_bytes,
                .ahead = ahead.start + part * run_bytes / spread,
                .stream_bytes = width > 1 ? ahead.panel_bytes : ahead_bytes,
                .prior = depth ? sums : zeros,
                .prior_stride = depth ? thread->sums_stride : 0,
                .sums = sums,
                .sums_stride = thread->sums_stride,
                .zero = zero_at,
            };
            pass_strip(width > 1 ? tiles->strip : tiles->panel, split, tile, ahead_bytes);
        }
    }
}

void tm_dense_sums(const tm_thread *thread, const tm_block *block) {
    const tm_job *job = thread->job;
    if (!job->depth) memset(thread->sums, 0, block->rows * thread->sums_stride);
    for (int64_t depth = 0; depth < job->depth; depth += job->kernel->run_depth) {
        int64_t count = tm_min(job->kernel->run_depth, job->depth - depth);
        prepare_rows(thread, block, depth, count);
        add_run(thread, block, depth, count);
    }
}
