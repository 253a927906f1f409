/* From sums to scores, step for step as `finish` in `_ops/epilogue.py`. */

/* The steps that follow the metric, with their values for one score. */
template <class Real> struct LastSteps {
    const Epilogue &epilogue;
    Real scale, bias;

    DEVICE LastSteps(const Epilogue &given, int row, int column)
        : epilogue(given), scale(given.scale.values ? channel_at<Real>(given.scale, row, column) : 1),
          bias(given.bias.values ? channel_at<Real>(given.bias, row, column) : 0) {}

    DEVICE u64 bits(Real value) const {
        if (epilogue.scale.values) value *= scale;
        if (epilogue.bias.values) value += bias;
        return rounded(limited(value, (Real)epilogue.low, (Real)epilogue.high), epilogue.out_type);
    }
};

/* The root of a sum of squared differences, as in `_ops/distances.py`. `gap` gives the difference at one depth. */
template <class Real, class Gap> DEVICE Real distance(Real sum, int depth, Gap gap) {
    constexpr bool IS_SINGLE = sizeof(Real) == 4;
    Real plain = root(sum);
    if (!(plain < (IS_SINGLE ? 0x1p-50 : 0x1p-450) || plain == infinity())) return plain;
    double scale = IS_SINGLE ? 1 : plain < 1 ? 0x1p600 : 0x1p-600, total = 0;
#pragma unroll 1
    for (int at = 0; at < depth; at++) {
        double scaled = gap(at) * scale;
        total += scaled * scaled;
    }
    return (Real)(root(total) * (IS_SINGLE ? 1 : plain < 1 ? 0x1p-600 : 0x1p600));
}

/* From a sum, or a distance. */
template <class Real> DEVICE u64 float_score(const Epilogue &epilogue, Real sum, int row, int column) {
    if (epilogue.row_norm.values) {
        Real factor = channel_at<Real>(epilogue.row_norm, row, column) * channel_at<Real>(epilogue.column_norm, row, column);
        Real self = channel_at<Real>(epilogue.row_self, row, column), other_self = channel_at<Real>(epilogue.column_self, row, column);
        Real value = sum * factor, parallel = self > other_self ? self : other_self;
        sum = factor == 0 ? 0 : value >= parallel ? 1 : value <= -parallel ? -1 : value;
    }
    return LastSteps<Real>(epilogue, row, column).bits(sum);
}

/* A whole number within 2**65, in two exact halves. */
DEVICE __int128 wide_integer(double value) {
    double upper = trunc(value * 0x1p-32);
    return (__int128)(i64)upper * (1LL << 32) + (i64)(value - upper * 0x1p32);
}

DEVICE u64 integer_score(const Epilogue &epilogue, i64 sum, int row, int column, int *overflowed) {
    __int128 value = sum;
    if (epilogue.bias.values) value += channel_at<i64>(epilogue.bias, row, column);
    if (value != (i64)value) *overflowed = 1;
    if (epilogue.scale.values) {
        double scaled = rint((double)(i64)value * channel_at<double>(epilogue.scale, row, column));
        value = wide_integer(limited(scaled, -0x1p65, 0x1p65));
    } else if (epilogue.multiplier.values) {
        int shift = 31 - channel_at<int>(epilogue.exponent, row, column);
        value = (value * channel_at<int>(epilogue.multiplier, row, column) + (1LL << (shift - 1))) >> shift;
    }
    value += epilogue.out_zero_point;
    value = limited<__int128>(value, epilogue.integer_low, epilogue.unbounded ? (__int128)1 << 100 : epilogue.integer_high);
    bool is_signed = (epilogue.out_type - INT8) % 2 == 0;
    __int128 above = (__int128)1 << (8 * type_bytes(epilogue.out_type) - is_signed);
    __int128 saturated = limited<__int128>(value, is_signed ? -above : 0, above - 1);
    if (saturated != value && !epilogue.scale.values && !epilogue.multiplier.values) *overflowed = 1;
    return (u64)saturated;
}

/* The sum of an integer product, without its zero points. Floats hold it where it was too wide for bytes. */
DEVICE i64 integer_sum(const Finishing &job, int row, int column) {
    const Epilogue &epilogue = job.epilogue;
    i64 at = row * job.sums.pitch + column;
    if (job.sums.type != INT32) return (i64)value_at<double>(job.sums, row, column);
    /* `interleave` took 128 from each narrow value. */
    i64 row_zero = zero_point(epilogue.row_zero, job.first_row + row, 0) - 128;
    i64 column_zero = zero_point(epilogue.column_zero, 0, job.first_column + column);
    return ((const int *)job.sums.values)[at] - row_zero * job.column_sums[column] - column_zero * (job.row_sums[row] - row_zero * job.depth);
}

template <class Real> DEVICE Real float_sum(const Finishing &job, int row, int column) {
    Real sum = value_at<Real>(job.sums, row, column);
    if (!job.epilogue.takes_root) return sum;
    return distance(sum, job.depth, [&](int at) { return value_at<Real>(job.narrow, row, at) - value_at<Real>(job.wide, column, at); });
}

/* A thread for each sum. */
DEVICE void finish(const Finishing &job) {
    const Epilogue &epilogue = job.epilogue;
    unsigned number = (unsigned)thread_number();
    int row = number / job.sums.depth, column = number % job.sums.depth;
    if (row >= job.sums.lines) return;
    int tile_row = job.first_row + row, tile_column = job.first_column + column;
    u64 bits;
    if (epilogue.out_type >= INT8) bits = integer_score(epilogue, integer_sum(job, row, column), tile_row, tile_column, job.overflowed);
    else if (epilogue.integer_sums) bits = float_score(epilogue, (double)integer_sum(job, row, column), tile_row, tile_column);
    else if (job.sums.type == FLOAT64) bits = float_score(epilogue, float_sum<double>(job, row, column), tile_row, tile_column);
    else bits = float_score(epilogue, float_sum<float>(job, row, column), tile_row, tile_column);
    store_bits(job.out, epilogue.out_type, row * job.row_stride + column * job.column_stride, bits);
}
