/* Dense float sums in the fixed order, on CUDA cores: a chain over each run, and the runs added in turn.

   `multiply` reads both sides as panels, `[panel][depth][PANEL_LINES]` in the type of the sums, which `spread`
   makes for it. That is one more pass over the wide side, so a few rows go to `multiply_few`, which reads the
   wide lines where they lie. */

/* Row-major lines in the type of the sums, with their depth padded. A thread for each element. */
template <class Real> DEVICE void widen(const Conversion &job) {
    i64 element = thread_number();
    if (element < (i64)job.source.lines * job.padded_depth)
        ((Real *)job.to)[element] = value_at<Real>(job.source, element / job.padded_depth, element % job.padded_depth);
}

template <class Real> struct SpreadShared {
    Real values[PANEL_LINES][STAGE_DEPTH + 1];
};

/* A block for each stage of each panel. */
template <class Real> DEVICE void spread(const Conversion &job) {
    auto &values = shared_memory<SpreadShared<Real>>().values;
    int stages = job.padded_depth / STAGE_DEPTH;
    int first_line = blockIdx.x / stages * PANEL_LINES, start = blockIdx.x % stages * STAGE_DEPTH;
    for (int at = threadIdx.x; at < PANEL_LINES * STAGE_DEPTH; at += THREADS) {
        int line = first_line + at / STAGE_DEPTH;
        Real value = value_at<Real>(job.source, line, start + at % STAGE_DEPTH);
        values[at / STAGE_DEPTH][at % STAGE_DEPTH] = job.zero.values && line < job.source.lines ? value - zero_point(job.zero, 0, line) : value;
    }
    __syncthreads();
    Real *to = (Real *)job.to + (i64)blockIdx.x * PANEL_LINES * STAGE_DEPTH;
    for (int at = threadIdx.x; at < PANEL_LINES * STAGE_DEPTH; at += THREADS) to[at] = values[at % PANEL_LINES][at / PANEL_LINES];
}

template <class Real> struct MultiplyShared {
    Vector<Real, 4> narrow[STAGES][STAGE_DEPTH][PANEL_LINES / 4], wide[STAGES][STAGE_DEPTH][PANEL_LINES / 4];
};

#if __CUDA_ARCH__ >= 1000
constexpr bool DIFFERENCES_NEED_MORE = true; /* than the 128 registers that two blocks leave to a thread */
#else
constexpr bool DIFFERENCES_NEED_MORE = false;
#endif
template <class Real, bool DIFFERENCES>
constexpr int MULTIPLY_BLOCKS = sizeof(Real) == 8 || (DIFFERENCES && DIFFERENCES_NEED_MORE) ? 1 : 2;

/* A block for each pair of panels, and 8 x 8 chains in each thread's registers. There is no room beside them for
   the totals, which wait in `sums` between runs. Those are padded to whole panels. */
template <class Real, bool DIFFERENCES> DEVICE void multiply(const Multiplication &job) {
    typedef Vector<Real, 4> Four;
    constexpr int STAGE_WORDS = STAGE_DEPTH * PANEL_LINES * sizeof(Real) / sizeof(Words), HALF = PANEL_LINES / 8;
    auto &shared = shared_memory<MultiplyShared<Real>>();
    int stages = job.padded_depth / STAGE_DEPTH, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    /* A warp covers 4 x 8 threads, so each of its loads is one pass through the banks. */
    int down = warp / 2 * 4 + lane / 8, across = warp % 2 * 8 + lane % 8;
    const Words *narrow = (const Words *)job.narrow + (i64)blockIdx.y * stages * STAGE_WORDS + threadIdx.x;
    const Words *wide = (const Words *)job.wide + (i64)blockIdx.x * stages * STAGE_WORDS + threadIdx.x;
    auto fetch = [&](int stage, int slot) {
        if (stage < stages) {
#pragma unroll
            for (int at = 0; at < STAGE_WORDS; at += THREADS) {
                begin_copy((Words *)shared.narrow[slot] + threadIdx.x + at, narrow + stage * STAGE_WORDS + at);
                begin_copy((Words *)shared.wide[slot] + threadIdx.x + at, wide + stage * STAGE_WORDS + at);
            }
        }
        close_copy_group();
    };
    for (int stage = 0; stage < STAGES - 1; stage++) fetch(stage, stage);

    for (int stage = 0; stage < stages;) {
        bool is_first_run = stage == 0;
        Real chains[8][8] = {};
#pragma unroll 1
        for (int stop = lesser(stages, stage + RUN_DEPTH / STAGE_DEPTH); stage < stop; stage++) {
            await_copy_groups<STAGES - 2>();
            __syncthreads();
            fetch(stage + STAGES - 1, (stage + STAGES - 1) % STAGES);
            int slot = stage % STAGES;
#pragma unroll
            for (int at = 0; at < STAGE_DEPTH; at++) {
                Four rows[2] = {shared.narrow[slot][at][down], shared.narrow[slot][at][down + HALF]};
                Four columns[2] = {shared.wide[slot][at][across], shared.wide[slot][at][across + HALF]};
#pragma unroll
                for (int i = 0; i < 8; i++)
#pragma unroll
                    for (int j = 0; j < 8; j++)
                        chains[i][j] = step<DIFFERENCES>(rows[i / 4].at[i % 4], columns[j / 4].at[j % 4], chains[i][j]);
            }
        }
        Real *corner = (Real *)job.sums + (blockIdx.y * PANEL_LINES + 4 * down) * job.pitch + blockIdx.x * PANEL_LINES;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            Four *totals = (Four *)(corner + (i / 4 * 4 * HALF + i % 4) * job.pitch) + across, both[2] = {};
            if (!is_first_run) both[0] = totals[0], both[1] = totals[HALF];
#pragma unroll
            for (int j = 0; j < 8; j++) both[j / 4].at[j % 4] += chains[i][j];
            totals[0] = both[0], totals[HALF] = both[1];
        }
    }
}

/* One thread's chains of some widened rows with one stored line, over the run that begins at `start`. */
template <bool DIFFERENCES, class Real, class Stored, int ROWS>
DEVICE void chain_run(const Real *(&rows)[ROWS], const Stored *line, Real zero, int start, int padded_depth, Real (&chains)[ROWS]) {
    static_assert(STAGE_DEPTH * sizeof(Stored) % sizeof(Words) == 0, "a stage of a line is whole vectors");
    constexpr int UNROLLED = ROWS == 1 ? 2 : 1;
#pragma unroll UNROLLED
    for (int at = start; at < lesser(padded_depth, start + RUN_DEPTH); at += STAGE_DEPTH) {
        Vector<Stored, STAGE_DEPTH> wide = *(const Vector<Stored, STAGE_DEPTH> *)(line + at);
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            Vector<Real, STAGE_DEPTH> narrow = *(const Vector<Real, STAGE_DEPTH> *)(rows[row] + at);
#pragma unroll
            for (int i = 0; i < STAGE_DEPTH; i++) {
                Real value = value_of(wide.at[i]);
                chains[row] = step<DIFFERENCES>(narrow.at[i], sizeof(Stored) == 1 ? value - zero : value, chains[row]);
            }
        }
    }
}

template <class Real> struct FewShared {
    Real chains[FEW_ROWS][THREADS];
};

/* A thread for each column and each of `runs_at_once` runs, as few columns alone would leave the card idle. The
   first of a column's threads adds up their chains. Blocks that share columns are neighbours. */
template <class Real, bool DIFFERENCES> DEVICE void multiply_few(const Multiplication &job) {
    auto &shared = shared_memory<FewShared<Real>>();
    int groups = ceil_div(job.rows, FEW_ROWS), width = THREADS / job.runs_at_once, own_run = threadIdx.x / width;
    int first_row = blockIdx.x % groups * FEW_ROWS, column = blockIdx.x / groups * width + threadIdx.x % width;
    const Real *rows[FEW_ROWS];
    Real totals[FEW_ROWS] = {};
#pragma unroll
    for (int row = 0; row < FEW_ROWS; row++)
        rows[row] = (const Real *)job.narrow + (i64)lesser(first_row + row, job.rows - 1) * job.padded_depth;
    for (int start = 0; start < job.padded_depth; start += job.runs_at_once * RUN_DEPTH) {
        Real chains[FEW_ROWS] = {};
        if (column < job.columns)
            with_type<Real>(job.wide, job.wide_type, [&](auto *lines) {
                Real zero = zero_point(job.wide_zero, 0, column);
                chain_run<DIFFERENCES>(rows, lines + (i64)column * job.padded_depth, zero, start + own_run * RUN_DEPTH, job.padded_depth, chains);
            });
#pragma unroll
        for (int row = 0; row < FEW_ROWS; row++) shared.chains[row][threadIdx.x] = chains[row];
        __syncthreads();
        for (int run = 0; run < job.runs_at_once && own_run == 0; run++)
#pragma unroll
            for (int row = 0; row < FEW_ROWS; row++) totals[row] += shared.chains[row][run * width + threadIdx.x];
        __syncthreads();
    }
#pragma unroll
    for (int row = 0; row < FEW_ROWS; row++)
        if (own_run == 0 && column < job.columns && first_row + row < job.rows)
            ((Real *)job.sums)[(first_row + row) * job.pitch + column] = totals[row];
}
