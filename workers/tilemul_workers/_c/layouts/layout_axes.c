/* Brings a move into its simplest form, so that few tile functions serve every tile shape and stride. */
#include "layout.h"

static const tm_axis UNUSED_AXIS = {1, 0, 0};

/* Orders the axes as the target stores them, each running forwards there. Returns how many are in use. */
static int sort_axes(tm_move *move) {
    int used = 0;
    for (int i = 0; i < TM_AXES; i++) {
        tm_axis axis = move->axes[i];
        if (axis.count == 1) continue;
        if (axis.to_stride < 0) {
            move->to += (axis.count - 1) * axis.to_stride;
            move->from += (axis.count - 1) * axis.from_stride;
            axis = (tm_axis){axis.count, -axis.to_stride, -axis.from_stride};
        }
        int place = used++;
        for (; place > 0 && move->axes[place - 1].to_stride > axis.to_stride; place--)
            move->axes[place] = move->axes[place - 1];
        move->axes[place] = axis;
    }
    return used;
}

/* Joins each axis that continues the unit, or the axis before it, on both sides. A tile of 16 x 4 bytes whose
 * rows are contiguous thus becomes one of 16 x 1 words, and a grid of 1 x 1 tiles a plain 2-D copy. */
static void merge_axes(tm_move *move, int used) {
    int kept = 0;
    for (int i = 0; i < used; i++) {
        tm_axis axis = move->axes[i], last = kept ? move->axes[kept - 1] : (tm_axis){move->unit_bytes, 1, 1};
        if (axis.to_stride != last.count * last.to_stride
            || axis.from_stride != last.count * last.from_stride)
            move->axes[kept++] = axis;
        else if (kept)
            move->axes[kept - 1].count *= axis.count;
        else
            move->unit_bytes *= axis.count;
    }
    while (kept < TM_AXES) move->axes[kept++] = UNUSED_AXIS;
}

tm_move tm_simplify(tm_move move) {
    merge_axes(&move, sort_axes(&move));
    return move;
}
