/* Float32 sums for a few rows, against 16 row-major lines that are transposed in registers. Included once for each x86
   family, which defines TARGET, NAMED, VECTOR, OP, MOST_ROWS, MOST_TILES and QUADS. */

#define VECTORS (16 * 4 / (int)sizeof(VECTOR))

/* `narrow` is depth by rows. The sums are in the usual order: a chain for each run, added to the total. */
TARGET static inline __attribute__((always_inline)) void NAMED(tile)(const int rows, row_tile tile) {
    for (int64_t start = 0; start < tile.depth; start += TM_RUN) {
        VECTOR chains[MOST_ROWS][VECTORS];
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int part = 0; part < VECTORS; part++) chains[row][part] = OP(setzero)();
        for (int64_t at = start, stop = tm_min(start + TM_RUN, tile.depth); at < stop; at += 4, tile.narrow += 4 * rows) {
            UNROLLED for (int line = 0; line < 4; line++) __builtin_prefetch(tile.ahead + line * tile.ahead_step, 0, 2);
            tile.ahead += 4 * tile.ahead_step;
            UNROLLED for (int part = 0; part < VECTORS; part++) {
                const float *from = tile.lines + part * 16 / VECTORS * tile.depth + at;
                VECTOR quads[4];
                UNROLLED for (int line = 0; line < 4; line++) quads[line] = QUADS(from + line * tile.depth, 4 * tile.depth);
                VECTOR low[] = {OP(unpacklo)(quads[0], quads[1]), OP(unpacklo)(quads[2], quads[3])};
                VECTOR high[] = {OP(unpackhi)(quads[0], quads[1]), OP(unpackhi)(quads[2], quads[3])};
                VECTOR steps[] = {OP(shuffle)(low[0], low[1], 0x44), OP(shuffle)(low[0], low[1], 0xee),
                                  OP(shuffle)(high[0], high[1], 0x44), OP(shuffle)(high[0], high[1], 0xee)};
                UNROLLED for (int step = 0; step < 4; step++)
                    UNROLLED for (int row = 0; row < rows; row++)
                        chains[row][part] = OP(fmadd)(OP(set1)(tile.narrow[step * rows + row]), steps[step], chains[row][part]);
            }
        }
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int part = 0; part < VECTORS; part++) {
                if (row >= tile.rows) continue;
                float *sums = (float *)(tile.sums + row * tile.sums_stride) + part * 16 / VECTORS;
                OP(storeu)(sums, OP(add)(start ? OP(loadu)(sums) : OP(setzero)(), chains[row][part]));
            }
    }
}

/* `rows` is a power of two. */
TARGET static void NAMED(tiles)(int rows, row_tile tile) {
    if (rows == 1) NAMED(tile)(1, tile);
    else if (rows == 2) NAMED(tile)(2, tile);
    else if (rows == 4) NAMED(tile)(4, tile);
    else if (rows == MOST_ROWS / 2) NAMED(tile)(MOST_ROWS / 2, tile);
    else NAMED(tile)(MOST_ROWS, tile);
}

static const row_tiles NAMED(family) = {NAMED(tiles), MOST_ROWS, MOST_TILES};

#undef TARGET
#undef NAMED
#undef VECTOR
#undef VECTORS
#undef OP
#undef MOST_ROWS
#undef MOST_TILES
#undef QUADS
