/* Hands a block to the first tile function that accepts it. */
#include "layout.h"

static int64_t source_distance(tm_axis axis) {
    return axis.count == 1 ? INT64_MAX : tm_abs(axis.from_stride);
}

static void swap_axes(tm_move *move, int a, int b) {
    tm_axis kept = move->axes[a];
    move->axes[a] = move->axes[b];
    move->axes[b] = kept;
}

/* Axis 0 is the closest-packed in the target. This makes axis 1 the closest of the others in the source. */
static void bring_source_axis_forward(tm_move *move) {
    for (int axis = TM_AXES - 1; axis > 1; axis--)
        if (source_distance(move->axes[axis]) < source_distance(move->axes[axis - 1]))
            swap_axes(move, axis, axis - 1);
}

static uint32_t pattern_of(const tm_move *move) {
    const tm_axis *axes = move->axes;
    return (axes[0].to_stride == move->unit_bytes ? TM_TO_ALONG_0 : 0)
           | (axes[0].from_stride == move->unit_bytes ? TM_FROM_ALONG_0 : 0)
           | (axes[1].from_stride == move->unit_bytes ? TM_FROM_ALONG_1 : 0)
           | (axes[0].from_stride == 0 ? TM_FROM_STILL : 0);
}

static int fits_axes(const tm_tile_function *function, const tm_axis *axes) {
    return axes[0].count >= function->least_counts[0] && axes[1].count >= function->least_counts[1]
           && (!function->to_line_bytes || axes[1].to_stride == function->to_line_bytes)
           && (!function->from_line_bytes || axes[0].from_stride == function->from_line_bytes);
}

static const tm_tile_function *choose_function(const tm_move *move, uint32_t features) {
    uint32_t pattern = pattern_of(move);
    for (const tm_tile_function *function = tm_tile_functions;; function++) {
        int fits_unit = function->unit_bytes ? move->unit_bytes == function->unit_bytes
                                             : move->unit_bytes >= function->least_unit_bytes;
        if (fits_unit && !(function->needs & ~features) && !(function->pattern & ~pattern)
            && fits_axes(function, move->axes))
            return function;
    }
}

/* A plain copy takes its axes in any order. Like a transpose, it should follow the side whose lines lie far
 * apart; and an innermost loop of two or three units would be mostly overhead. */
static int copies_faster_along_axis_1(const tm_axis *axes) {
    if (axes[0].count < 4 || axes[1].count < 4) return axes[1].count > axes[0].count;
    return tm_abs(axes[0].from_stride) > axes[1].to_stride;
}

void tm_run_block(tm_move block, uint32_t features) {
    bring_source_axis_forward(&block);
    const tm_tile_function *function = choose_function(&block, features);
    if (!function->pattern && copies_faster_along_axis_1(block.axes)) swap_axes(&block, 0, 1);
    tm_move part = block;
    for (int64_t index = 0; index < block.axes[3].count; index++) {
        part.to = block.to + index * block.axes[3].to_stride;
        part.from = block.from + index * block.axes[3].from_stride;
        function->run(&part);
    }
}
