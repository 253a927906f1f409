/* Pack and unpack, as up to four moves: the whole tiles, the right edge, the bottom edge and the corner.
 *
 * An edge is the same move with shorter axes, so it needs no code of its own. Pack first fills every tile
 * that is not whole with the pad, which costs one more write of the edge tiles. */
#include "layout.h"

/* Along one side of the grid: some adjacent tiles, and how many rows or columns of each to move. */
typedef struct {
    int64_t first_tile, tiles, length;
} band;

static band whole_band(int64_t length, int64_t tile_length) {
    return (band){0, length / tile_length, tile_length};
}

static band edge_band(int64_t length, int64_t tile_length) {
    return (band){length / tile_length, 1, length % tile_length};
}

static int is_empty(band part) { return part.tiles == 0 || part.length == 0; }

/* The move that packs the crossing of two bands. */
static tm_move into_tiles(const tm_layout *layout, band rows, band columns) {
    int64_t bytes = layout->element_bytes;
    int64_t down = layout->tile_rows * layout->row_stride;
    int64_t across = layout->tile_columns * layout->column_stride;
    int64_t row_step = layout->transpose_inner ? bytes : layout->tile_columns * bytes;
    int64_t column_step = layout->transpose_inner ? layout->tile_rows * bytes : bytes;
    return (tm_move){
        .to = layout->tiles + rows.first_tile * layout->grid_row_stride
              + columns.first_tile * layout->grid_column_stride,
        .from = layout->matrix + rows.first_tile * down + columns.first_tile * across,
        .unit_bytes = bytes,
        .axes = {
            {columns.length, column_step, layout->column_stride},
            {rows.length, row_step, layout->row_stride},
            {columns.tiles, layout->grid_column_stride, across},
            {rows.tiles, layout->grid_row_stride, down},
        },
    };
}

static tm_move out_of_tiles(const tm_layout *layout, band rows, band columns) {
    tm_move move = into_tiles(layout, rows, columns);
    tm_move back = {.to = (char *)move.from, .from = move.to, .unit_bytes = move.unit_bytes};
    for (int i = 0; i < TM_AXES; i++)
        back.axes[i] = (tm_axis){move.axes[i].count, move.axes[i].from_stride, move.axes[i].to_stride};
    return back;
}

static void move_matrix(const tm_layout *layout, tm_move (*move_of)(const tm_layout *, band, band)) {
    band rows[] = {whole_band(layout->rows, layout->tile_rows), edge_band(layout->rows, layout->tile_rows)};
    band columns[] = {whole_band(layout->columns, layout->tile_columns),
                      edge_band(layout->columns, layout->tile_columns)};
    for (int i = 0; i < 2; i++)
        for (int j = 0; j < 2; j++)
            if (!is_empty(rows[i]) && !is_empty(columns[j]))
                tm_run_move(move_of(layout, rows[i], columns[j]), layout->features);
}

/* Padding is a move too: one whose source stands still. */
static void pad_tiles(const tm_layout *layout, band rows, band columns) {
    if (is_empty(rows) || is_empty(columns)) return;
    tm_move move = into_tiles(layout, rows, columns);
    move.from = (const char *)&layout->pad;
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    move.from += sizeof layout->pad - layout->element_bytes;
#endif
    for (int axis = 0; axis < TM_AXES; axis++) move.axes[axis].from_stride = 0;
    tm_run_move(move, layout->features);
}

void tm_pack(const tm_layout *layout) {
    if (!layout->grid_rows || !layout->grid_columns || !layout->tile_rows || !layout->tile_columns) return;
    band rows = whole_band(layout->rows, layout->tile_rows);
    band columns = whole_band(layout->columns, layout->tile_columns);
    pad_tiles(layout, rows, (band){columns.tiles, layout->grid_columns - columns.tiles, columns.length});
    pad_tiles(layout, (band){rows.tiles, layout->grid_rows - rows.tiles, rows.length},
              (band){0, layout->grid_columns, columns.length});
    move_matrix(layout, into_tiles);
}

void tm_unpack(const tm_layout *layout) {
    if (!layout->rows || !layout->columns) return;
    move_matrix(layout, out_of_tiles);
}
