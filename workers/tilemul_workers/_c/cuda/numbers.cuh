/* Reading and converting values, and the one step of which every float sum is made.

   It must be compiled without contraction and with subnormals. `min` and `max` drop NaN, so floats are limited
   by compare and select. */

typedef long long i64;
typedef unsigned long long u64;

struct Float16 {
    unsigned short bits;
};
struct BFloat16 {
    unsigned short bits;
};

/* Neighbours that are loaded and stored 16 bytes at a time. */
template <class T, int COUNT> struct alignas(16) Vector {
    T at[COUNT];
};
typedef Vector<unsigned, 4> Words;

DEVICE float value_of(Float16 x) { return from_float16(x.bits); }
DEVICE float value_of(BFloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
DEVICE float value_of(signed char x) { return x; }
DEVICE float value_of(float x) { return x; }
DEVICE double value_of(double x) { return x; }

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE float not_a_number() { return __uint_as_float(0x7fc00000); }
DEVICE float root(float x) { return __fsqrt_rn(x); }
DEVICE double root(double x) { return __dsqrt_rn(x); }
DEVICE float fused(float a, float b, float sum) { return __fmaf_rn(a, b, sum); }
DEVICE double fused(double a, double b, double sum) { return __fma_rn(a, b, sum); }

template <class T> DEVICE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE T limited(T value, T low, T high) {
    value = value < low ? low : value;
    return value > high ? high : value;
}
DEVICE int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
DEVICE i64 thread_number() { return (i64)blockIdx.x * THREADS + threadIdx.x; }

/* Zeros that pad the depth may turn a chain's -0 into +0, as adding it to the total would anyway. */
template <bool DIFFERENCES, class Real> DEVICE Real step(Real narrow, Real wide, Real chain) {
    return DIFFERENCES ? fused(narrow - wide, narrow - wide, chain) : fused(narrow, wide, chain);
}

/* Calls `use` with the values as their own type. No side is stored wider than its sums. */
template <class Real, class Use> DEVICE void with_type(const void *values, int type, Use use) {
    if (type == FLOAT32) use((const float *)values);
    else if (type == FLOAT16) use((const Float16 *)values);
    else if (type == BFLOAT16) use((const BFloat16 *)values);
    else if (type == INT8) use((const signed char *)values);
    else if constexpr (sizeof(Real) == 8) use((const double *)values);
}

/* One value, or zero beyond the edges. */
template <class Real> DEVICE Real value_at(const Lines &from, int line, int at) {
    Real value = 0;
    if (line < from.lines && at < from.depth)
        with_type<Real>(from.values, from.type, [&](auto *values) { value = value_of(values[line * from.pitch + at]); });
    return value;
}

template <class T> DEVICE T channel_at(const Channel &channel, int row, int column) {
    return ((const T *)channel.values)[row * channel.by_row + column * channel.by_column];
}

DEVICE i64 zero_point(const Channel &zero, int row, int column) { return zero.values ? channel_at<i64>(zero, row, column) : 0; }

DEVICE int type_bytes(int type) { return type <= BFLOAT16 ? 2 : type <= FLOAT64 ? 4 << (type - FLOAT32) : 1 << (type - INT8) / 2; }

DEVICE u64 load_bits(const void *values, int type, i64 at) {
    int bytes = type_bytes(type);
    if (bytes == 4) return ((const unsigned *)values)[at];
    if (bytes == 8) return ((const u64 *)values)[at];
    return bytes == 2 ? ((const unsigned short *)values)[at] : ((const unsigned char *)values)[at];
}

DEVICE void store_bits(void *values, int type, i64 at, u64 bits) {
    int bytes = type_bytes(type);
    if (bytes == 4) ((unsigned *)values)[at] = (unsigned)bits;
    else if (bytes == 8) ((u64 *)values)[at] = bits;
    else if (bytes == 2) ((unsigned short *)values)[at] = (unsigned short)bits;
    else ((unsigned char *)values)[at] = (unsigned char)bits;
}

/* Rounding to odd, after which a second, coarser rounding gives what one alone would. */
DEVICE float to_odd(float value) { return value; }
DEVICE float to_odd(double value) {
    float nearest = (float)value;
    if (nearest == value || value != value) return nearest;
    return __uint_as_float((__float_as_uint(nearest) - (fabs((double)nearest) > fabs(value))) | 1);
}

/* The bits of the value in a float type, rounded once. */
template <class Real> DEVICE u64 rounded(Real value, int type) {
    if (type == FLOAT32) return __float_as_uint((float)value);
    if (type == FLOAT64) return (u64)__double_as_longlong((double)value);
    if (type == FLOAT16) return to_float16(to_odd(value));
    unsigned bits = __float_as_uint(to_odd(value));
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
