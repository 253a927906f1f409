/* Turns compressed rows into one band's pieces. It moves values as bits, and does no arithmetic. */
#include <stdlib.h>

#include "bands.h"

#define LEAST_DIAGONAL 16 /* entries, on average. A shorter one costs more than scattering it. */
#define BUCKETS 4096      /* of indices. With more, sorting is slower and the product no faster. */

typedef struct {
    const int64_t *indptr;
    const int32_t *indices;
    const char *values;
    int64_t value_bytes;
    tm_piece *next;
    int64_t line_count, *lines; /* those that are left to scatter */
} packer;

static uint64_t value_at(const packer *band, int64_t entry) {
    return band->value_bytes == 8 ? ((const uint64_t *)band->values)[entry] : ((const uint32_t *)band->values)[entry];
}

static void set_value(const packer *band, tm_piece *piece, int64_t at, uint64_t bits) {
    if (band->value_bytes == 8) ((uint64_t *)(piece + 1))[at] = bits;
    else ((uint32_t *)(piece + 1))[at] = bits;
}

static int by_value(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* Lists where diagonals begin, as keys that sort by diagonal and then by line. Gives -1 for over `most`. */
static int64_t find_diagonals(const packer *band, int64_t first, int64_t stop, int64_t *keys, int64_t most) {
    const int64_t *indptr = band->indptr;
    int64_t count = 0;
    for (int64_t line = first; line < stop; line++) {
        int64_t above = indptr[line - (line > first)];
        for (int64_t entry = indptr[line]; entry < indptr[line + 1]; entry++) {
            int64_t index = band->indices[entry];
            while (above < indptr[line] && band->indices[above] < index - 1) above++;
            if (above < indptr[line] && band->indices[above] == index - 1) continue;
            if (count == most) return -1;
            keys[count++] = (index + stop - line) * TM_STRIP_LINES + line - first;
        }
    }
    return count;
}

/* Taken in the order of their keys, diagonals find each line's entries one after another. */
static void add_diagonals(packer *band, int64_t first, int64_t stop, int64_t *keys, int64_t count) {
    int64_t cursors[TM_STRIP_LINES];
    memcpy(cursors, band->indptr + first, (stop - first) * sizeof *cursors);
    qsort(keys, count, sizeof *keys, by_value);
    for (const int64_t *key = keys; key < keys + count; key++) {
        int64_t line = first + *key % TM_STRIP_LINES, *cursor = cursors + line - first, at = 0;
        tm_piece piece = {TM_DIAGONAL, 1, line, band->indices[*cursor]};
        uint64_t bits = value_at(band, *cursor);
        for (; line + at < stop && cursor[at] < band->indptr[line + at + 1]; at++) {
            if (band->indices[cursor[at]] != piece.index + at) break;
            piece.is_uniform &= value_at(band, cursor[at]) == bits;
            set_value(band, band->next, at, value_at(band, cursor[at]++));
        }
        piece.count = at;
        *band->next = piece;
        band->next = tm_next_piece(band->next, band->value_bytes);
    }
}

#define EACH_SCATTERED(...)                                                                    \
    for (const int64_t *line = band->lines; line < band->lines + band->line_count; line++)     \
        for (int64_t entry = band->indptr[*line]; entry < band->indptr[*line + 1]; entry++) { __VA_ARGS__; }

/* A counting sort into buckets of neighbouring indices. It is stable, so each line keeps its order. */
static int32_t add_scatters(packer *band) {
    const int32_t *indices = band->indices;
    int64_t low = indices[band->indptr[band->lines[0]]], high = low, shift = 0, is_uniform = 1;
    uint64_t bits = value_at(band, band->indptr[band->lines[0]]);
    EACH_SCATTERED(low = tm_min(low, indices[entry]), high = tm_max(high, indices[entry]);
                   is_uniform &= value_at(band, entry) == bits)
    while ((high - low) >> shift >= BUCKETS && 1 << shift < TM_PIECE_REACH) shift++;
    int64_t pieces = (high - low) / TM_PIECE_REACH + 1, buckets = ((high - low) >> shift) + 1;
    int64_t *places = calloc(buckets, sizeof *places), each = TM_PIECE_REACH >> shift;
    tm_piece **starts = malloc(pieces * sizeof *starts);
    if (!places || !starts) return free(places), free(starts), TM_NO_MEMORY;
    EACH_SCATTERED(places[(indices[entry] - low) >> shift]++)
    for (int64_t piece = 0; piece < pieces; piece++) {
        int64_t count = 0;
        for (int64_t bucket = piece * each; bucket < tm_min(buckets, (piece + 1) * each); bucket++)
            count += places[bucket], places[bucket] = count - places[bucket];
        if (!count) continue;
        *(starts[piece] = band->next) = (tm_piece){TM_SCATTER, is_uniform, 0, low + piece * TM_PIECE_REACH, count};
        band->next = tm_next_piece(band->next, band->value_bytes);
    }
    EACH_SCATTERED(uint64_t index = indices[entry] - low, at = places[index >> shift]++;
                   tm_piece *piece = starts[index / TM_PIECE_REACH];
                   set_value(band, piece, is_uniform ? 0 : at, value_at(band, entry));
                   tm_piece_places(piece, band->value_bytes)[at] = (tm_place){*line, index % TM_PIECE_REACH})
    return free(places), free(starts), TM_DONE;
}

int32_t tm_pack_band(int64_t lines, const int64_t *indptr, const int32_t *indices, const char *values,
                     int64_t value_bytes, char *to) {
    int64_t *scratch = malloc((lines + (indptr[lines] - indptr[0]) / LEAST_DIAGONAL + 1) * sizeof *scratch);
    if (!scratch) return TM_NO_MEMORY;
    packer band = {indptr, indices, values, value_bytes, (tm_piece *)to, 0, scratch};
    for (int64_t first = 0; first < lines; first += TM_STRIP_LINES) {
        int64_t stop = tm_min(lines, first + TM_STRIP_LINES), *keys = scratch + lines;
        int64_t count = find_diagonals(&band, first, stop, keys, (indptr[stop] - indptr[first]) / LEAST_DIAGONAL);
        *band.next++ = (tm_piece){TM_CLEAR, .line = first, .count = stop - first};
        if (count >= 0) add_diagonals(&band, first, stop, keys, count);
        for (int64_t line = first; line < stop && count < 0; line++)
            if (indptr[line] < indptr[line + 1]) band.lines[band.line_count++] = line;
    }
    int32_t status = band.line_count ? add_scatters(&band) : TM_DONE;
    *band.next = (tm_piece){TM_END};
    return free(scratch), status;
}
