/* A move: the strided copy that every part of a pack or an unpack comes down to. */
#pragma once
#include "tilemul.h"

enum { TM_AXES = 4 };

typedef struct {
    int64_t count;
    int64_t to_stride, from_stride; /* bytes */
} tm_axis;

/* Copies one unit, a run of bytes that is contiguous on both sides, for each index of the axes. */
typedef struct {
    char *to;
    const char *from;
    int64_t unit_bytes;
    tm_axis axes[TM_AXES];
} tm_move;

/* The source must not overlap the target. */
void tm_run_move(tm_move move, uint32_t features);
