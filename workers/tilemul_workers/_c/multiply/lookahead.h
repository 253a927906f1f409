/* Prefetches a rectangle of memory a few lines after each register tile, and ends with the last of them.

   What follows a run is a copy of the next run's rows, or the writing of the result. Both jump between short
   pieces, which the hardware does not foresee, and would wait for memory with the multipliers idle. */
#pragma once
#include "engine.h"

/* Fewer would start so early that the lines leave the cache again, and more would stall the tiles. */
enum { LEAST_LINES_PER_TILE = 12, MOST_LINES_PER_TILE = 64 };

typedef struct {
    const char *start;
    int64_t pieces, piece_bytes, stride;
    int64_t done_bytes; /* of the first piece */
    int64_t idle_tiles, lines_per_tile;
} lookahead;

static inline void spread_over(lookahead *ahead, int64_t tiles) {
    int64_t lines = ahead->pieces * tm_ceil_div(ahead->piece_bytes, TM_LINE), each = tm_ceil_div(lines, tiles);
    ahead->lines_per_tile = each < LEAST_LINES_PER_TILE ? LEAST_LINES_PER_TILE : tm_min(each, MOST_LINES_PER_TILE);
    ahead->idle_tiles = tiles - tm_ceil_div(lines, ahead->lines_per_tile);
}

static inline void look_ahead(lookahead *ahead) {
    if (ahead->idle_tiles-- > 0) return;
    for (int64_t line = 0; line < ahead->lines_per_tile && ahead->pieces; line++) {
        __builtin_prefetch(ahead->start + ahead->done_bytes, 0, 2);
        if ((ahead->done_bytes += TM_LINE) >= ahead->piece_bytes)
            ahead->start += ahead->stride, ahead->pieces--, ahead->done_bytes = 0;
    }
}
