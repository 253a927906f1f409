/* The kernel of a sparse side by a few vectors: one band's sums. bands.h describes the pieces.
   The vectors are interleaved, as the lanes of one array, and so are their sums.

   A generated file defines VALUE, ADD(sum, a, b) and BANDS, which is the kernel's name. */
#include "bands.h"

#define LINE_VALUES (TM_LINE / (int64_t)sizeof(VALUE))
#define AHEAD_BYTES 2048 /* of the band itself */
#define AHEAD_FOR_VECTORS 64
#define AHEAD_FOR_SUMS 12

/* Each is compiled once for each value of `lanes` and `is_uniform`. */
#define SPECIALISED TARGET static inline __attribute__((always_inline)) void
#define VALUE_AT(at) (is_uniform ? first : values[at])
#define FETCH(pointer, bytes) __builtin_prefetch((const char *)(pointer) + (bytes), 0, 2)

SPECIALISED add_entry(int lanes, VALUE value, const VALUE *restrict vectors, VALUE *restrict sums) {
    _Pragma("GCC unroll 1") for (int lane = 0; lane < lanes; lane++) sums[lane] = ADD(sums[lane], value, vectors[lane]);
}

/* A diagonal is too short a stream for the hardware. Most go on in the next strip, so that part is fetched. */
SPECIALISED add_diagonal(int lanes, int is_uniform, const tm_piece *piece, const VALUE *restrict vectors,
                         VALUE *restrict sums) {
    const VALUE *restrict values = (const VALUE *)(piece + 1), first = values[0];
    const int64_t count = piece->count, step = LINE_VALUES / lanes;
    int64_t at = 0;
    for (; at + step <= count; at += step) {
        if (!is_uniform) FETCH(values + at, AHEAD_BYTES);
        FETCH(vectors + (at + TM_STRIP_LINES) * lanes, 0);
        FETCH(sums + (at + TM_STRIP_LINES) * lanes, 0);
        _Pragma("GCC unroll 1") for (int64_t own = 0; own < step; own++)
            add_entry(lanes, VALUE_AT(at + own), vectors + (at + own) * lanes, sums + (at + own) * lanes);
    }
    for (; at < count; at++) add_entry(lanes, VALUE_AT(at), vectors + at * lanes, sums + at * lanes);
}

SPECIALISED add_scatter(int lanes, int is_uniform, const tm_piece *piece, const VALUE *restrict vectors,
                        VALUE *restrict sums) {
    const VALUE *restrict values = (const VALUE *)(piece + 1), first = values[0];
    const tm_place *restrict places = tm_piece_places(piece, sizeof(VALUE));
    int64_t at = 0, count = piece->count;
    for (; at + AHEAD_FOR_VECTORS + 8 <= count; at += 8) {
        if (!is_uniform) FETCH(values + at, AHEAD_BYTES);
        FETCH(places + at, AHEAD_BYTES);
        _Pragma("GCC unroll 8") for (int64_t own = at; own < at + 8; own++) {
            FETCH(vectors + places[own + AHEAD_FOR_VECTORS].index * lanes, 0);
            if (lanes > 1) __builtin_prefetch(sums + places[own + AHEAD_FOR_SUMS].line * lanes, 1);
            add_entry(lanes, VALUE_AT(own), vectors + places[own].index * lanes, sums + places[own].line * lanes);
        }
    }
    for (; at < count; at++)
        add_entry(lanes, VALUE_AT(at), vectors + places[at].index * lanes, sums + places[at].line * lanes);
}

SPECIALISED add_band(int lanes, const tm_piece *piece, const VALUE *vectors, VALUE *sums) {
    for (; piece->kind != TM_END; piece = tm_next_piece(piece, sizeof(VALUE))) {
        const VALUE *from = vectors + (int64_t)piece->index * lanes;
        VALUE *to = sums + piece->line * lanes;
        if (piece->kind == TM_CLEAR) memset(to, 0, piece->count * lanes * sizeof(VALUE));
        else if (piece->kind == TM_DIAGONAL && piece->is_uniform) add_diagonal(lanes, 1, piece, from, to);
        else if (piece->kind == TM_DIAGONAL) add_diagonal(lanes, 0, piece, from, to);
        else if (piece->is_uniform) add_scatter(lanes, 1, piece, from, to);
        else add_scatter(lanes, 0, piece, from, to);
    }
}

TARGET static void BANDS(int64_t lanes, const void *band, const void *vectors, void *sums) {
    switch (lanes) {
        case 1: return add_band(1, band, vectors, sums);
        case 2: return add_band(2, band, vectors, sums);
        case 4: return add_band(4, band, vectors, sums);
        default: return add_band(8, band, vectors, sums);
    }
}
