/* One dense block's sums. For each run of depth: copy the block's rows into the private cache, then pass
   strips of panels over them. A strip comes from memory once, prefetched while the one before it is used.

   Memory is read fastest as a few long streams. So the block's panels are cut into equal lanes, and a strip
   takes one panel from each:

       panels   0 1 2 | 3 4 5 | 6        strips   {0, 3}  {1, 4}  {2, 5}  {6}

   A wide side that is not cached arrives unpacked. Each block then packs its own lines into the private cache, a
   slab of depth at a time. Quantized weights are written out there in the same way. */
#include "lookahead.h"
#include "row_major.h"

#define STEPS_AHEAD 4
#define AHEAD_BYTES_PER_ROW 512 /* empirical, on a Zen 3 */

/* A block's share of one run of depth, for the kernel that sums it. */
typedef struct {
    const tm_kernel *kernel;
    int64_t depth, count;
    int64_t next;      /* where the thread's next run begins */
    int32_t has_prior; /* the sums hold earlier runs */
    int64_t excess_count;
} run;

typedef struct {
    const char *start;
    int64_t panel_bytes;
} panels;

/* The block's first panel, at this depth. */
static panels panels_at(const tm_thread *thread, const tm_block *block, int64_t depth) {
    const tm_job *job = thread->job;
    const tm_kernel *kernel = job->kernel;
    int64_t slab = depth - depth % kernel->slab_depth;
    int64_t slab_depth = tm_round_up(tm_min(kernel->slab_depth, job->depth - slab), kernel->step_depth);
    const char *first = thread->panels;
    if (!job->unpacked.values && !job->grouping.bits) {
        const tm_shard *shard = &job->shards[block->shard];
        first = shard->panels + (slab * shard->padded_lines + block->line * slab_depth) * kernel->element_bytes;
    }
    return (panels){first + (depth - slab) * kernel->panel_lines * kernel->element_bytes,
                    kernel->panel_lines * slab_depth * kernel->element_bytes};
}

/* Packs lines that lie side by side, as a row-major matrix's columns do. Each step of depth is read as one run. */
static void copy_steps(char *panels, int64_t panel_bytes, const char *lines, int64_t bytes, int64_t steps, int64_t stride) {
    int64_t whole = bytes / TM_LINE, rest = bytes % TM_LINE;
    if (rest) memset(panels + whole * panel_bytes, 0, steps * TM_LINE);
    for (int64_t step = 0; step < steps; step++, lines += stride, panels += TM_LINE) {
        for (int64_t panel = 0; panel < whole; panel++) {
            __builtin_prefetch(lines + STEPS_AHEAD * stride + panel * TM_LINE);
            memcpy(panels + panel * panel_bytes, lines + panel * TM_LINE, TM_LINE);
        }
        if (rest) memcpy(panels + whole * panel_bytes, lines + whole * TM_LINE, rest);
    }
}

/* Packs the slab that begins at this depth, of an unpacked side's lines in the block. */
static void pack_slab(const tm_thread *thread, const tm_block *block, int64_t depth) {
    const tm_job *job = thread->job;
    const tm_unpacked *wide = &job->unpacked;
    int64_t count = tm_min(job->kernel->slab_depth, job->depth - depth);
    int64_t bytes = job->kernel->element_bytes, panel_bytes = panels_at(thread, block, depth).panel_bytes;
    const char *lines = wide->values + block->line * wide->line_stride + depth * wide->depth_stride;
    if (wide->line_stride == bytes && bytes * job->kernel->panel_lines == TM_LINE)
        copy_steps(thread->panels, panel_bytes, lines, block->columns * bytes, count, wide->depth_stride);
    else tm_pack_panels(job, thread->panels, panel_bytes, lines, block->columns, wide->line_stride, count, wide->depth_stride);
    if (!job->epilogue.row_zero) return;
    const int8_t *step = (const int8_t *)thread->panels; /* 16 lines of 4 bytes */
    for (int64_t first = 0; first < block->columns; first += 16) {
        int32_t sums[TM_LINE] = {0}, *to = thread->line_sums + first;
        for (int64_t at = 0; at < count; at += 4, step += TM_LINE)
            for (int byte = 0; byte < TM_LINE; byte++) sums[byte] += step[byte];
        for (int line = 0; line < 16; line++) to[line] += sums[4 * line] + sums[4 * line + 1] + sums[4 * line + 2] + sums[4 * line + 3];
    }
}

static void prepare_rows(const tm_thread *thread, const tm_block *block, run run) {
    const tm_job *job = thread->job;
    int64_t element_bytes = tm_type_bytes(job->narrow_type), depth = run.depth, count = run.count;
    if (job->depth_stride) {
        const char *from = job->narrow + block->row * job->narrow_stride + depth * job->depth_stride;
        tm_copy_rows(job, thread->narrow, TM_NARROW_STRIDE(element_bytes), from, block->rows, job->narrow_stride, count,
                     job->depth_stride, element_bytes);
        return;
    }
    for (int64_t row = 0; row < block->rows; row++) {
        const char *from = job->narrow + (block->row + row) * job->narrow_stride + depth * element_bytes;
        /* A run is too short for the hardware to find the stream. */
        if (row + 2 < block->rows)
            for (int64_t byte = 0; byte < count * element_bytes; byte += TM_LINE)
                __builtin_prefetch(from + 2 * job->narrow_stride + byte);
        char *to = thread->narrow + row * TM_NARROW_STRIDE(run.kernel->unit_bytes);
        run.kernel->prepare(to, from, job->narrow_type, count);
    }
}

/* How a block's rows are shared among register tiles: as evenly as can be, since short tiles are slower. */
typedef struct {
    int64_t tiles, height, taller, narrow_stride;
} row_split;

/* Runs every row tile over one strip. Together they prefetch `ahead_bytes` of each stream. */
static void pass_strip(tm_tile_function *const *by_height, row_split split, tm_tile tile, int64_t ahead_bytes,
                       lookahead *after) {
    tile.ahead_step = tm_ceil_div(ahead_bytes, split.tiles * tile.steps);
    const char *ahead = tile.ahead;
    for (int64_t index = 0; index < split.tiles; index++) {
        int64_t height = split.height + (index < split.taller);
        tile.ahead = ahead + tm_min(index * tile.ahead_step * tile.steps, ahead_bytes - tile.ahead_step * tile.steps / 2);
        by_height[height - 1](&tile);
        look_ahead(after);
        tile.narrow += height * split.narrow_stride;
        tile.prior += height * tile.prior_stride;
        tile.sums += height * tile.sums_stride;
    }
}

typedef struct {
    int64_t panel, count, gap; /* its first panel, how many it has, and how far apart */
} strip;

/* Across the diagonal, a strip takes neighbours, since its last panel decides how many rows it needs. */
static strip strip_at(int64_t number, int64_t lanes, int64_t panel_count, int on_diagonal) {
    int64_t lane_panels = panel_count / lanes, singles = panel_count % lanes;
    if (on_diagonal) return number < singles ? (strip){number, 1, 1} : (strip){singles + (number - singles) * lanes, lanes, 1};
    return number < lane_panels ? (strip){number, lanes, lane_panels} : (strip){number + (lanes - 1) * lane_panels, 1, 1};
}

/* Whether tiles below the diagonal are left out of a block. Their sums stay 0, which only plain floats can bear. */
static int is_on_diagonal(const tm_job *job, const tm_block *block) {
    return job->is_triangular && block->column + job->diagonal < block->row + block->rows && !job->epilogue.integer_sums &&
           !job->differences;
}

static lookahead needed_after(const tm_job *job, const tm_block *block, run run) {
    int64_t depth = run.next, count = tm_max(0, tm_min(run.count, job->depth - depth));
    int64_t bytes = tm_type_bytes(count ? job->narrow_type : job->epilogue.out_type);
    const char *rows = job->narrow + block->row * job->narrow_stride;
    if (count && !job->depth_stride) return (lookahead){rows + depth * bytes, block->rows, count * bytes, job->narrow_stride};
    if (count && job->narrow_stride == bytes)
        return (lookahead){rows + depth * job->depth_stride, count, block->rows * bytes, job->depth_stride};
    if (count || job->best || job->shares_depth) return (lookahead){0};
    int64_t line = job->transposed ? block->column : block->row, first = job->transposed ? block->row : block->column;
    return (lookahead){job->out + line * job->out_stride + first * bytes, job->transposed ? block->columns : block->rows,
                       (job->transposed ? block->rows : block->columns) * bytes, job->out_stride};
}

static void add_run(const tm_thread *thread, const tm_block *block, run run) {
    const tm_job *job = thread->job;
    const tm_kernel *kernel = run.kernel;
    if (kernel->matrix && block->rows >= TM_LEAST_MATRIX_ROWS) {
        panels packed = panels_at(thread, block, run.depth);
        return kernel->matrix(&(tm_matrix_run){
            thread->narrow, packed.start, block->rows, tm_ceil_div(block->columns, kernel->panel_lines), packed.panel_bytes,
            tm_ceil_div(run.count, kernel->step_depth), thread->sums, thread->sums_stride, run.has_prior, thread->widened,
        });
    }
    int on_diagonal = is_on_diagonal(job, block);
    int direct = kernel->direct && block->rows <= kernel->direct->rows, widens = kernel->widen && !direct;
    const tm_tiles *tiles = direct ? kernel->direct : kernel->tiles;
    int64_t row_tiles = tm_ceil_div(block->rows, tiles->rows);
    row_split split = {row_tiles, block->rows / row_tiles, block->rows % row_tiles, TM_NARROW_STRIDE(kernel->unit_bytes)};
    int64_t tile_panels = tiles->strip_panels[tm_ceil_div(block->rows, row_tiles) - 1];

    panels packed = panels_at(thread, block, run.depth);
    panels next_run = run.next < job->depth ? panels_at(thread, block, run.next) : packed;
    int64_t packed_steps = tm_ceil_div(run.count, kernel->step_depth), sum_bytes = tm_type_bytes(kernel->sums_type);
    int64_t run_bytes = packed_steps * kernel->step_depth * kernel->panel_lines * kernel->element_bytes;
    int64_t steps = packed_steps * kernel->step_depth / tiles->step_depth;
    int64_t spread = kernel->panel_lines / tiles->panel_lines; /* the tiles' panels in one packed panel */
    int64_t panel_sum_bytes = kernel->panel_lines * sum_bytes, widened_bytes = spread * steps * TM_LINE;
    const char *zero = tm_is_float(kernel->sums_type) ? job->epilogue.column_zero : NULL;
    zero = zero ? zero + block->column * sum_bytes : thread->zeros;

    int64_t panel_count = tm_ceil_div(block->columns, kernel->panel_lines), lanes = tile_panels > 1 ? tile_panels : 2;
    int64_t strips = panel_count / lanes + panel_count % lanes;
    lookahead after = needed_after(job, block, run);
    spread_over(&after, row_tiles * spread * (tile_panels > 1 ? strips : panel_count) / (1 + on_diagonal) + on_diagonal);
    for (int64_t number = 0, passed = 0; number < strips; number++) {
        strip now = strip_at(number, lanes, panel_count, on_diagonal);
        strip next = strip_at(number + 1 < strips ? number + 1 : 0, lanes, panel_count, on_diagonal);
        panels later = number + 1 < strips ? packed : next_run;
        int64_t width = tm_min(now.count, tile_panels);
        /* A tile of one panel prefetches two streams, which may be the halves of one panel. */
        int halves = width == 1 && next.count == 1;
        int64_t ahead_bytes = run_bytes / (1 + halves) / (spread * now.count / width);
        tm_tile tile = {
            .narrow = thread->narrow,
            .steps = steps,
            .panel_bytes = widens ? widened_bytes : now.gap * packed.panel_bytes,
            .ahead = later.start + next.panel * later.panel_bytes,
            .stream_bytes = halves ? run_bytes / 2 : next.gap * later.panel_bytes,
            .prior_stride = run.has_prior ? thread->sums_stride : 0,
            .sums_stride = thread->sums_stride,
            .spacing = now.gap * panel_sum_bytes,
        };
        if (width > 1 && row_tiles == 1 && !widens) { /* read only once, so just in time is best */
            tile.ahead = packed.start + now.panel * packed.panel_bytes + block->rows * AHEAD_BYTES_PER_ROW;
            tile.stream_bytes = tile.panel_bytes;
        }

        for (int64_t lane = 0; lane < now.count; lane += width) {
            int64_t panel = now.panel + lane * now.gap;
            const char *wide = packed.start + panel * packed.panel_bytes;
            if (thread->upcoming) { /* these panels are in the cache already */
                int64_t streams = tm_max(width, 2), before = run.depth * panel_count + passed * run.count;
                tile.ahead = thread->upcoming + tm_tiles_share(before * kernel->panel_lines * kernel->element_bytes, block->rows);
                tile.stream_bytes = tm_tiles_share(width * run_bytes, block->rows) / streams;
                ahead_bytes = tile.stream_bytes / spread, passed += width;
            }
            if (on_diagonal) {
                int64_t needed = block->column + (panel + width) * kernel->panel_lines + job->diagonal - block->row;
                if (needed <= 0) continue;
                split.tiles = tm_min(row_tiles, tm_ceil_div(needed, split.height));
            }
            tile.zero = zero + panel * panel_sum_bytes;
            for (int64_t index = 0; widens && index < width; index++)
                kernel->widen(thread->widened + index * widened_bytes, wide + index * now.gap * packed.panel_bytes,
                              packed_steps, tile.zero + index * tile.spacing);
            for (int64_t part = 0; part < spread; part++, tile.ahead += ahead_bytes) {
                tile.wide = widens ? thread->widened + part * steps * TM_LINE : wide;
                tile.sums = thread->sums + panel * panel_sum_bytes + part * tiles->panel_lines * sum_bytes;
                tile.prior = run.has_prior ? tile.sums : thread->zeros;
                pass_strip(width > 1 ? tiles->strip : tiles->panel, split, tile, ahead_bytes, &after);
            }
            for (int64_t index = 0; run.excess_count && index < width; index++)
                kernel->loops->add_excess(thread->excess, run.excess_count, wide + index * tile.panel_bytes,
                                          tile.sums + index * tile.spacing, thread->sums_stride);
        }
    }
}

/* Sums a run with the kernel that multiplies bytes as they are, unless too much of it would saturate there. */
static int add_run_of_bytes(const tm_thread *thread, const tm_block *block, run run) {
    const tm_job *job = thread->job;
    const uint8_t *first = (const uint8_t *)job->narrow + block->row * job->narrow_stride + run.depth;
    /* A look at one row spares most hopeless runs their copy. */
    if (run.kernel->loops->count_excess(first, run.count) > 2 * TM_EXCESS_PER_ROW) return 0;
    prepare_rows(thread, block, run);
    run.excess_count = run.kernel->loops->take_excess(thread->narrow, block->rows, run.count, thread->excess);
    if (run.excess_count >= 0) add_run(thread, block, run);
    return run.excess_count >= 0;
}

static run run_at(const tm_job *job, const tm_kernel *kernel, int64_t depth) {
    int64_t next = tm_min(depth + kernel->run_depth, job->depth);
    return (run){kernel, depth, next - depth, next, depth > 0 || job->epilogue.prior};
}

void tm_start_sums(const tm_thread *thread, const tm_block *block) {
    const tm_epilogue *epilogue = &thread->job->epilogue;
    int64_t bytes = tm_type_bytes(thread->job->kernel->sums_type), padded = tm_round_up(block->columns, thread->job->panel_lines);
    for (int64_t row = 0; row < block->rows; row++) memset(thread->sums + row * thread->sums_stride, 0, padded * bytes);
    if (!epilogue->prior) return;
    const char *corner = epilogue->prior + block->row * epilogue->prior_row_stride + block->column * epilogue->prior_column_stride;
    tm_copy_rows(thread->job, thread->sums, thread->sums_stride, corner, block->rows, epilogue->prior_row_stride, block->columns,
                 epilogue->prior_column_stride, bytes);
}

void tm_dense_sums(const tm_thread *thread, const tm_block *block) {
    const tm_job *job = thread->job;
    const tm_kernel *bytes = job->kernel->unwidened;
    if (!job->depth || job->epilogue.prior || is_on_diagonal(job, block)) tm_start_sums(thread, block);
    if (job->unpacked.values && job->epilogue.row_zero) memset(thread->line_sums, 0, tm_round_up(block->columns, 16) * sizeof(int32_t));
    run run;
    for (int64_t depth = 0; depth < job->depth; depth += run.count) {
        if (job->unpacked.values && depth % job->kernel->slab_depth == 0) pack_slab(thread, block, depth);
        if (job->grouping.bits) tm_dequantize(thread, block, depth, tm_min(TM_RUN, job->depth - depth));
        if (bytes && depth % bytes->run_depth == 0 && add_run_of_bytes(thread, block, run = run_at(job, bytes, depth)))
            continue;
        run = run_at(job, job->kernel, depth);
        prepare_rows(thread, block, run);
        add_run(thread, block, run);
    }
}

void tm_sum_one_run(const tm_thread *thread, const tm_block *block, int64_t depth, int64_t next) {
    run run = run_at(thread->job, thread->job->kernel, depth);
    run.next = next, run.has_prior = 0;
    pack_slab(thread, block, depth);
    prepare_rows(thread, block, run);
    add_run(thread, block, run);
}
