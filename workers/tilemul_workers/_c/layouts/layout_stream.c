/* Writes a target that is too large to stay in the cache, as a good memcpy does.
 *
 * An ordinary store first reads its line from memory. A streaming store does not, but it pays only for long
 * contiguous runs, which tile functions do not write. So a block is assembled in a scratch buffer and then
 * streamed out run by run. Memory would serve no reads meanwhile, so each run prefetches as much of the next
 * block's source. */
#include "layout.h"

enum { LINE_BYTES = 64, STREAM_BYTES = 16, ALIASING_BYTES = 256 };

#if defined(__x86_64__)
static void stream(char *to, const char *from, int64_t bytes) {
    int64_t at = tm_min(bytes, -(intptr_t)to & (STREAM_BYTES - 1));
    if (at) memcpy(to, from, at);
    for (; at + STREAM_BYTES <= bytes; at += STREAM_BYTES)
        _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
    if (at < bytes) memcpy(to + at, from + at, bytes - at);
}

void tm_finish_streams(void) { _mm_sfence(); }
#else
/* Arm cores notice a run of whole lines by themselves. */
static void stream(char *to, const char *from, int64_t bytes) { memcpy(to, from, bytes); }

void tm_finish_streams(void) {}
#endif

/* Visits a move's units in order; `move.to` and `move.from` point at the current one. */
typedef struct {
    tm_move move;
    int64_t index[TM_AXES];
} cursor;

/* After the last unit it returns to the first, and says so with 0. */
static inline int advance(cursor *units) {
    for (int i = 0; i < TM_AXES; i++) {
        tm_axis axis = units->move.axes[i];
        int64_t steps = units->index[i] + 1 < axis.count ? 1 : -units->index[i];
        units->index[i] += steps;
        units->move.to += steps * axis.to_stride;
        units->move.from += steps * axis.from_stride;
        if (steps == 1) return 1;
    }
    return 0;
}

/* A move whose units are the contiguous runs of another's source. */
static tm_move source_runs(tm_move move) {
    move.to = (char *)move.from;
    for (int axis = 0; axis < TM_AXES; axis++) move.axes[axis].to_stride = move.axes[axis].from_stride;
    return tm_simplify(move);
}

/* Continues from byte `done` of the current run, and returns the same for the next call. */
static inline int64_t prefetch(cursor *runs, int64_t done, int64_t bytes) {
    while (bytes > 0) {
        int64_t part = tm_min(bytes, runs->move.unit_bytes - done);
        intptr_t start = (intptr_t)runs->move.from + done;
        for (intptr_t line = start & -LINE_BYTES; line < start + part; line += LINE_BYTES)
            __builtin_prefetch((const void *)line, 0, 2);
        bytes -= part;
        done += part;
        if (done == runs->move.unit_bytes) {
            done = 0;
            advance(runs);
        }
    }
    return done;
}

void tm_stream_block(tm_move block, tm_move next, uint32_t features) {
    if (tm_move_bytes(&block) == block.unit_bytes) {
        stream(block.to, block.from, block.unit_bytes);
        return;
    }
    /* The scratch keeps the target's order, with a line between runs that would share cache sets. */
    _Alignas(LINE_BYTES) char scratch[TM_BLOCK_BYTES + TM_BLOCK_BYTES / ALIASING_BYTES * LINE_BYTES];
    tm_move in = block, out = block;
    out.from = in.to = scratch;
    int64_t stride = block.unit_bytes;
    int is_first_run = 1;
    for (int axis = 0; axis < TM_AXES; axis++) {
        if (is_first_run && block.axes[axis].to_stride != stride) {
            is_first_run = 0;
            if (stride % ALIASING_BYTES == 0) stride += LINE_BYTES;
        }
        in.axes[axis].to_stride = out.axes[axis].from_stride = stride;
        stride *= block.axes[axis].count;
    }
    tm_run_block(in, features);

    cursor written = {tm_simplify(out), {0}}, fetched = {source_runs(next), {0}};
    int64_t fetched_bytes = 0;
    do {
        fetched_bytes = prefetch(&fetched, fetched_bytes, written.move.unit_bytes);
        stream(written.move.to, written.move.from, written.move.unit_bytes);
    } while (advance(&written));
}
