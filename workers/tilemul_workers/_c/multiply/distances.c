/* From sums of squared differences to distances. A sum that overflowed, or is so small that squares may have vanished,
   is made again with more range. `_ops/distances.py` has the specification. */
#include "groups.h"

#define SCALE 0x1p600 /* of float64 differences */

static inline double value_at(const char *at, int32_t type) {
    if (type == TM_FLOAT32) return *(const float *)at;
    if (type == TM_FLOAT64) return *(const double *)at;
    return type == TM_FLOAT16 ? tm_from_float16(*(const uint16_t *)at) : tm_from_bfloat16(*(const uint16_t *)at);
}

/* Reads one run of a wide line, wherever it lies. */
static void read_run(const tm_job *job, int64_t shard_number, int64_t line, int64_t start, int64_t count, double *to) {
    const tm_kernel *kernel = job->kernel;
    int64_t bytes = kernel->element_bytes, step = 1, stride = bytes;
    const char *first;
    _Alignas(TM_LINE) float weights[TM_GROUP_LINES * TM_RUN];
    if (job->grouping.bits) {
        int64_t lane = line % TM_GROUP_LINES;
        tm_block panel = {.columns = 1, .shard = shard_number, .line = line - lane};
        tm_dequantize(&(tm_thread){job, .panels = (char *)weights}, &panel, start, count);
        first = (char *)(weights + lane / 16 * 16 * count + lane % 16), stride = TM_LINE;
    } else if (job->unpacked.values) {
        stride = job->unpacked.depth_stride;
        first = job->unpacked.values + line * job->unpacked.line_stride + start * stride;
    } else if (job->row_major_lines) {
        first = job->shards[shard_number].rows + (line * job->depth + start) * bytes;
    } else {
        const tm_shard *shard = &job->shards[shard_number];
        int64_t slab = start - start % kernel->slab_depth, lane = line % kernel->panel_lines;
        int64_t slab_depth = tm_round_up(tm_min(kernel->slab_depth, job->depth - slab), kernel->step_depth);
        step = kernel->step_depth, stride = kernel->panel_lines * step * bytes;
        first = shard->panels + (slab * shard->padded_lines + (line - lane) * slab_depth + (start - slab) * kernel->panel_lines + lane * step) * bytes;
    }
    for (int64_t at = 0; at < count; first += stride)
        for (int64_t part = 0; part < step && at < count; part++) to[at++] = value_at(first + part * bytes, kernel->wide_type);
}

static double distance_of(const tm_job *job, int64_t row, int64_t shard, int64_t line, double scale) {
    const char *narrow = job->narrow + row * job->narrow_stride;
    int64_t stride = job->depth_stride ? job->depth_stride : tm_type_bytes(job->narrow_type);
    int is_single = job->kernel->sums_type == TM_FLOAT32;
    double total = 0, wide[TM_RUN];
    for (int64_t start = 0; start < job->depth; start += TM_RUN) {
        int64_t count = tm_min(TM_RUN, job->depth - start);
        read_run(job, shard, line, start, count, wide);
        for (int64_t at = 0; at < count; at++) {
            double value = value_at(narrow + (start + at) * stride, job->narrow_type);
            double gap = is_single ? (float)value - (float)wide[at] : (value - wide[at]) * scale;
            total += gap * gap;
        }
    }
    return is_single ? sqrt(total) : sqrt(total) / scale;
}

/* Replaces the unreliable ones among the roots of a block of one row. */
void tm_mend_distances(const tm_job *job, const tm_block *row, void *roots, int32_t doubts) {
    int32_t type = job->kernel->sums_type;
    int64_t bytes = tm_type_bytes(type);
    /* If nothing has underflowed on this thread, a zero is a duplicate. Some data has very many. */
    int trusts_zeros = !fetestexcept(FE_UNDERFLOW);
    if (doubts == TM_HAS_ZERO && trusts_zeros) return;
    for (int64_t at = 0; at < row->columns; at++) {
        double root = value_at((char *)roots + at * bytes, type);
        if (!(root < TM_LEAST_ROOT(bytes) || isinf(root)) || (root == 0 && trusts_zeros)) continue;
        root = distance_of(job, row->row, row->shard, row->line + at, root < 1 ? SCALE : 1 / SCALE);
        if (type == TM_FLOAT32) ((float *)roots)[at] = root;
        else ((double *)roots)[at] = root;
    }
}
