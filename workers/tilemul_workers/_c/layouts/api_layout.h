/* Moves bits between a strided matrix and a grid of tiles. Every stride is in bytes, and may be negative. */
typedef struct {
    char *matrix;
    int64_t rows, columns;
    int64_t row_stride, column_stride;

    char *tiles;
    int64_t grid_rows, grid_columns;             /* at least enough tiles to cover the matrix */
    int64_t grid_row_stride, grid_column_stride; /* from one tile to the next; each tile is contiguous */
    int64_t tile_rows, tile_columns;
    int32_t transpose_inner;                     /* a tile is column-major */

    int32_t element_bytes;                       /* 1, 2, 4 or 8 */
    uint64_t pad;                                /* the bits of a padding element */
    uint32_t features;                           /* the TM_* instruction sets that may be used */
} tm_layout;

/* Both run on the calling thread, allocate nothing, and write nothing outside their target. */
void tm_pack(const tm_layout *layout);
void tm_unpack(const tm_layout *layout);
