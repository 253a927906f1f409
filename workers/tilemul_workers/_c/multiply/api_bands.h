/* Packing a sparse side for vectors. bands.h describes the form. */

/* The kinds of piece. A clear sets the sums of a strip of lines to +0. */
enum { TM_END, TM_CLEAR, TM_DIAGONAL, TM_SCATTER };

enum { TM_STRIP_LINES = 1024, TM_PIECE_REACH = 65536 };

/* Packs up to TM_PIECE_REACH lines, whose values have 4 or 8 bytes. Gives TM_DONE or TM_NO_MEMORY. */
int32_t tm_pack_band(int64_t lines, const int64_t *indptr, const int32_t *indices, const char *values,
                     int64_t value_bytes, char *to);
