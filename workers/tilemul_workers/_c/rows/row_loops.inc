/* The row functions of one family. Its file defines TARGET, ROW_LOOPS, LANES and VECTOR_FMA, and includes this. */
#include "elementary.h"

#define STRIP (2 * LANES)
#define PARTIAL_SUMS 32 /* of a norm, in every family */

#define MAP_CASE(code, function)                                                       \
    case code:                                                                         \
        for (int64_t at = first; at < stop; at++) out[at] = function(in[at]);          \
        break

TARGET static void map(const void *arguments, int64_t first, int64_t stop, float *scratch) {
    const tm_row_call *call = arguments;
    const float *restrict in = call->in;
    float *restrict out = call->out;
    first *= TM_MAP_PART, stop = tm_min(stop * TM_MAP_PART, call->width);
    switch (call->variant) {
        MAP_CASE(TM_EXP, exp_of);
        MAP_CASE(TM_LOG, log_of);
        MAP_CASE(TM_TANH, tanh_of);
        MAP_CASE(TM_ERF, erf_of);
        MAP_CASE(TM_SIGMOID, sigmoid_of);
        MAP_CASE(TM_SILU, silu_of);
        MAP_CASE(TM_GELU, gelu_of);
        MAP_CASE(TM_GELU_TANH, gelu_tanh_of);
        MAP_CASE(TM_SIN, sin_of);
        MAP_CASE(TM_COS, cos_of);
        MAP_CASE(TM_SQRT, sqrt_of);
        MAP_CASE(TM_RSQRT, rsqrt_of);
    }
}

TARGET static void power(const void *arguments, int64_t first, int64_t stop, float *scratch) {
    const tm_row_call *call = arguments;
    const float *restrict bases = call->in, *restrict exponents = call->other;
    float *restrict out = call->out;
    stop = tm_min(stop * TM_MAP_PART, call->width);
    for (int64_t at = first * TM_MAP_PART; at < stop; at++) out[at] = power_of(bases[at], exponents[at]);
}

/* Folds each `value` of a row into one of the partial results, by `step` of that `partial`. Those then fold by halves. */
#define FOLD(start, step, join)                                                                     \
    ({                                                                                              \
        float partials[PARTIAL_SUMS];                                                               \
        for (int lane = 0; lane < PARTIAL_SUMS; lane++) partials[lane] = start;                     \
        int64_t at = 0;                                                                             \
        for (; at + PARTIAL_SUMS <= width; at += PARTIAL_SUMS) FOLD_LANES(PARTIAL_SUMS, in + at, step) \
        FOLD_LANES(width - at, in + at, step)                                                       \
        _Pragma("GCC unroll 8") for (int half = PARTIAL_SUMS / 2; half; half /= 2)                  \
            FOLD_LANES(half, partials + half, join)                                                 \
        partials[0];                                                                                \
    })
#define FOLD_LANES(count, values, step)                                   \
    _Pragma("GCC unroll 4") for (int lane = 0; lane < (count); lane++) {  \
        float partial = partials[lane], value = (values)[lane];           \
        partials[lane] = step;                                            \
    }

TARGET static void normalize(const void *arguments, int64_t first, int64_t stop, float *scratch) {
    const tm_row_call *call = arguments;
    const float *restrict weight = call->other, *restrict bias = call->bias;
    int64_t width = call->width;
    for (int64_t row = first; row < stop; row++) {
        const float *restrict in = call->in + row * width;
        float *restrict out = call->out + row * width;
        float mean = call->variant ? FOLD(0.0f, partial + value, partial + value) / width : 0.0f;
        float squares = FOLD(0.0f, __builtin_fmaf(value - mean, value - mean, partial), partial + value);
        float inverse = rsqrt_of(squares / width + (float)call->number);
        for (int64_t at = 0; at < width; at++) {
            float scaled = (in[at] - mean) * inverse * (weight ? weight[at] : 1.0f);
            out[at] = bias ? scaled + bias[at] : scaled;
        }
    }
}

/* Softmax and sums may run along padding. They add in order, so that zeros change nothing, wherever they are. */

TARGET static void softmax(const void *arguments, int64_t first, int64_t stop, float *scratch) {
    const tm_row_call *call = arguments;
    int64_t width = call->width;
    for (int64_t row = first; row < stop; row++) {
        const float *restrict in = call->in + row * width;
        float *restrict out = call->out + row * width;
        float largest = FOLD(-INFINITY, value > partial ? value : partial, value > partial ? value : partial) + 0.0f;
        for (int64_t at = 0; at < width; at++) out[at] = exp_of(in[at] - largest);
        double total = 0;
        for (int64_t at = 0; at < width; at++) total += out[at];
        float term = call->variant ? log_of((float)total) : (float)(1 / total);
        for (int64_t at = 0; at < width; at++) out[at] = call->variant ? in[at] - largest - term : out[at] * term;
    }
}

TARGET static void sum(const void *arguments, int64_t first, int64_t stop, float *scratch) {
    const tm_row_call *call = arguments;
    int64_t width = call->width, per_item = tm_ceil_div(width, TM_SUM_PART);
    for (int64_t part = first; part < stop; part++) {
        int64_t item = part / per_item, column = part % per_item * TM_SUM_PART, count = tm_min(TM_SUM_PART, width - column);
        const float *in = call->in + item * call->length * width + column;
        double totals[TM_SUM_PART];
        memset(totals, 0, count * sizeof *totals);
        if (width == 1)
            for (int64_t step = 0; step < call->length; step++) totals[0] += in[step];
        else
            for (int64_t step = 0; step < call->length; step++)
                for (int64_t at = 0; at < count; at++) totals[at] += in[step * width + at];
        for (int64_t at = 0; at < count; at++) call->out[item * width + column + at] = (float)(totals[at] / call->number);
    }
}

#include "row_chains.inc"
#include "row_attention.inc"

const tm_row_loops ROW_LOOPS = {STRIP, map, power, normalize, softmax, sum, chain_product, attend};
