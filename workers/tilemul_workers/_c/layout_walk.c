/* Runs a move, a unit at a time. */
#include "layout.h"

static void walk(const tm_move *move, int level, char *to, const char *from) {
    if (level < 0) {
        memcpy(to, from, move->unit_bytes);
        return;
    }
    tm_axis axis = move->axes[level];
    for (int64_t i = 0; i < axis.count; i++) walk(move, level - 1, to + i * axis.to_stride, from + i * axis.from_stride);
}

void tm_run_move(tm_move move, uint32_t features) { walk(&move, TM_AXES - 1, move.to, move.from); }
