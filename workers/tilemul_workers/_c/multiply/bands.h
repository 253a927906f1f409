/* A sparse side that is packed for vectors. Its lines are cut into bands whose sums stay in the private cache.
   A band is a list of pieces, in which each line meets its entries in the order of their indices:

       diagonal   sums[line + i] += values[i] * vector[index + i]          no indices are kept
       scatter    sums[places[i].line] += values[i] * vector[index + places[i].index]

   Stencils and banded matrices become diagonals, which are summed a vector of lines at a time. The rest is
   scattered in the order of its indices, so the vector streams by and only the sums are met at random. No step
   waits for the end of a line, so uneven lines cost nothing. A piece whose values are all equal keeps one. */
#pragma once
#include "engine.h"

/* Its values follow, then a scatter's places, and then padding to eight bytes. */
typedef struct {
    uint8_t kind, is_uniform;
    uint16_t line;
    int32_t index;
    int64_t count;
} tm_piece;

typedef struct {
    uint16_t line, index;
} tm_place;

static inline int64_t tm_piece_values(const tm_piece *piece) { return piece->is_uniform ? 1 : piece->count; }

static inline tm_place *tm_piece_places(const tm_piece *piece, int64_t value_bytes) {
    return (tm_place *)((char *)(piece + 1) + tm_piece_values(piece) * value_bytes);
}

static inline tm_piece *tm_next_piece(const tm_piece *piece, int64_t value_bytes) {
    if (piece->kind == TM_CLEAR) return (tm_piece *)piece + 1;
    tm_place *end = tm_piece_places(piece, value_bytes) + (piece->kind == TM_SCATTER ? piece->count : 0);
    return (tm_piece *)(((uintptr_t)end + 7) & ~(uintptr_t)7);
}
