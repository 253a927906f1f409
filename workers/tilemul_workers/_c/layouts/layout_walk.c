/* Runs a move a block at a time. A block fits the private cache, and is long enough on both sides that whole
 * cache lines are used and the hardware prefetchers have runs to follow.
 *
 * The sizes are empirical, from an AMD Zen 3. */
#include "layout.h"

enum {
    SMALL_BLOCK_BYTES = 16 << 10, /* what streams best, if its runs are long */
    LONG_RUN_BYTES = 1024,
    SHORTEST_STREAM_BYTES = 512,
    STREAMED_BYTES = 16 << 20, /* a smaller target may well be read again from the cache */
};

typedef enum { SOURCE, TARGET } side;

/* Whether one axis is closer-packed than another. Those of a simplified move are in the target's order. */
static int is_closer(const tm_move *move, side which, int axis, int other) {
    int64_t gap = tm_abs(move->axes[axis].from_stride) - tm_abs(move->axes[other].from_stride);
    return which == SOURCE && gap ? gap < 0 : axis < other;
}

/* The closest-packed axis that a part of the move does not span, or -1. */
static int open_axis(const tm_move *move, const tm_move *part, side which) {
    int open = -1;
    for (int axis = 0; axis < TM_AXES; axis++)
        if (part->axes[axis].count < move->axes[axis].count
            && (open < 0 || is_closer(move, which, axis, open)))
            open = axis;
    return open;
}

/* What a block holds along one side's open axis and the closer ones. */
static int64_t run_bytes(const tm_move *move, const tm_move *block, side which) {
    int open = open_axis(move, block, which);
    int64_t bytes = block->unit_bytes;
    for (int axis = 0; axis < TM_AXES; axis++)
        if (!is_closer(move, which, open, axis)) bytes *= block->axes[axis].count;
    return bytes;
}

/* Of a move above TM_BLOCK_BYTES. Starts from one unit, and doubles along the side with the shorter runs. */
static tm_move first_block(const tm_move *move, int64_t enough_bytes) {
    tm_move block = *move;
    for (int axis = 0; axis < TM_AXES; axis++) block.axes[axis].count = 1;
    while (2 * tm_move_bytes(&block) <= TM_BLOCK_BYTES) {
        int64_t target = run_bytes(move, &block, TARGET), source = run_bytes(move, &block, SOURCE);
        if (tm_move_bytes(&block) >= enough_bytes && tm_min(target, source) >= LONG_RUN_BYTES) break;
        int axis = open_axis(move, &block, target <= source ? TARGET : SOURCE);
        block.axes[axis].count = tm_min(2 * block.axes[axis].count, move->axes[axis].count);
    }
    return block;
}

static tm_move block_at(const tm_move *move, const tm_move *first, const int64_t *corner) {
    tm_move block = *first;
    for (int axis = 0; axis < TM_AXES; axis++) {
        block.axes[axis].count = tm_min(first->axes[axis].count, move->axes[axis].count - corner[axis]);
        block.to += corner[axis] * move->axes[axis].to_stride;
        block.from += corner[axis] * move->axes[axis].from_stride;
    }
    return block;
}

/* Steps in the source's order, since a missed read stalls longer than a missed write. Returns 0 at the end. */
static int next_corner(const tm_move *move, const tm_move *first, int64_t *corner) {
    tm_move reached = *move;
    for (int axis = 0; axis < TM_AXES; axis++)
        reached.axes[axis].count = corner[axis] + first->axes[axis].count;
    int axis = open_axis(move, &reached, SOURCE);
    if (axis < 0) return 0;
    for (int other = 0; other < TM_AXES; other++)
        if (is_closer(move, SOURCE, other, axis)) corner[other] = 0;
    corner[axis] += first->axes[axis].count;
    return 1;
}

/* Streaming needs a large target with contiguous runs, and a source whose lines are all needed. */
static int is_worth_streaming(const tm_move *move) {
    int64_t target_run = move->unit_bytes;
    int source_has_runs = move->unit_bytes >= SHORTEST_STREAM_BYTES;
    for (int axis = 0; axis < TM_AXES; axis++) {
        if (move->axes[axis].to_stride == target_run) target_run *= move->axes[axis].count;
        source_has_runs |= move->axes[axis].from_stride == move->unit_bytes;
    }
    return tm_move_bytes(move) >= STREAMED_BYTES && target_run >= SHORTEST_STREAM_BYTES && source_has_runs;
}

void tm_run_move(tm_move move, uint32_t features) {
    move = tm_simplify(move);
    if (tm_move_bytes(&move) <= TM_BLOCK_BYTES) {
        tm_run_block(move, features);
        return;
    }
    int streams = is_worth_streaming(&move);
    int64_t corner[TM_AXES] = {0};
    tm_move first = first_block(&move, streams ? SMALL_BLOCK_BYTES : TM_BLOCK_BYTES), next = first;
    for (int more = 1; more;) {
        tm_move block = next;
        more = next_corner(&move, &first, corner);
        next = block_at(&move, &first, corner);
        if (streams)
            tm_stream_block(block, next, features);
        else
            tm_run_block(block, features);
    }
    if (streams) tm_finish_streams();
}
