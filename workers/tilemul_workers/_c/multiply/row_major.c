/* One dense block's sums, from lines that lie row-major. A few at a time are packed into the private cache, and
   summed as any panels are. So the originals that a search keeps also serve full products. */
#include "row_major.h"

/* Some lines over one slab of depth, and their panels. */
typedef struct {
    const char *lines;
    int64_t count, line_bytes, depth;
    char *panels;
    int64_t panel_bytes;
} slab;

typedef struct {
    const char *next, *stop;
} prefetch;

static inline void fetch(prefetch *ahead, int64_t bytes) {
    for (; bytes > 0 && ahead->next < ahead->stop; bytes -= TM_LINE, ahead->next += TM_LINE) __builtin_prefetch(ahead->next, 0, 2);
}

#if defined(__x86_64__)
/* Eight words of each of eight lines become half of each of eight steps. */
TM_FOR_AVX2 static inline __attribute__((always_inline)) void transpose_words(const char *from, int64_t stride, char *to) {
    const float *lines[8];
    __m256 steps[4];
    for (int line = 0; line < 8; line++) lines[line] = (const float *)(from + line * stride);
    for (int at = 0; at < 8; at += 4) {
        tm_load_steps(lines, at, steps);
        for (int step = 0; step < 4; step++) _mm256_storeu_ps((float *)(to + (at + step) * TM_LINE), steps[step]);
    }
}

/* Packs whole panels of 32-bit steps, as far as cache lines divide the depth. It prefetches as it goes, which the
   general routine cannot. Gives how many bytes of each line it did. */
TM_FOR_AVX2 static int64_t transpose_panels(slab part, int64_t bytes, prefetch *ahead, int64_t ahead_bytes) {
    prefetch own = *ahead;
    bytes -= bytes % TM_LINE;
    for (int64_t line = 0; line < part.count; line += 16, part.panels += part.panel_bytes)
        for (int64_t at = 0; at < bytes; at += TM_LINE)
            for (int64_t half = 0; half < 2; half++) {
                const char *from = part.lines + (line + 8 * half) * part.line_bytes + at;
                char *to = part.panels + 16 * at + 32 * half;
                transpose_words(from, part.line_bytes, to);
                transpose_words(from + 32, part.line_bytes, to + 8 * TM_LINE);
                fetch(&own, ahead_bytes);
            }
    *ahead = own;
    return bytes;
}
#endif

static void pack_slab(const tm_job *job, slab part, prefetch *ahead, int64_t rows) {
    const tm_kernel *kernel = job->kernel;
    int64_t bytes = kernel->element_bytes, done = 0;
#if defined(__x86_64__)
    if (job->features & TM_AVX2 && bytes * kernel->step_depth == 4 && part.count % 16 == 0)
        done = transpose_panels(part, part.depth * bytes, ahead, 8 * TM_LINE - tm_tiles_share(8 * TM_LINE, rows)) / bytes;
#endif
    int64_t step_bytes = kernel->panel_lines * kernel->step_depth * bytes, left = (part.depth - done) * part.count * bytes;
    if (!left) return;
    fetch(ahead, left - tm_tiles_share(left, rows));
    tm_pack_panels(job, part.panels + done / kernel->step_depth * step_bytes, part.panel_bytes, part.lines + done * bytes,
                   part.count, part.line_bytes, part.depth - done, bytes);
}

void tm_row_major_sums(const tm_thread *thread, const tm_block *block) {
    tm_shard packed = {.panels = thread->panels};
    tm_job job = *thread->job;
    tm_thread own = *thread;
    const tm_kernel *kernel = job.kernel;
    int64_t bytes = kernel->element_bytes, line_bytes = job.depth * bytes;
    const char *lines = (job.unpacked.values ? job.unpacked.values : job.shards[block->shard].rows) + block->line * line_bytes;
    job.unpacked.values = NULL, job.shards = &packed, own.job = &job;
    int64_t first = job.epilogue.prior ? 0 : tm_sum_in_registers(thread, block, lines);
    for (lines += first * line_bytes; first < block->columns; first += job.row_major_lines, lines = own.upcoming) {
        int64_t count = tm_min(job.row_major_lines, block->columns - first);
        packed.padded_lines = tm_round_up(count, kernel->panel_lines);
        own.sums = thread->sums + first * tm_type_bytes(kernel->sums_type), own.upcoming = lines + count * line_bytes;
        prefetch ahead = {own.upcoming + tm_tiles_share(count * line_bytes, block->rows), own.upcoming + count * line_bytes};
        for (int64_t start = 0; start < job.depth; start += kernel->slab_depth) {
            int64_t depth = tm_min(kernel->slab_depth, job.depth - start);
            slab part = {lines + start * bytes, count, line_bytes, depth, thread->panels + start * packed.padded_lines * bytes,
                         kernel->panel_lines * tm_round_up(depth, kernel->step_depth) * bytes};
            pack_slab(&job, part, &ahead, block->rows);
        }
        tm_dense_sums(&own, &(tm_block){block->row, block->rows, block->column + first, count});
    }
}
