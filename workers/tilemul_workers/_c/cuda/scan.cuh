/* Exact top-k and thresholds from 8-bit sums. With q' and x' the quantized copies of a query and a line,

       |q.x - q'.x'|  <=  |q| |x - x'|  +  |q - q'| |x'|

   The bound is applied to the sums where they lie in registers, so no score reaches memory. The host takes the
   columns in growing chunks, from left to right, and for each runs four kernels:

       aim      turns each query's k-th score so far, or its threshold, into a bar for the bound
       scan     lists the columns whose bound passes the bar
       rescore  scores those exactly, in the fixed order
       and `keep_best` or `list_passing`.

   `aim` undoes the epilogue once for each query, so a scale or bias must not vary by column. A bound or bar that
   is NaN makes a candidate. */

/* Within these, nothing in a float32 bound underflows or overflows. The floor also covers what the exact float
   sum can lose to underflow. */
constexpr double LEAST_SCALE = 0x1p-40, NORM_FLOOR = 0x1p-60, GREATEST_NORM = 0x1p50;

/* Of a line, less the centre if there is one. `length` bounds both its norm and its copy's. */
struct alignas(16) Facts {
    float scale, error, length, squares;
};

/* A column is a candidate unless  sum * scale * aim.scale + error * per_error + length * per_length + offset <= bar. */
struct alignas(16) Column {
    float scale, error, length, offset;
};
struct alignas(16) Aim {
    float scale, per_error, per_length, bar;
};

/* The margin covers the rounding of the sum of squares, of the cast, and of the products in the bound. */
DEVICE float norm_rounded_up(double squares) { return (float)(root(squares) * (1 + 0x1p-18) + NORM_FLOOR); }

/* A warp for each line, with those that pad the last fragment. */
DEVICE void quantize(const Fragmenting &job) {
    int line = thread_number() / 32;
    auto centred = [&](int at) { return value_at<double>(job.source, line, at) - (job.centre ? job.centre[at] : 0); };
    double squares = 0, peak = 0, errors = 0;
    for (int at = threadIdx.x % 32; at < job.source.depth; at += 32) {
        double size = fabs(centred(at));
        squares += size * size, peak = size > peak ? size : peak;
    }
    squares = warp_sum(squares), peak = across_warp(peak, [](double a, double b) { return a > b ? a : b; });
    float length = norm_rounded_up(squares), scale = (float)(peak / 127 > LEAST_SCALE ? peak / 127 : LEAST_SCALE);
    bool is_bounded = length <= GREATEST_NORM;
    double inverse = 1 / (double)scale;
    write_fragments(job, line, [&](int at) {
        double value = is_bounded ? centred(at) : 0, level = is_bounded ? rint(value * inverse) : 0, miss = value - level * scale;
        return errors += miss * miss, (int)level;
    });
    float error = norm_rounded_up(warp_sum(errors));
    if (threadIdx.x % 32 == 0 && line < job.source.lines)
        ((Facts *)job.by_line)[line] = is_bounded ? Facts{scale, error, length + error, (float)squares} : Facts{0, infinity(), infinity(), 0};
}

/* 1 if a greater product makes a better score, and otherwise -1. */
DEVICE float direction(const Scan &job) { return job.selection.largest != job.epilogue.takes_root ? 1 : -1; }

/* |q - x|^2 = |q|^2 + |x|^2 - 2 q.x. A float32 sum of n squared differences is off by under (n + 3) * 2**-24 of
   itself, and is at most twice |q|^2 + |x|^2. The other half of the margin covers the bound's own rounding. */
DEVICE float half_square(const Scan &job, float squares) {
    return direction(job) * 0.5f * squares * (1 - direction(job) * (job.depth + 32) * 0x1p-22f);
}

/* The floats that are not NaN, numbered in order. */
DEVICE float numbered_float(int number) { return __uint_as_float(number < 0 ? 0x80000000 | -number : number); }

/* The greatest float32 that a row's sum or cosine may be, or its negative where less is better, and still not be
   kept. NaN if there is none. The epilogue never reorders, so bisection finds it. */
template <class Real> DEVICE float best_losing(const Scan &job, int row, u64 least_key) {
    LastSteps<Real> steps(job.epilogue, job.selection.first_row + row, 0);
    Real self = job.epilogue.row_norm.values ? channel_at<Real>(job.epilogue.row_self, job.selection.first_row + row, 0) : 0;
    auto loses = [&](float goodness) {
        Real value = goodness;
        if (job.epilogue.row_norm.values) value = value >= self ? 1 : value < -1 ? -1 : value; /* at best */
        if (!job.selection.largest) value = -value;
        if (job.epilogue.takes_root) value = root(value < 0 ? 0 : value);
        return key_of(job.selection, steps.bits(value)) < least_key;
    };
    if (!loses(-infinity())) return not_a_number();
    i64 losing = -0x7f800000, winning = 0x7f800001;
    while (winning - losing > 1) {
        i64 middle = (losing + winning) >> 1;
        if (loses(numbered_float((int)middle))) losing = middle;
        else winning = middle;
    }
    return numbered_float((int)losing);
}

/* A thread for each query. It also empties the query's list, unless that overflowed. */
template <class Real> DEVICE void aim(const Scan &job) {
    const Selection &selection = job.selection;
    int row = thread_number();
    if (row >= selection.rows) return;
    u64 least_key = least_passing_key(selection);
    if (selection.k && !selection.is_fresh) {
        Entry worst = selection.kept[(i64)(row + 1) * selection.k - 1];
        if (worst.column >= 0) least_key = key_of(selection, worst.bits) + 1; /* later columns lose ties */
    }
    Facts facts = ((const Facts *)job.query_facts)[row];
    float bar = best_losing<Real>(job, row, least_key);
    if (job.epilogue.takes_root) bar = __double2float_rd(0.5 * bar + half_square(job, facts.squares));
    if (!selection.is_fresh && selection.counts[row] > selection.capacity) bar = infinity();
    else selection.counts[row] = 0;
    /* A float32 sum of n terms is off by under n * 2**-23 * |q| |x|. The spare terms cover the bound's own rounding. */
    float per_length = facts.error + (job.depth + 32) * 0x1p-23f * facts.length;
    float norm = job.epilogue.row_norm.values ? (float)channel_at<Real>(job.epilogue.row_norm, selection.first_row + row, 0) : 1;
    ((Aim *)job.aims)[row] = {direction(job) * facts.scale * norm, facts.length * norm, per_length * norm, bar};
}

/* The last shard that begins at or before this block or column. */
DEVICE const ScannedShard &shard_at(const Scan &job, int ScannedShard::*start, int place) {
    int low = 0;
    for (int high = job.shard_count; high - low > 1;) {
        int middle = (low + high) / 2;
        if (job.shards[middle].*start <= place) low = middle;
        else high = middle;
    }
    return job.shards[low];
}

struct Hit {
    int row, column;
};

DEVICE void add_candidate(const Selection &job, Hit hit) {
    if (!is_allowed(job.mask, job.first_row + hit.row, hit.column)) return;
    int place = atomicAdd(job.counts + hit.row, 1);
    if (place < job.capacity) job.candidates[(i64)hit.row * job.capacity + place] = hit.column;
}

template <int ROWS> struct ScanShared {
    typename ByteBlock<ROWS>::Stages stages;
    Column columns[BLOCK_LINES];
    Aim aims[ROWS];
    Hit queue[2 * THREADS]; /* hits wait here, since one thread's trip to memory would hold up the block */
    int queued;
};

template <class Real, int ROWS> DEVICE void scan(const Scan &job) {
    static_assert(BLOCK_LINES == THREADS && ROWS <= THREADS, "each thread brings one column's facts, and one aim");
    typedef ByteBlock<ROWS> Block;
    auto &shared = shared_memory<ScanShared<ROWS>>();
    const Selection &selection = job.selection;
    Block block;
    Facts facts; /* these three are loaded as a tile begins, and are not needed until it ends */
    Aim own_aim;
    Real norm = 1;
    int down = ceil_div(selection.rows, ROWS), own = threadIdx.x;
    if (own == 0) shared.queued = 0;

    auto locate = [&](int number, auto also) {
        int row = number % down * ROWS, in_all = job.first_block + number / down;
        const ScannedShard &shard = shard_at(job, &ScannedShard::first_block, in_all);
        int line = (in_all - shard.first_block) * BLOCK_LINES;
        ByteTile tile = {fragments_from(shard.fragments, line, job.fragment_depth), fragments_from(job.query_fragments, row, job.fragment_depth),
                         shard.first_column + line, shard.lines - line, row, selection.rows - row};
        return also(tile, (const Facts *)shard.facts + line), tile;
    };
    auto load_own = [&](const ByteTile &tile, const Facts *tile_facts) {
        int column = lesser(own, tile.columns - 1);
        facts = tile_facts[column], own_aim = ((const Aim *)job.aims)[tile.first_row + lesser(own % ROWS, tile.rows - 1)];
        if (job.epilogue.column_norm.values) norm = channel_at<Real>(job.epilogue.column_norm, 0, tile.first_column + column);
    };
    auto empty_queue = [&] {
        for (int at = own; at < lesser(shared.queued, 2 * THREADS); at += THREADS) add_candidate(selection, shared.queue[at]);
    };
    auto test = [&](const ByteTile &tile) {
        if (shared.queued >= THREADS) {
            empty_queue();
            __syncthreads();
            if (own == 0) shared.queued = 0;
        }
        float factor = (float)norm, offset = job.epilogue.takes_root ? -half_square(job, facts.squares) : 0;
        shared.columns[own] = {facts.scale * factor, facts.error * factor, facts.length * factor, offset};
        if (own < ROWS) shared.aims[own] = own_aim;
        __syncthreads();
        Column columns[Block::OWN_COLUMNS];
#pragma unroll
        for (int at = 0; at < Block::OWN_COLUMNS; at++) columns[at] = shared.columns[Block::column(at)];
#pragma unroll
        for (int first = 0; first < Block::OWN_ROWS; first += 4) {
            unsigned hits = 0;
#pragma unroll
            for (int row = 0; row < 4; row++) {
                Aim aim = shared.aims[Block::row(first + row)];
#pragma unroll
                for (int at = 0; at < Block::OWN_COLUMNS; at++) {
                    float slack = fused(columns[at].error, aim.per_error, fused(columns[at].length, aim.per_length, columns[at].offset));
                    if (!(fused((float)block.sum(first + row, at) * columns[at].scale, aim.scale, slack) <= aim.bar)) hits |= 1u << (8 * row + at);
                }
            }
            for (; hits; hits &= hits - 1) {
                int bit = __ffs(hits) - 1, row = Block::row(first + bit / 8), column = Block::column(bit % 8);
                if (row >= tile.rows || column >= tile.columns) continue;
                Hit hit = {tile.first_row + row, tile.first_column + column};
                int place = atomicAdd(&shared.queued, 1);
                if (place < 2 * THREADS) shared.queue[place] = hit;
                else add_candidate(selection, hit);
            }
        }
    };
    block.sum_tiles(
        shared.stages, down * job.blocks, job.fragment_depth, [&](int number) { return locate(number, [](const ByteTile &, const Facts *) {}); },
        [&](int number) { return locate(number, load_own); }, test);
    __syncthreads();
    empty_queue();
}

/* A row of blocks for each query, and a thread for each candidate. */
template <class Real, bool DIFFERENCES> DEVICE void rescore(const Scan &job) {
    const Selection &selection = job.selection;
    int row = blockIdx.y;
    const Real *query[1] = {(const Real *)job.queries + (i64)row * job.row_depth};
    for (int at = thread_number(); at < offered_count(selection, row); at += gridDim.x * THREADS) {
        i64 place = (i64)row * selection.capacity + at;
        int column = selection.candidates[place];
        const ScannedShard &shard = shard_at(job, &ScannedShard::first_column, column);
        Real total = 0;
        with_type<Real>(shard.rows, job.wide_type, [&](auto *lines) {
            auto *line = lines + (i64)(column - shard.first_column) * job.row_depth;
            for (int start = 0; start < job.row_depth; start += RUN_DEPTH) {
                Real chain[1] = {};
                chain_run<DIFFERENCES>(query, line, (Real)0, start, job.row_depth, chain);
                total += chain[0];
            }
            if (DIFFERENCES) total = distance(total, job.depth, [&](int at) { return query[0][at] - (Real)value_of(line[at]); });
        });
        store_bits(selection.scores, selection.type, place, float_score(job.epilogue, total, selection.first_row + row, column));
    }
}
