/* Keeps a mapped file that was cut short, or that the disk cannot read, from killing the process.

   The system reports a read of such a page with SIGBUS. In a guarded mapping, the handler puts zeros in place
   of that page and all after it, and the read goes on. `_operands/mapping.py` then discards what came of it. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tilemul.h"

/* The handler may walk the list at any moment, so a guard is used again, and never freed. */
struct tm_guard {
    _Atomic uintptr_t start; /* 0 while it guards nothing */
    _Atomic uintptr_t stop;
    atomic_int is_taken;
    tm_guard *next;
};

static _Atomic(tm_guard *) guards;
static struct sigaction earlier;
static uintptr_t page_bytes;

static int replaced_by_zeros(uintptr_t address) {
    for (tm_guard *guard = guards; guard; guard = guard->next) {
        uintptr_t start = guard->start, stop = guard->stop, page = address - address % page_bytes;
        if (start && start <= address && address < stop && start == guard->start)
            return mmap((void *)page, stop - page, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0) != MAP_FAILED;
    }
    return 0;
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    int saved_errno = errno, is_mended = info->si_code > 0 && replaced_by_zeros((uintptr_t)info->si_addr);
    errno = saved_errno;
    if (is_mended) return;
    if (earlier.sa_flags & SA_SIGINFO) {
        earlier.sa_sigaction(number, info, context);
    } else {
        sigaction(SIGBUS, &earlier, NULL);
        raise(SIGBUS);
    }
}

static void install(void) {
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigemptyset(&action.sa_mask);
    page_bytes = (uintptr_t)sysconf(_SC_PAGESIZE);
    sigaction(SIGBUS, &action, &earlier);
}

tm_guard *tm_guard_begin(const void *start, size_t nbytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
    tm_guard *guard = guards;
    while (guard && (guard->is_taken || atomic_exchange(&guard->is_taken, 1))) guard = guard->next;
    if (!guard) {
        if (!(guard = calloc(1, sizeof *guard))) return NULL;
        guard->is_taken = 1;
        guard->next = guards;
        while (!atomic_compare_exchange_weak(&guards, &guard->next, guard)) {}
    }
    guard->stop = (uintptr_t)start + nbytes;
    guard->start = (uintptr_t)start;
    return guard;
}

void tm_guard_end(tm_guard *guard) {
    if (!guard) return;
    guard->start = 0;
    guard->is_taken = 0;
}
