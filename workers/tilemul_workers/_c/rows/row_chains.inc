/* Products of two activations. Each sum is one chain of fused multiply-adds, in order, so zeros change nothing wherever they are.
 * The dense kernels' runs of 256 would move with left padding. */

#define TILE_ROWS 6

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));

/* `out = a b`. Strides count bytes, and the rows of `b` and `out` are contiguous. */
typedef struct {
    const char *a;
    int64_t a_row_stride, a_depth_stride;
    const char *b;
    int64_t b_stride;
    float *out;
    int64_t rows, depth, columns;
} chains;

TM_INLINE float float_at(const char *values, int64_t offset) { return *(const float *)(values + offset); }

TM_INLINE const char *item_of(const tm_strided *array, int64_t first, int64_t second, int64_t third) {
    return array->values + first * array->strides[0] + second * array->strides[1] + third * array->strides[2];
}

TARGET TM_INLINE void chain_tile(const chains *product, int64_t row, int64_t column, int rows, int vectors) {
    vector sums[TILE_ROWS][2] = {0};
    const char *a = product->a + row * product->a_row_stride, *b = product->b + column * sizeof(float);
    for (int64_t step = 0; step < product->depth; step++, a += product->a_depth_stride, b += product->b_stride)
#pragma GCC unroll 6
        for (int line = 0; line < rows; line++) {
            vector factor = float_at(a, line * product->a_row_stride) - (vector){0};
#pragma GCC unroll 2
            for (int at = 0; at < vectors; at++) sums[line][at] = VECTOR_FMA(factor, ((const vector *)b)[at], sums[line][at]);
        }
#pragma GCC unroll 6
    for (int line = 0; line < rows; line++)
#pragma GCC unroll 2
        for (int at = 0; at < vectors; at++)
            ((vector *)(product->out + (row + line) * product->columns + column))[at] = sums[line][at] + 0.0f; /* never -0 */
}

TARGET TM_INLINE void chain_strip(const chains *product, int64_t column, int vectors) {
    int64_t row = 0;
    for (; row + TILE_ROWS <= product->rows; row += TILE_ROWS) chain_tile(product, row, column, TILE_ROWS, vectors);
    switch (product->rows - row) {
    case 1: chain_tile(product, row, column, 1, vectors); break;
    case 2: chain_tile(product, row, column, 2, vectors); break;
    case 3: chain_tile(product, row, column, 3, vectors); break;
    case 4: chain_tile(product, row, column, 4, vectors); break;
    case 5: chain_tile(product, row, column, 5, vectors); break;
    }
}

/* One sum, without the terms whose factor from `a` is 0, if it `skips`. */
TARGET static float chain(const chains *product, int64_t row, int64_t column, int skips) {
    float total = 0.0f;
    for (int64_t step = 0; step < product->depth; step++) {
        float factor = float_at(product->a, row * product->a_row_stride + step * product->a_depth_stride);
        if (factor != 0.0f || !skips) total = __builtin_fmaf(factor, float_at(product->b, step * product->b_stride + column * sizeof(float)), total);
    }
    return total + 0.0f;
}

TARGET static void multiply_chains(const chains *product) {
    int64_t column = 0;
    for (; column + STRIP <= product->columns; column += STRIP) chain_strip(product, column, 2);
    for (; column + LANES <= product->columns; column += LANES) chain_strip(product, column, 1);
    for (; column < product->columns; column++)
        for (int64_t row = 0; row < product->rows; row++) product->out[row * product->columns + column] = chain(product, row, column, 0);
}

TARGET static void chain_product(const void *arguments, int64_t first, int64_t stop, float *scratch) {
    const tm_chained *call = arguments;
    int64_t blocks = tm_ceil_div(call->rows, TM_CHAIN_ROWS), strips = tm_ceil_div(call->columns, STRIP);
    float *packed = scratch, *sums = scratch + call->depth * STRIP;
    for (int64_t part = first; part < stop; part++) {
        int64_t row = part % blocks * TM_CHAIN_ROWS, column = part / blocks % strips * STRIP, item = part / blocks / strips;
        int64_t outer = item / call->inner, inner = item % call->inner, stride = call->b.strides[3];
        int64_t rows = tm_min(TM_CHAIN_ROWS, call->rows - row), columns = tm_min(STRIP, call->columns - column);
        int64_t width = tm_round_up(columns, LANES);
        if (columns < width) memset(packed, 0, call->depth * width * sizeof(float));
        for (int64_t step = 0; step < call->depth; step++) {
            const char *line = item_of(&call->b, outer, inner, step) + column * stride;
            if (stride == sizeof(float)) memcpy(packed + step * width, line, columns * sizeof(float));
            else for (int64_t at = 0; at < columns; at++) packed[step * width + at] = float_at(line, at * stride);
        }
        multiply_chains(&(chains){item_of(&call->a, outer, inner, row), call->a.strides[2], call->a.strides[3], (const char *)packed,
                                  width * sizeof(float), sums, rows, call->depth, width});
        for (int64_t line = 0; line < rows; line++)
            memcpy(call->out + (item * call->rows + row + line) * call->columns + column, sums + line * width, columns * sizeof(float));
    }
}
