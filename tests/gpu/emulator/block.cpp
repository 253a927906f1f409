/* Runs a grid: one block at a time, with its threads as fibers.

   Blocks, warps and lanes go in a shuffled order, and each warp runs as far ahead as its barriers allow. So a kernel
   that lacks a barrier reads what is stale or not yet written. */
#include "block.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

Index threadIdx, blockIdx, gridDim;
void *emulated_shared;

namespace {

constexpr int MOST_THREADS = 1024, MOST_COPIES = 64;
constexpr size_t STACK_BYTES = (256 << 10) + 4096 + 320; /* uneven, or all stacks would share their cache sets */

enum State { READY, AT_MEETING, AT_BARRIER, DONE };

struct Copy {
    void *to;
    const void *from;
    int group;
};

struct Fiber {
    void *resume[5];
    State state;
    bool has_started;
    int groups, first_copy, copies;
    Copy copy[MOST_COPIES];
};

Fiber fibers[MOST_THREADS];
void *scheduler[5], *offers[32];
void (*kernel)(const void *), (*meeting)(void **);
const void *arguments;
int votes, counted;
std::minstd_rand shuffler;

[[noreturn]] void fail(const char *why) {
    fprintf(stderr, "emulated GPU: %s, in block (%u, %u)\n", why, blockIdx.x, blockIdx.y);
    abort();
}

/* GCC's own jumps save three words, where `swapcontext` calls the kernel. */
__attribute__((noinline)) void jump(void **to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void pause_as(State state) {
    Fiber &own = fibers[threadIdx.x];
    own.state = state;
    if (!__builtin_setjmp(own.resume)) jump(scheduler);
}

void serve() {
    for (;; pause_as(DONE)) kernel(arguments);
}

__attribute__((noinline)) void start() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {mmap(nullptr, STACK_BYTES + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0,
                        STACK_BYTES + threadIdx.x % 64 * 64 - 320};
    makecontext(&context, serve, 0);
    fibers[threadIdx.x].has_started = true;
    setcontext(&context);
}

__attribute__((noinline)) void resume(int thread) {
    threadIdx.x = thread;
    if (__builtin_setjmp(scheduler)) return;
    if (fibers[threadIdx.x].has_started) jump(fibers[threadIdx.x].resume);
    else start();
}

std::vector<int> shuffled(size_t count) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), shuffler);
    return order;
}

/* Until all its lanes are at a barrier, or done. Gives which. */
State run_warp(int warp) {
    for (;;) {
        unsigned first = shuffler(), stride = shuffler() | 1;
        for (unsigned turn = 0; turn < 32; turn++) resume(32 * warp + (first + turn * stride) % 32);
        State state = fibers[32 * warp].state;
        for (int lane = 0; lane < 32; lane++)
            if (fibers[32 * warp + lane].state != state) fail("a warp's lanes wait in different places");
        if (state != AT_MEETING) return state;
        meeting(offers);
    }
}

void run_block(int threads) {
    for (int thread = 0; thread < threads; thread++) fibers[thread].groups = fibers[thread].first_copy = fibers[thread].copies = 0;
    for (int done = 0; !done; counted = votes) {
        votes = 0;
        for (int warp : shuffled(threads / 32)) done += run_warp(warp) == DONE;
        if (done % (threads / 32)) fail("some warps ended while others wait at a barrier");
    }
    for (int thread = 0; thread < threads; thread++)
        if (fibers[thread].first_copy != fibers[thread].copies) fail("a thread ended with copies on their way");
}

}  // namespace

int emulated_barrier(int vote) {
    votes += vote != 0;
    pause_as(AT_BARRIER);
    return counted;
}

void emulated_meeting(void *own, void (*together)(void **)) {
    offers[threadIdx.x % 32] = own, meeting = together;
    pause_as(AT_MEETING);
}

void emulated_begin_copy(void *to, const void *from) {
    Fiber &own = fibers[threadIdx.x];
    if (own.copies - own.first_copy == MOST_COPIES) fail("too many copies are on their way");
    own.copy[own.copies++ % MOST_COPIES] = {to, from, own.groups};
}

void emulated_close_copy_group() { fibers[threadIdx.x].groups++; }

void emulated_await_copy_groups(int pending) {
    Fiber &own = fibers[threadIdx.x];
    for (; own.first_copy < own.copies; own.first_copy++) {
        const Copy &copy = own.copy[own.first_copy % MOST_COPIES];
        if (copy.group >= own.groups - pending) break;
        memcpy(copy.to, copy.from, 16);
    }
}

void run_grid(void (*call)(const void *), const void *given, Index grid, int threads, size_t shared_bytes) {
    kernel = call, arguments = given, gridDim = grid;
    if (posix_memalign(&emulated_shared, 16, shared_bytes)) fail("no room for shared memory");
    for (unsigned block : shuffled((size_t)grid.x * grid.y)) {
        blockIdx = {block % grid.x, block / grid.x};
        memset(emulated_shared, 0x7b, shared_bytes);
        run_block(threads);
    }
    free(emulated_shared);
}
