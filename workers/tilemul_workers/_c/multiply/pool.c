/* Native threads that sleep between jobs. The caller works too, and never waits for one that has not woken.
 *
 * Beside a library that keeps an OpenMP team spinning, a pool borrows that team, and starts no thread of its own. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include "engine.h"

/* About what waking a sleeping thread costs, so spinning at most doubles the price of a wait. */
#define SPIN_NANOSECONDS 60000
#define HUGE_PAGE_BYTES (2 << 20)

typedef void openmp_parallel(void (*member)(void *), void *argument, unsigned threads, unsigned flags);

struct tm_pool {
    pthread_mutex_t turn; /* held for a whole job */
    pthread_mutex_t mutex;
    pthread_cond_t posted, finished;
    void (*work)(void *context, int32_t thread);
    void *context;
    int32_t seats; /* how many more helpers the current job takes */
    atomic_int generation, busy;
    int closing;
    char *scratch;
    size_t scratch_bytes;
    openmp_parallel *parallel; /* NULL unless it borrows */
    int32_t size, team, helper_count, wanted_helpers;
    pthread_t helpers[];
};

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void spin_until(atomic_int *value, int wanted) {
    for (int64_t stop = now() + SPIN_NANOSECONDS; atomic_load(value) != wanted && now() < stop;) {}
}

#if defined(__x86_64__)
#define DEFAULT_CONTROL 0x1f80 /* of MXCSR: round to nearest, keep subnormals, and mask every exception */

tm_float_mode tm_enter_default_mode(void) {
    tm_float_mode before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(DEFAULT_CONTROL | (before & FE_ALL_EXCEPT & ~FE_UNDERFLOW)); /* distances.c reads that flag */
    return before;
}

void tm_restore_mode(tm_float_mode mode) { __builtin_ia32_ldmxcsr(mode); }
#else
tm_float_mode tm_enter_default_mode(void) {
    fenv_t before;
    fegetenv(&before);
    fesetenv(FE_DFL_ENV);
    return before;
}

void tm_restore_mode(tm_float_mode mode) { fesetenv(&mode); }
#endif

static void work_in_default_mode(void (*work)(void *, int32_t), void *context, int32_t thread) {
    tm_float_mode before = tm_enter_default_mode();
    work(context, thread);
    tm_restore_mode(before);
}

static void *help(void *argument) {
    tm_pool *pool = argument;
    pthread_mutex_lock(&pool->mutex);
    while (!pool->closing) {
        if (!pool->seats) {
            pthread_cond_wait(&pool->posted, &pool->mutex);
            continue;
        }
        int32_t thread = pool->seats--;
        int generation = pool->generation;
        pool->busy++;
        pthread_mutex_unlock(&pool->mutex);
        work_in_default_mode(pool->work, pool->context, thread);
        pthread_mutex_lock(&pool->mutex);
        if (--pool->busy == 0) pthread_cond_signal(&pool->finished);
        pthread_mutex_unlock(&pool->mutex);
        spin_until(&pool->generation, (generation + 1) & 0xffff);
        pthread_mutex_lock(&pool->mutex);
    }
    pthread_mutex_unlock(&pool->mutex);
    return NULL;
}

tm_pool *tm_pool_new(int32_t threads) {
    tm_pool *pool = calloc(1, sizeof *pool + threads * sizeof(pthread_t));
    if (!pool) return NULL;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->posted, NULL);
    pthread_cond_init(&pool->finished, NULL);
    pthread_mutex_init(&pool->turn, NULL);
    pool->size = pool->team = threads, pool->wanted_helpers = threads - 1;
    return pool;
}

/* They inherit a full signal mask, so that signals wake a thread that can act on them. */
static void start_helpers(tm_pool *pool) {
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* a thread's own fault, which would kill the process if it were blocked */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool->helper_count < pool->wanted_helpers && !pthread_create(&pool->helpers[pool->helper_count], NULL, help, pool))
        pool->helper_count++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pool->wanted_helpers = pool->helper_count;
}

int tm_pool_enter(tm_pool *pool, int waits) {
    if ((waits ? pthread_mutex_lock : pthread_mutex_trylock)(&pool->turn)) return 0;
    if (!pool->parallel && pool->helper_count < pool->wanted_helpers) start_helpers(pool);
    return 1;
}

void tm_pool_leave(tm_pool *pool) { pthread_mutex_unlock(&pool->turn); }

void tm_pool_free(tm_pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pool->closing = 1;
    pthread_cond_broadcast(&pool->posted);
    pthread_mutex_unlock(&pool->mutex);
    for (int32_t helper = 0; helper < pool->helper_count; helper++) pthread_join(pool->helpers[helper], NULL);
    free(pool->scratch);
    free(pool);
}

int32_t tm_pool_threads(const tm_pool *pool) { return tm_min(pool->team, pool->parallel ? pool->size : pool->helper_count + 1); }

void tm_pool_borrow(tm_pool *pool, uintptr_t parallel, int32_t team) {
    pthread_mutex_lock(&pool->turn);
    pool->parallel = (openmp_parallel *)parallel, pool->team = team;
    pthread_mutex_unlock(&pool->turn);
}

/* The second-level cache goes by physical address, so only within a huge page do rows spread evenly over it. */
char *tm_pool_scratch(tm_pool *pool, size_t bytes) {
    if (bytes > pool->scratch_bytes) {
        free(pool->scratch);
        size_t alignment = bytes > HUGE_PAGE_BYTES / 8 ? HUGE_PAGE_BYTES : TM_LINE;
        bytes = tm_round_up(bytes, alignment);
        pool->scratch = aligned_alloc(alignment, bytes);
        pool->scratch_bytes = pool->scratch ? bytes : 0;
#ifdef MADV_HUGEPAGE
        if (pool->scratch && alignment == HUGE_PAGE_BYTES) madvise(pool->scratch, bytes, MADV_HUGEPAGE);
#endif
    }
    return pool->scratch;
}

typedef struct {
    void (*work)(void *context, int32_t thread);
    void *context;
    int32_t threads;
    atomic_int arrivals;
} team_job;

static void work_in_team(void *argument) {
    team_job *job = argument;
    int32_t thread = job->arrivals++;
    if (thread < job->threads) work_in_default_mode(job->work, job->context, thread);
}

void tm_pool_run(tm_pool *pool, int32_t threads, void (*work)(void *, int32_t), void *context) {
    if (threads > 1 && pool->parallel) { /* always the whole team, since OpenMP ends the threads that a region leaves out */
        pool->parallel(work_in_team, &(team_job){work, context, threads}, pool->team, 0);
        return;
    }
    if (threads > 1) {
        pthread_mutex_lock(&pool->mutex);
        pool->work = work, pool->context = context, pool->seats = threads - 1;
        pthread_mutex_unlock(&pool->mutex);
        pool->generation = (pool->generation + 1) & 0xffff;
        pthread_cond_broadcast(&pool->posted);
    }
    work_in_default_mode(work, context, 0);
    if (threads > 1) {
        pthread_mutex_lock(&pool->mutex);
        pool->seats = 0;
        pthread_mutex_unlock(&pool->mutex);
        spin_until(&pool->busy, 0);
        pthread_mutex_lock(&pool->mutex);
        while (pool->busy) pthread_cond_wait(&pool->finished, &pool->mutex);
        pthread_mutex_unlock(&pool->mutex);
    }
}
