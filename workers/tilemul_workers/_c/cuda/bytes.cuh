/* Exact sums of signed bytes, on tensor cores.

   Both sides lie as fragments, `[16 lines][32 of depth][lane][4 words]`, in the order in which a warp's registers
   take them. So every copy is a plain run of bytes, and every load is free of bank conflicts. The wide side is
   the instruction's 16 x 32 operand, and a narrow fragment is two of its 32 x 8 ones. */

/* Which word holds this line's four bytes from `at`. */
DEVICE i64 fragment_word(int line, int at, int padded_depth, bool is_narrow) {
    int lower = line / 8 % 2, later = at / 16 % 2, lane = line % 8 * 4 + at / 4 % 4;
    i64 fragment = (i64)(line / FRAGMENT_LINES) * (padded_depth / 32) + at / 32;
    return (fragment * 32 + lane) * 4 + (is_narrow ? 2 * lower + later : 2 * later + lower);
}

template <class T, class Join> DEVICE T across_warp(T value, Join join) {
    for (int distance = 16; distance; distance /= 2) value = join(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

template <class T> DEVICE T warp_sum(T value) {
    return across_warp(value, [](T a, T b) { return a + b; });
}

/* The warp writes one line's fragments. `byte_at` gives each byte within the depth. */
template <class ByteAt> DEVICE void write_fragments(const Fragmenting &job, int line, ByteAt byte_at) {
    for (int start = threadIdx.x % 32 * 4; start < job.padded_depth; start += 32 * 4) {
        unsigned word = 0;
        for (int at = start; at < lesser(start + 4, job.source.depth) && line < job.source.lines; at++)
            word |= (byte_at(at) & 0xffu) << at % 4 * 8;
        job.fragments[fragment_word(line, start, job.padded_depth, job.is_narrow)] = word;
    }
}

/* Fragments of uint8 lines less 128, and their sums. A warp for each line, with those that pad the last fragment. */
DEVICE void interleave(const Fragmenting &job) {
    int line = thread_number() / 32, sum = 0;
    write_fragments(job, line, [&](int at) {
        int value = ((const unsigned char *)job.source.values)[line * job.source.pitch + at] - 128;
        return sum += value, value;
    });
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0 && line < job.source.lines) ((int *)job.by_line)[line] = sum;
}

/* Up to BLOCK_LINES wide lines against up to a block's rows. */
struct ByteTile {
    const Words *wide, *narrow; /* their first fragments */
    int first_column, columns, first_row, rows;
};

/* How a block's eight warps share a tile of so many rows: 64 x 64 each, or for one fragment of rows, 16 x 32. */
template <int ROWS> struct ByteBlock {
    static constexpr int WARPS_DOWN = ROWS > 64 ? 2 : 1, WARPS_ACROSS = THREADS / 32 / WARPS_DOWN;
    static constexpr int WIDE = BLOCK_LINES / FRAGMENT_LINES / WARPS_ACROSS, NARROW = ROWS / FRAGMENT_LINES / WARPS_DOWN;
    static constexpr int OWN_COLUMNS = 2 * WIDE, OWN_ROWS = 4 * NARROW; /* one thread's */
    static constexpr int STAGE_WORDS = FRAGMENT_LINES * BYTE_STAGE_DEPTH / sizeof(Words); /* of 16 lines */
    static_assert(STAGE_WORDS == 2 * 32, "a stage is two fragments deep");

    struct Stages {
        Words wide[STAGES][BLOCK_LINES / FRAGMENT_LINES * STAGE_WORDS], narrow[STAGES][ROWS / FRAGMENT_LINES * STAGE_WORDS];
    };

    int sums[WIDE][2 * NARROW][4];

    /* Where in the tile this thread's sums lie. */
    static DEVICE int column(int own) { return threadIdx.x / 32 % WARPS_ACROSS * WIDE * FRAGMENT_LINES + own * 8 + threadIdx.x % 32 / 4; }
    static DEVICE int row(int own) {
        return threadIdx.x / 32 / WARPS_ACROSS * NARROW * FRAGMENT_LINES + own / 2 * 8 + threadIdx.x % 4 * 2 + own % 2;
    }
    DEVICE int sum(int own_row, int own_column) const { return sums[own_column / 2][own_row / 2][own_column % 2 * 2 + own_row % 2]; }

    DEVICE void clear() {
#pragma unroll
        for (int at = 0; at < WIDE * 2 * NARROW * 4; at++) sums[at / (8 * NARROW)][at / 4 % (2 * NARROW)][at % 4] = 0;
    }

    /* One of a stage's two fragments of depth. */
    DEVICE void add(const Stages &stages, int slot, int half) {
        int warp = threadIdx.x / 32, at = 32 * half + threadIdx.x % 32;
        const Words *wide = stages.wide[slot] + warp % WARPS_ACROSS * WIDE * STAGE_WORDS + at;
        const Words *narrow = stages.narrow[slot] + warp / WARPS_ACROSS * NARROW * STAGE_WORDS + at;
        Words rows[NARROW], columns[WIDE];
#pragma unroll
        for (int j = 0; j < NARROW; j++) rows[j] = narrow[j * STAGE_WORDS];
#pragma unroll
        for (int i = 0; i < WIDE; i++) columns[i] = wide[i * STAGE_WORDS];
#pragma unroll
        for (int i = 0; i < WIDE; i++)
#pragma unroll
            for (int j = 0; j < 2 * NARROW; j++)
                add_byte_products(sums[i][j], columns[i].at, rows[j / 2].at[j % 2 * 2], rows[j / 2].at[j % 2 * 2 + 1]);
    }

    /* One thread's part in copying so many lines, stage after stage. Past the last fragment it repeats that one. */
    template <int LINES> struct Feed {
        static constexpr int WORDS = LINES / FRAGMENT_LINES * STAGE_WORDS, COPIES = (WORDS + THREADS - 1) / THREADS;
        const char *next;
        unsigned offsets[COPIES];

        DEVICE void start(const Words *fragments, int lines, int stages) {
            next = (const char *)(fragments + threadIdx.x % STAGE_WORDS);
#pragma unroll
            for (int copy = 0; copy < COPIES; copy++) {
                int fragment = lesser<int>((copy * THREADS + threadIdx.x) / STAGE_WORDS, (lines - 1) / FRAGMENT_LINES);
                offsets[copy] = fragment * stages * STAGE_WORDS * sizeof(Words);
            }
        }

        DEVICE void fetch(Words (&stage)[WORDS]) {
#pragma unroll
            for (int copy = 0; copy < COPIES; copy++)
                if (WORDS >= THREADS || threadIdx.x < WORDS) begin_copy(stage + copy * THREADS + threadIdx.x, next + offsets[copy]);
            next += STAGE_WORDS * sizeof(Words);
        }
    };

    /* Sums this block's share of the tiles. The copies run on from one tile into the next, so that shallow lines
       do not wait for memory once a tile. `begin` and `end` are called by all threads, with a barrier between. */
    template <class TileAt, class Begin, class End>
    DEVICE void sum_tiles(Stages &shared, int tiles, int padded_depth, TileAt tile_at, Begin begin, End end) {
        int stages = padded_depth / BYTE_STAGE_DEPTH, ahead_number = blockIdx.x, ahead_stage = 0, slot = 0;
        Feed<BLOCK_LINES> wide = {};
        Feed<ROWS> narrow = {};
        auto fetch_next = [&](int into) {
            if (ahead_number < tiles) {
                if (ahead_stage == 0) {
                    ByteTile ahead = tile_at(ahead_number);
                    wide.start(ahead.wide, ahead.columns, stages), narrow.start(ahead.narrow, ahead.rows, stages);
                }
                wide.fetch(shared.wide[into]), narrow.fetch(shared.narrow[into]);
                if (++ahead_stage == stages) ahead_stage = 0, ahead_number += gridDim.x;
            }
            close_copy_group();
        };
#pragma unroll 1
        for (int into = 0; into < STAGES - 1; into++) fetch_next(into);
        for (int number = blockIdx.x; number < tiles; number += gridDim.x) {
            ByteTile tile = begin(number);
            clear();
#pragma unroll 1
            for (int stage = 0; stage < stages; stage++) {
                await_copy_groups<STAGES - 2>();
                __syncthreads();
                add(shared, slot, 0);
                fetch_next(slot ? slot - 1 : STAGES - 1); /* here, so that the tensor cores have work meanwhile */
                add(shared, slot, 1);
                slot = slot == STAGES - 1 ? 0 : slot + 1;
            }
            end(tile);
        }
    }
};

/* The fragments that begin at this line, which is a multiple of 16. */
DEVICE const Words *fragments_from(const void *fragments, int line, int padded_depth) {
    return (const Words *)fragments + (i64)line * (padded_depth / (int)sizeof(Words));
}

/* Tiles that share wide lines are neighbours, so that those come from memory once. `sums` are padded to whole tiles. */
template <int ROWS> DEVICE void multiply_bytes(const Multiplication &job) {
    typedef ByteBlock<ROWS> Block;
    Block block;
    int down = ceil_div(job.rows, ROWS);
    auto tile_at = [&](int number) {
        int row = number % down * ROWS, column = number / down * BLOCK_LINES;
        return ByteTile{fragments_from(job.wide, column, job.padded_depth), fragments_from(job.narrow, row, job.padded_depth),
                        column, job.columns - column, row, job.rows - row};
    };
    auto store = [&](const ByteTile &tile) {
#pragma unroll
        for (int row = 0; row < Block::OWN_ROWS; row++) {
            int *sums = (int *)job.sums + (tile.first_row + Block::row(row)) * job.pitch + tile.first_column + Block::column(0);
            if (Block::row(row) < tile.rows)
#pragma unroll
                for (int column = 0; column < Block::OWN_COLUMNS; column++) sums[8 * column] = block.sum(row, column);
        }
    };
    int tiles = down * ceil_div(job.columns, BLOCK_LINES);
    block.sum_tiles(shared_memory<typename Block::Stages>(), tiles, job.padded_depth, tile_at, tile_at, store);
}
