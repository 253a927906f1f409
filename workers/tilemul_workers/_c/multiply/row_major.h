/* While some row-major lines are packed and summed, the next are prefetched. The two steps share that work as they
   share the time, so that memory never stands idle. */
#pragma once
#include "engine.h"

/* The register tiles' part, which is the start of those lines. Packing takes about as long as summing 12 rows.
   Tiles of under four rows may span so many panels that they prefetch nothing. */
static inline int64_t tm_tiles_share(int64_t bytes, int64_t rows) {
    return rows < 4 ? 0 : bytes * rows / (rows + 12) / TM_LINE * TM_LINE;
}

/* Sums as many of a block's first columns as it can without packing their lines, and gives their number. */
int64_t tm_sum_in_registers(const tm_thread *thread, const tm_block *block, const char *lines);
