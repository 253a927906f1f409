/* The row functions' entry points: each cuts its work into parts, which the pool's threads take if they are worth waking. */
#include <stdatomic.h>
#include <stdlib.h>

#include "rows.h"

/* Work is counted in multiply-adds of a product, or what takes as long. */
#define WORK_PER_THREAD 600000 /* some 20 microseconds */
#define WORK_PER_VALUE 16
#define STEPS_PER_THREAD 8

typedef struct {
    tm_row_loop *loop;
    const void *call;
    int64_t parts, step, scratch_floats;
    atomic_llong next_part;
} shared;

static const tm_row_loops *loops_of(uint32_t family) {
#if defined(__x86_64__)
    if (family) return family == TM_AVX512 ? &tm_row_loops_avx512 : &tm_row_loops_avx2;
#elif defined(__aarch64__)
    if (family) return &tm_row_loops_neon;
#endif
    return &tm_row_loops_portable;
}

/* A thread that finds no memory leaves the parts to the others. */
static void take_parts(void *context, int32_t thread) {
    shared *all = context;
    float *scratch = NULL;
    if (all->scratch_floats && !(scratch = aligned_alloc(TM_LINE, tm_round_up(all->scratch_floats * sizeof(float), TM_LINE)))) return;
    for (int64_t first; (first = atomic_fetch_add(&all->next_part, all->step)) < all->parts;)
        all->loop(all->call, first, tm_min(first + all->step, all->parts), scratch);
    free(scratch);
}

/* It never waits for the pool: while another job has that, the caller works alone. */
static int32_t run(tm_pool *pool, tm_row_loop *loop, const void *call, int64_t parts, int64_t work, int64_t scratch_floats) {
    shared all = {loop, call, parts, parts, scratch_floats};
    int64_t wanted = tm_min(parts, work / WORK_PER_THREAD);
    if (wanted > 1 && tm_pool_enter(pool, 0)) {
        int32_t threads = tm_min(wanted, tm_pool_threads(pool));
        all.step = tm_ceil_div(parts, threads * STEPS_PER_THREAD);
        tm_pool_run(pool, threads, take_parts, &all);
        tm_pool_leave(pool);
    } else if (parts) {
        tm_pool_run(pool, 1, take_parts, &all);
    }
    return all.next_part >= parts ? TM_DONE : TM_NO_MEMORY;
}

void tm_map(tm_pool *pool, uint32_t family, int32_t function, const float *in, float *out, int64_t count) {
    tm_row_call call = {.in = in, .out = out, .width = count, .variant = function};
    run(pool, loops_of(family)->map, &call, tm_ceil_div(count, TM_MAP_PART), count * WORK_PER_VALUE, 0);
}

void tm_power(tm_pool *pool, uint32_t family, const float *bases, const float *exponents, float *out, int64_t count) {
    tm_row_call call = {.in = bases, .other = exponents, .out = out, .width = count};
    run(pool, loops_of(family)->power, &call, tm_ceil_div(count, TM_MAP_PART), count * WORK_PER_VALUE, 0);
}

void tm_normalize(tm_pool *pool, uint32_t family, const float *in, float *out, int64_t rows, int64_t width, const float *weight,
                  const float *bias, float epsilon, int32_t centres) {
    tm_row_call call = {.in = in, .other = weight, .bias = bias, .out = out, .width = width, .number = epsilon, .variant = centres};
    run(pool, loops_of(family)->normalize, &call, rows, rows * width * WORK_PER_VALUE, 0);
}

void tm_softmax(tm_pool *pool, uint32_t family, const float *in, float *out, int64_t rows, int64_t width, int32_t takes_log) {
    tm_row_call call = {.in = in, .out = out, .width = width, .variant = takes_log};
    run(pool, loops_of(family)->softmax, &call, rows, rows * width * WORK_PER_VALUE * 4, 0);
}

void tm_sum(tm_pool *pool, uint32_t family, const float *in, float *out, int64_t outer, int64_t length, int64_t inner, double divisor) {
    tm_row_call call = {.in = in, .out = out, .length = length, .width = inner, .number = divisor};
    run(pool, loops_of(family)->sum, &call, outer * tm_ceil_div(inner, TM_SUM_PART), outer * length * inner * WORK_PER_VALUE, 0);
}

int32_t tm_chain_product(tm_pool *pool, uint32_t family, const tm_chained *product) {
    const tm_row_loops *loops = loops_of(family);
    int64_t strips = product->outer * product->inner * tm_ceil_div(product->columns, loops->strip);
    return run(pool, loops->chain_product, product, strips * tm_ceil_div(product->rows, TM_CHAIN_ROWS),
               strips * loops->strip * product->depth * (product->rows + WORK_PER_VALUE), (product->depth + TM_CHAIN_ROWS) * loops->strip);
}

int32_t tm_attend(tm_pool *pool, uint32_t family, const tm_attention *attention) {
    const tm_row_loops *loops = loops_of(family);
    int64_t sharing = attention->queries * (attention->heads / attention->key_heads), depths = attention->depth + attention->value_depth;
    int64_t items = attention->batch * attention->key_heads;
    return run(pool, loops->attend, attention, items * tm_ceil_div(sharing, loops->strip),
               items * tm_round_up(sharing, loops->strip / 2) * (attention->keys + WORK_PER_VALUE) * (depths + 2 * WORK_PER_VALUE),
               (depths + attention->keys + 1) * loops->strip);
}
