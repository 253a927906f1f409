/* A small result over a long depth, such as a Gram matrix of many samples. Cutting that result into blocks would have
   each thread pack the same lines. So a thread takes the whole result for one run of depth, and the runs are added to
   the total in their order. */
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "engine.h"

enum { MOST_YIELDS = 64, NAP_NANOSECONDS = 20000 };

typedef struct {
    const tm_job *job;
    tm_block block;
    char *scratch;
    uintptr_t thread_bytes;
    tm_thread total;
    atomic_llong next, added; /* of depth */
} shared;

static tm_thread lay_out(const shared *all, uintptr_t *next) {
    return tm_lay_out(all->job, all->block.rows, tm_round_up(all->block.columns, all->job->panel_lines), next);
}

static void add_to_total(const shared *all, const tm_thread *thread) {
    const tm_job *job = all->job;
    for (int64_t row = 0; row < all->block.rows; row++) {
        int64_t first = job->is_triangular ? tm_max(0, row - job->diagonal) / 16 * 16 : 0;
        int64_t at = row * thread->sums_stride + first * tm_type_bytes(job->kernel->sums_type);
        job->kernel->loops->add(job->kernel->sums_type, all->total.sums + at, thread->sums + at, all->block.columns - first);
    }
}

/* A long wait means that the thread before has lost its core, as to one that decodes the next block. */
static void wait_for_turn(const shared *all, int64_t depth) {
    for (int tries = 0; all->added != depth; tries++)
        if (tries < MOST_YIELDS) sched_yield();
        else nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
}

static void work(void *context, int32_t index) {
    shared *all = context;
    tm_thread thread = lay_out(all, &(uintptr_t){(uintptr_t)all->scratch + index * all->thread_bytes});
    tm_clear_zeros(&thread);
    memset(thread.sums, 0, all->block.rows * thread.sums_stride);
    /* A thread takes its next run early, to prefetch it. */
    for (int64_t depth = atomic_fetch_add(&all->next, TM_RUN), next; depth < all->job->depth; depth = next) {
        next = atomic_fetch_add(&all->next, TM_RUN);
        tm_sum_one_run(&thread, &all->block, depth, next);
        wait_for_turn(all, depth);
        add_to_total(all, &thread);
        all->added += TM_RUN;
    }
}

int32_t tm_share_depth(tm_pool *pool, const tm_job *job) {
    shared all = {job, tm_block_at(job, 0)};
    int32_t threads = tm_min(tm_pool_threads(pool), job->most_threads);
    lay_out(&all, &all.thread_bytes);
    if (!(all.scratch = tm_pool_scratch(pool, (threads + 1) * all.thread_bytes))) return TM_NO_MEMORY;
    all.total = lay_out(&all, &(uintptr_t){(uintptr_t)all.scratch + threads * all.thread_bytes});
    tm_start_sums(&all.total, &all.block);
    tm_pool_run(pool, threads, work, &all);
    tm_float_mode before = tm_enter_default_mode();
    int32_t status = tm_deliver(&all.total, &all.block);
    return tm_restore_mode(before), status;
}
