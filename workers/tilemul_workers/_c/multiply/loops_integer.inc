/* The integer epilogue. The 64-bit path serves everything; the 32-bit one is a faster way to the same values. */

static const tm_int128 type_lows[] = {[TM_INT8] = INT8_MIN, 0, INT16_MIN, 0, INT32_MIN, 0, INT64_MIN, 0};
static const tm_int128 type_highs[] = {
    [TM_INT8] = INT8_MAX, UINT8_MAX, INT16_MAX, UINT16_MAX, INT32_MAX, UINT32_MAX, INT64_MAX, UINT64_MAX,
};

#define LIMIT(value, low, high) ((value) < (low) ? (low) : (value) > (high) ? (high) : (value))
#define STORE(from)                                                         \
    switch (tm_type_bytes(epilogue->out_type)) {                            \
        case 1: EACH(((uint8_t *)to)[at] = (uint8_t)from[at]) break;        \
        case 2: EACH(((uint16_t *)to)[at] = (uint16_t)from[at]) break;      \
        case 4: EACH(((uint32_t *)to)[at] = (uint32_t)from[at]) break;      \
        default: EACH(((int64_t *)to)[at] = from[at])                       \
    }
#define CHANNEL_AT(type, channel) \
    ((const type *)(channel).values)[span.row * (channel).by_row + (span.column + at) * (channel).by_column]

/* A rescaled result is clamped and then saturated, which is one clamp between these. */
typedef struct {
    tm_int128 low, high;
} limits;

static limits rescaled_limits(const tm_epilogue *epilogue) {
    tm_int128 low = type_lows[epilogue->out_type], high = type_highs[epilogue->out_type];
    return (limits){LIMIT(epilogue->int_low, low, high), epilogue->unbounded ? high : LIMIT(epilogue->int_high, low, high)};
}

TARGET static int32_t finish_int64(const tm_epilogue *epilogue, tm_span span, int64_t *restrict sums, void *restrict to) {
    int64_t count = span.count, failed = 0;
    if (epilogue->bias.values)
        EACH_WITH(int64_t, bias, epilogue->bias, int64_t total = (uint64_t)sums[at] + bias;
                  failed |= ((sums[at] ^ total) & (bias ^ total)) < 0; sums[at] = total);
    if (epilogue->scale.values || epilogue->multiplier.values) {
        limits limit = rescaled_limits(epilogue);
        for (int64_t at = 0; at < count; at++) {
            tm_int128 value;
            if (epilogue->scale.values) {
                double scaled = __builtin_nearbyint(sums[at] * CHANNEL_AT(double, epilogue->scale));
                value = (tm_int128)LIMIT(scaled, -0x1p65, 0x1p65);
            } else {
                int shift = 31 - CHANNEL_AT(int32_t, epilogue->exponent);
                value = ((tm_int128)sums[at] * CHANNEL_AT(int32_t, epilogue->multiplier) + (1LL << (shift - 1))) >> shift;
            }
            value += epilogue->out_zero_point;
            sums[at] = (int64_t)LIMIT(value, limit.low, limit.high);
        }
    } else {
        int64_t low = epilogue->int_low, high = epilogue->int_high, least = type_lows[epilogue->out_type];
        int64_t most = epilogue->out_type == TM_UINT64 ? INT64_MAX : type_highs[epilogue->out_type];
        if (epilogue->clamps) EACH(sums[at] = LIMIT(sums[at], low, high))
        if (epilogue->out_type != TM_INT64) EACH(failed |= (sums[at] < least) | (sums[at] > most))
    }
    STORE(sums)
    return failed ? TM_OVERFLOW : TM_DONE;
}

/* For sums that are known to fit int32 with their bias, and a result type that int32 holds. */
TARGET static void finish_int32(const tm_epilogue *epilogue, tm_span span, int32_t *restrict sums, void *restrict to) {
    int64_t count = span.count;
    limits limit = rescaled_limits(epilogue);
    int32_t low = limit.low, high = limit.high, zero = epilogue->out_zero_point;
    if (epilogue->bias.values) EACH_WITH(int64_t, bias, epilogue->bias, sums[at] += (int32_t)bias);
    if (epilogue->scale.values) {
        double least = low, most = high;
        EACH_WITH(double, scale, epilogue->scale, double value = __builtin_nearbyint(sums[at] * scale) + zero;
                  sums[at] = (int32_t)LIMIT(value, least, most));
    } else if (epilogue->multiplier.values) {
        EACH_WITH(int32_t, multiplier, epilogue->multiplier, int shift = 31 - CHANNEL_AT(int32_t, epilogue->exponent);
                  int64_t value = (((int64_t)sums[at] * multiplier + (1LL << (shift - 1))) >> shift) + zero;
                  sums[at] = (int32_t)LIMIT(value, low, high));
    } else if (epilogue->clamps) {
        EACH(sums[at] = LIMIT(sums[at], low, high))
    }
    STORE(sums)
}

/* In unsigned arithmetic: the terms may wrap where the total does not. */
#define REMOVE_ZERO_POINTS(type, from, into)                                                          \
    do {                                                                                              \
        const int32_t *zeros = (const int32_t *)epilogue->column_zero + span.column;                  \
        type zero = epilogue->row_zero[span.row], rest = epilogue->row_rest[span.row];                \
        EACH(into[at] = (type)from[at] - zero * span.line_sums[at] - rest * zeros[at])                \
    } while (0)

TARGET static int32_t finish_integers(const tm_epilogue *epilogue, int32_t type, tm_span span, void *sums, void *spare, void *to) {
    int64_t count = span.count, *restrict wide = spare;
    int32_t *narrow = sums, out = epilogue->out_type;
    double *reals = (double *)spare + count;
    if (type == TM_INT32 && epilogue->fits_int32) {
        if (epilogue->row_zero) REMOVE_ZERO_POINTS(uint32_t, narrow, narrow);
        if (tm_is_float(out)) {
            EACH(reals[at] = narrow[at])
            return finish_doubles(epilogue, span, reals, to), TM_DONE;
        }
        int rescales = epilogue->scale.values || epilogue->multiplier.values;
        int clamp_fits = epilogue->int_low <= INT32_MAX && epilogue->int_high >= INT32_MIN;
        if (rescales ? out <= TM_INT32 : out == TM_INT32 && clamp_fits) return finish_int32(epilogue, span, narrow, to), TM_DONE;
        EACH(wide[at] = narrow[at])
    } else if (type == TM_INT32) {
        if (epilogue->row_zero) REMOVE_ZERO_POINTS(uint64_t, narrow, wide);
        else EACH(wide[at] = narrow[at])
    } else if (type == TM_FLOAT32) {
        EACH(wide[at] = (int32_t)((float *)sums)[at])
    } else if (type == TM_FLOAT64) {
        EACH(wide[at] = (int64_t)((double *)sums)[at])
    } else {
        EACH(tm_int128 sum = ((tm_int128 *)sums)[at]; wide[at] = (int64_t)sum; if (wide[at] != sum) return TM_OVERFLOW)
    }
    if (!tm_is_float(out)) return finish_int64(epilogue, span, wide, to);
    EACH(reals[at] = (double)wide[at])
    return finish_doubles(epilogue, span, reals, to), TM_DONE;
}
