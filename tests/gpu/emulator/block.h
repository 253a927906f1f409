/* What emulated kernels ask of the emulated driver, which runs a block's threads as fibers. */
#pragma once
#include <cstddef>

struct Index {
    unsigned x, y;
};

extern "C" {
extern Index threadIdx, blockIdx, gridDim;
extern void *emulated_shared;

/* Waits for the whole block, and counts the threads that gave a non-zero vote. */
int emulated_barrier(int vote);

/* Waits for the whole warp. One lane calls `together` with what each lane gave. */
void emulated_meeting(void *own, void (*together)(void **lanes));

void emulated_begin_copy(void *to, const void *from);
void emulated_close_copy_group();
void emulated_await_copy_groups(int pending);
}
