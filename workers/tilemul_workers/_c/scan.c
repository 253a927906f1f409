/* Exact top-k from 8-bit sums. With q' and x' the quantized copies of a query and a line,

       |q.x - q'.x'|  <=  |q| |x - x'|  +  |q - q'| |x'|

   so each sum gives a bound that the float score cannot beat. The bound goes through the epilogue, which
   never reorders. Only a column whose bound could still enter the heap is scored again, in the fixed float
   order, and only those exact scores enter it: the answer is the plain scan's, bit for bit. */
#include "engine.h"

/* Scales and norms stay within these, so that nothing underflows or overflows while a bound is computed in
   float32. The floor on norms also covers what the float product itself can lose to underflow. */
#define MIN_SCALE 0x1p-40
#define NORM_FLOOR 0x1p-60
#define MAX_NORM 0x1p50
#define LANES 8

/* The margin covers the rounding of the sum of squares, of the cast, and of the bound's own arithmetic. */
static float norm_rounded_up(const double *squares) {
    double total = 0;
    for (int lane = 0; lane < LANES; lane++) total += squares[lane];
    return (float)(sqrt(total) * (1 + 0x1p-18) + NORM_FLOOR);
}

#define QUANTIZE(name, real)                                                                               \
    static void name(const real *line, int64_t depth, int32_t largest, int8_t *copy, float *bounds,        \
                     int64_t bounds_stride) {                                                              \
        double squares[LANES] = {0}, errors[LANES] = {0}, peaks[LANES] = {0}, peak = 0;                    \
        EACH_BY_LANE(double x = line[at]; squares[lane] += x * x;                                          \
                     peaks[lane] = fabs(x) > peaks[lane] ? fabs(x) : peaks[lane])                          \
        for (int lane = 0; lane < LANES; lane++) peak = fmax(peak, peaks[lane]);                           \
        float length = norm_rounded_up(squares), scale = fmax(peak / largest, MIN_SCALE), error = INFINITY; \
        if (length <= MAX_NORM) {                                                                          \
            double inverse = 1.0 / scale;                                                                  \
            EACH_BY_LANE(double level = (line[at] * inverse + 0x1.8p52) - 0x1.8p52; /* to nearest */       \
                         double miss = line[at] - level * scale; errors[lane] += miss * miss;              \
                         copy[at] = (int8_t)(int32_t)level)                                                \
            error = norm_rounded_up(errors);                                                               \
        } else { /* not finite, or too large: an infinite bound has it always scored again */              \
            memset(copy, 0, depth), scale = 0;                                                             \
        }                                                                                                  \
        bounds[0] = scale, bounds[bounds_stride] = error;                                                  \
        bounds[2 * bounds_stride] = scale ? length + error : INFINITY; /* at least |x| and |x'| */         \
    }

#define EACH_BY_LANE(...)                                                                  \
    for (int64_t start = 0; start + LANES <= depth; start += LANES)                        \
        for (int64_t lane = 0, at = start; lane < LANES; lane++, at++) { __VA_ARGS__; }    \
    for (int64_t lane = 0, at = depth - depth % LANES; at < depth; lane++, at++) { __VA_ARGS__; }

QUANTIZE(quantize_floats, float)
QUANTIZE(quantize_doubles, double)

void tm_quantize(const void *lines, int32_t is_double, int64_t count, int64_t depth, int32_t largest,
                 int8_t *copies, float *bounds) {
    for (int64_t line = 0, at = 0; line < count; line++, at += depth) {
        if (is_double) quantize_doubles((const double *)lines + at, depth, largest, copies + at, bounds + line, count);
        else quantize_floats((const float *)lines + at, depth, largest, copies + at, bounds + line, count);
    }
}

/* Several chains at once hide the latency of a multiply-add. */
static void rescore(const tm_thread *thread, tm_pair *pairs, int count) {
    const tm_job *job = thread->job;
    double sums[TM_RESCORE_BATCH], value, spare[2];
    for (int index = count; index < TM_RESCORE_BATCH; index++) pairs[index] = pairs[0];
    job->kernel->loops->rescore(job, pairs, sums);
    for (int index = 0; index < count; index++) {
        tm_span span = {pairs[index].row, pairs[index].column, 1, NULL};
        char *sum = (char *)sums + index * tm_type_bytes(job->query_type);
        job->kernel->loops->finish(&job->epilogue, job->query_type, span, sum, spare, &value);
        tm_heap_offer(job, span.row, tm_candidate_at(job, (char *)&value, 0, span.column));
    }
}

int32_t tm_scan(const tm_thread *thread, const tm_block *block) {
    const tm_job *job = thread->job;
    const tm_loops *loops = job->kernel->loops;
    int64_t line_bytes = job->depth * tm_type_bytes(job->corpus_type), rescored = 0;
    const char *lines = job->shards[block->shard].rows + block->line * line_bytes;
    tm_pair pairs[TM_RESCORE_BATCH];
    int waiting = 0;
    for (int64_t row = block->row; row < block->row + block->rows; row++) {
        loops->bound(job, block, row, (const int32_t *)(thread->sums + (row - block->row) * thread->sums_stride),
                     thread->spare);
        tm_span span = {row, block->column, block->columns, NULL};
        loops->finish(&job->epilogue, job->query_type, span, thread->spare, NULL, thread->staged);
        int64_t hits = tm_heap_filter(job, row, thread->staged, block->column, block->columns, thread->hits);
        for (const int32_t *hit = thread->hits; hit < thread->hits + hits; hit++) {
            int64_t column = block->column + *hit;
            if (!tm_heap_may_take(job, row, tm_candidate_at(job, thread->staged, *hit, column))) continue;
            const char *line = lines + *hit * line_bytes;
            for (int64_t byte = 0; byte < tm_min(line_bytes, 2048); byte += TM_LINE) __builtin_prefetch(line + byte);
            pairs[waiting++] = (tm_pair){row, column, job->queries + row * job->depth * tm_type_bytes(job->query_type), line};
            rescored++;
            if (waiting == TM_RESCORE_BATCH) rescore(thread, pairs, waiting), waiting = 0;
        }
    }
    if (waiting) rescore(thread, pairs, waiting);
    return __atomic_add_fetch(thread->rescored, rescored, __ATOMIC_RELAXED) > job->rescore_limit ? TM_SCAN_GAVE_UP : TM_DONE;
}
