/* Keeps each row's k best scores, or lists those that pass a threshold. The scores are a row of a plain product,
   or the scan's candidates in any order. */

/* Keys order as the values rank: higher is better, both zeros are equal, and NaN is 0. */
DEVICE u64 key_of(const Selection &job, u64 bits) {
    u64 sign = 1ULL << (8 * type_bytes(job.type) - 1), key;
    if (job.type < INT8) {
        u64 infinite = job.type == FLOAT32 ? 0x7f800000 : job.type == FLOAT64 ? 0x7ffULL << 52 : job.type == FLOAT16 ? 0x7c00 : 0x7f80;
        u64 magnitude = bits & ~sign;
        if (magnitude > infinite) return 0;
        key = bits & sign ? (1ULL << 63) - magnitude : (1ULL << 63) + magnitude;
    } else {
        key = (job.type - INT8) % 2 ? bits : bits ^ sign;
    }
    return job.largest ? key : ~key;
}

DEVICE u64 least_passing_key(const Selection &job) { return job.has_threshold ? key_of(job, job.threshold) : 0; }

/* The row and column are the tile's. `Mask.allowed` is the specification. */
DEVICE bool is_allowed(const Mask &mask, int row, int column) {
    if ((mask.start && column < mask.start[row]) || (mask.skip && column == mask.skip[row])) return false;
    if (mask.allow && mask.allow_starts[row] >= 0 && !mask.allow[mask.allow_starts[row] + column]) return false;
    if (!mask.exclude_indptr) return true;
    for (i64 low = mask.exclude_indptr[row], high = mask.exclude_indptr[row + 1]; low < high;) {
        i64 middle = (low + high) / 2;
        if (mask.exclude[middle] == column) return false;
        if (mask.exclude[middle] < column) low = middle + 1;
        else high = middle;
    }
    return true;
}

/* How many scores a row is offered. One whose list overflowed gets none, and the host searches it again. */
DEVICE int offered_count(const Selection &job, int row) {
    return !job.candidates ? job.columns : job.counts[row] > job.capacity ? 0 : job.counts[row];
}

struct Ranked {
    u64 key, bits;
    int column;

    DEVICE bool beats(const Ranked &other) const { return key > other.key || (key == other.key && column < other.column); }
};

DEVICE Ranked offered(const Selection &job, int row, int at) {
    i64 place = (i64)row * job.capacity + at;
    u64 bits = load_bits(job.scores, job.type, place);
    return {key_of(job, bits), bits, job.candidates ? job.candidates[place] : job.first_column + at};
}

/* The scan has asked the mask about its candidates. */
DEVICE bool passes(const Selection &job, int row, const Ranked &score) {
    return score.key >= least_passing_key(job) && (job.candidates || is_allowed(job.mask, job.first_row + row, score.column));
}

/* A row of blocks for each row of scores. */
DEVICE void list_passing(const Selection &job) {
    int row = blockIdx.y;
    for (int at = thread_number(); at < offered_count(job, row); at += gridDim.x * THREADS) {
        Ranked score = offered(job, row, at);
        if (!passes(job, row, score)) continue;
        u64 place = atomicAdd(job.found, 1ULL);
        if (place < (u64)job.room) job.kept[place] = {score.bits, job.first_row + row, score.column};
    }
}

struct KeepShared {
    Ranked held[SORTED_SCORES];
    int count;
};

constexpr int NO_COLUMN = 0x7fffffff;

/* A bitonic sort, best first, by the whole block. It fills up to a power of two with blanks. */
DEVICE void sort(Ranked *held, int count) {
    int size = 2;
    while (size < count) size *= 2;
    for (int at = count + threadIdx.x; at < size; at += THREADS) held[at] = {0, 0, NO_COLUMN};
    __syncthreads();
    for (int span = 2; span <= size; span *= 2)
        for (int distance = span / 2; distance; distance /= 2) {
            for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
                int first = 2 * pair - (pair & (distance - 1));
                Ranked one = held[first], other = held[first + distance];
                if (first & span ? one.beats(other) : other.beats(one)) held[first] = other, held[first + distance] = one;
            }
            __syncthreads();
        }
}

/* A block for each row, or if those are few, for each share of one, whose lists the host merges. Scores that beat
   the block's k-th gather behind those that it holds, until a sort makes room. */
DEVICE void keep_best(const Selection &job) {
    static_assert(MOST_KEPT + THREADS <= SORTED_SCORES, "a sort must leave room for one score a thread");
    auto &shared = shared_memory<KeepShared>();
    int row = blockIdx.y, share = ceil_div(offered_count(job, row), gridDim.x), sorted = 0;
    int first = blockIdx.x * share, stop = lesser(first + share, offered_count(job, row));
    Entry *kept = job.kept + ((i64)row * gridDim.x + blockIdx.x) * job.k;
    if (first >= stop && !job.is_fresh) return;
    for (int start = 0; start < job.k && !job.is_fresh; start += THREADS) {
        int at = start + threadIdx.x;
        bool is_held = at < job.k && kept[at].column >= 0;
        if (is_held) shared.held[at] = {key_of(job, kept[at].bits), kept[at].bits, kept[at].column};
        sorted += __syncthreads_count(is_held);
    }
    if (threadIdx.x == 0) shared.count = sorted;
    __syncthreads();
    for (int start = first, count = sorted; start < stop; start += THREADS) {
        int at = start + threadIdx.x;
        Ranked score = offered(job, row, lesser(at, stop - 1));
        bool enters = at < stop && (sorted < job.k || score.beats(shared.held[job.k - 1])) && passes(job, row, score);
        if (enters) shared.held[atomicAdd(&shared.count, 1)] = score;
        count += __syncthreads_count(enters);
        /* Sorting early raises the bar, and small sorts are the quick ones. */
        bool is_due = count - sorted >= (job.k > THREADS ? job.k : THREADS) || count + THREADS > SORTED_SCORES || start + THREADS >= stop;
        if (is_due && count > sorted) {
            sort(shared.held, count);
            count = sorted = lesser(count, job.k);
            if (threadIdx.x == 0) shared.count = count;
            __syncthreads();
        }
    }
    for (int at = threadIdx.x; at < job.k; at += THREADS)
        kept[at] = at < sorted ? Entry{shared.held[at].bits, row, shared.held[at].column} : Entry{0, row, -1};
}
